"""A fused decoder of format 1 gets what today's fuser would have written."""

import json
from dataclasses import replace

import pytest

import edgeattn_models
import exports
from checkpoints import write_checkpoint
from edgeattn.graph.decoder import fuse
from edgeattn.graph.upgrade import upgraded
from edgeattn.plugin import disk_cache


def in_format_1(fused):
    generation = replace(fused.manifest.generation, rope_switch=None, feeds=None)
    program = json.loads(fused.lowered.json)
    for op in program["routines"][0]["ops"].values():
        op.pop("quantizes_activations", None)
        if op["op"] == "matmul":
            op["op"] = "product"
        if "residual" in op:
            op["onto"] = op.pop("residual")
    lowered = fused.lowered._replace(json=json.dumps(program).encode())
    return replace(fused, manifest=replace(fused.manifest, generation=generation), lowered=lowered)


def longrope(folder):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 32}
    original = write_checkpoint(folder / "original", rope_scaling={"rope_type": "longrope"} | factors)
    return edgeattn_models.convert(original, folder, weights="int8")


@pytest.mark.parametrize("name", ["genai-phi3-longrope-fp32", "genai-llama-int4", "converted"])
def test_it_gets_its_switch_its_feeds_and_its_program(name, tmp_path):
    fused = fuse(longrope(tmp_path) if name == "converted" else exports.path(name))
    found = upgraded(in_format_1(fused), str(tmp_path), lambda _: ("00", "01"))
    assert found.manifest == replace(fused.manifest, smoothing=("00", "01"))
    assert found.manifest.generation.rope_switch == (None if "int4" in name else 32)
    assert found.lowered == fused.lowered


def test_it_opens_uncalibrated_until_it_can_be_calibrated(tmp_path, caplog):
    def cannot(fused):
        raise disk_cache.NotNow("nothing can run it")

    old = in_format_1(fuse(exports.path("genai-llama-fp32")))
    assert upgraded(old, str(tmp_path), cannot).manifest.smoothing is None
    assert "nothing can run it" in caplog.text
    assert upgraded(old, str(tmp_path), lambda _: ("", "")).manifest.smoothing == ("", "")
