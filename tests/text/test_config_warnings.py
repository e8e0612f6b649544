"""`load` names each field of config.json that the graph does not follow, and no other."""

import shutil
from dataclasses import replace

import pytest

from edgeattn.graph import fuse_decoder
from edgeattn.graph.inspection import contradictions
from edgeattn.program.fused import Fused
from editing import edit
from support import export


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("genai-mistral-fp32", ["sliding_window=16"]),
        ("optimum-gemma2", ["attn_logit_softcapping"]),
        ("genai011-mistral-fp32", []),
        ("genai-phi3-longrope-fp32", []),
    ],
)
def test_each_is_named_once(load, caplog, name, fields):
    load(export(name), weights=None).conversation().feed([5, 6, 7])
    assert all(field in message for field, message in zip(fields, caplog.messages, strict=True))


def test_a_window_that_no_layer_is_to_have_is_no_contradiction(load, tmp_path, caplog):
    copy = shutil.copytree(export("genai-mistral-fp32"), tmp_path / "copy", copy_function=shutil.copyfile)
    edit(copy / "config.json", use_sliding_window=True, max_window_layers=2)
    load(copy, weights=None)
    assert not caplog.messages


def test_a_switch_of_rope_counts_wherever_the_graph_makes_it(tmp_path):
    fuse_decoder(export("genai-llama-fp32") / "model.onnx", tmp_path)
    manifest, config = Fused.read(tmp_path).manifest, {"rope_scaling": {"long_factor": [2.0]}}
    assert "one set of factors" in contradictions(manifest, config)[0]
    switching = replace(manifest, generation=replace(manifest.generation, rope_switch=32))
    assert not contradictions(switching, config)


def test_a_converted_model_follows_its_config(load, folder, tmp_path, caplog):
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit(copy / "config.json", model_type="mistral", sliding_window=8)
    load(copy)
    assert not caplog.messages
