"""`edgeattn bench SHAPE`: models with random weights, and the report on a device."""

import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import edgeattn_models
import gpus
from checkpoints import write_checkpoint
from commands import assert_mistake, edgeattn_here
from edgeattn import testing
from edgeattn.bench import survey
from edgeattn.bench.profile import multiply_adds, profile
from edgeattn.bench.random_model import random_model
from edgeattn.bench.random_weights import RandomWeights
from edgeattn.bench.run import Workload
from edgeattn.bench.shapes import SHAPES
from edgeattn.decode.decoder import Decoder
from edgeattn.errors import Unsupported
from edgeattn.graph import fuse_decoder
from edgeattn.plugin.registry import registry
from edgeattn.program import ops
from edgeattn.program.fused import Fused

SMALL = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 256, "head_dim": 32}
TINY = (
    SHAPES["smollm2-135m"]
    | SMALL
    | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
)
QUICK = ("--backend", "cpu", "--kv", "int8", "--rounds", 1, "--tokens", 2, "--context", 8, "--threads", 1)


def listed(fused):
    return list(fused.lowered.program().routines[0].ops.values())


@pytest.mark.parametrize(
    ("shape", "millions"),  # as their makers publish them, for the text model
    [
        ("smollm2-135m", 135),
        ("smollm2-360m", 362),
        ("llama-3.2-1b", 1236),
        ("lfm2.5-350m", 354),
        ("qwen3.5-0.8b", 752),
        ("gemma-4-e2b", 4630),
    ],
)
def test_a_shape_has_as_many_weights_as_its_model(shape, millions, tmp_path, monkeypatch):
    write = RandomWeights._tensor
    monkeypatch.setattr(RandomWeights, "_tensor", lambda *arguments: write(*arguments[:-1], True))
    used = {each for op in listed(random_model(SHAPES[shape], "int4", tmp_path)) for each in ops.matrices(op)}
    assert sum(each.inputs * each.outputs for each in used) / 1e6 == pytest.approx(millions, rel=0.005)


@pytest.mark.parametrize("weights", ["int4", "float16"])
def test_a_llama_s_program_is_the_one_that_a_checkpoint_becomes(weights, tmp_path):
    def outline(op):
        sizes = [(each.inputs, each.outputs, each.format) for each in ops.matrices(op)]
        fields = ("gain", "residual", "gated", "activation", "quantizes_activations")
        return op.op, sizes, [bool(getattr(op, name, None)) for name in fields]

    sizes = {name: value for name, value in TINY.items() if name != "model_type"}
    folder = write_checkpoint(tmp_path / "checkpoint", "llama", **sizes)
    fuse_decoder(edgeattn_models.convert(folder, tmp_path, weights=weights), folder)
    made, real = random_model(TINY, weights, tmp_path), Fused.read(folder)
    assert [*map(outline, listed(made))] == [*map(outline, listed(real))]


@pytest.mark.parametrize("shape", ["smollm2-135m", "lfm2.5-350m", "qwen3.5-0.8b", "gemma-4-e2b"])
def test_each_family_runs_and_gives_finite_logits_that_depend_on_the_past(shape, tmp_path):
    fused = random_model(SHAPES[shape] | SMALL, "int4", tmp_path)
    with closing(Decoder(fused, backend="cpu", threads=1)) as decoder:
        first, second = (decoder.forward([(decoder.manager.new(), [each, 2, 3])]) for each in (0, 1))
        assert decoder.report.whole_model
    assert np.isfinite(first).all() and not np.array_equal(first, second)


def test_a_prompt_s_work_is_counted(tmp_path):
    qkv, rest, attention = 64 * 256, 128 * 64 + 3 * 64 * 96, 4 * (32 + 32) * (1 + 2 + 3) / 3
    assert multiply_adds(random_model(TINY, "int4", tmp_path), 3) == 2 * (qkv + attention) + rest


@pytest.mark.parametrize("api", ["vulkan", pytest.param("opencl", marks=pytest.mark.slow)])
def test_a_gpu_s_profile_has_its_limits(api, tmp_path):
    backend = gpus.need(api)
    found = profile(random_model(TINY, "int4", tmp_path), Workload(9, 2), backend=api, kv="int8", threads=1)
    dots = {"integer_dot", "mixed_dot"} & set(backend.gpu(0).description.features)
    assert found.peak.keys() == {"float32", *dots} and min(found.peak.values()) > 0 < found.bandwidth
    assert any(each.startswith("matmul BITS=4") for each in found.spills)


def test_the_report_has_the_device_its_checks_its_speeds_and_its_kernels(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "smollm2-135m", TINY)
    monkeypatch.setattr(
        survey, "apart", lambda function, *arguments, **options: function(*arguments, **options)
    )
    few = testing.cases(quick=True)[:3]
    monkeypatch.setattr(testing, "cases", lambda quick: few)
    monkeypatch.setenv("EDGEATTN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(registry(), "backends", {"cpu": registry().backends["cpu"]})
    result = edgeattn_here("bench", "SmolLM2-135M", *QUICK, "--report", tmp_path / "report.json")
    assert result.returncode == 0 and "Checks of cpu: 3 passed" in result.stdout, result.stderr
    found = json.loads((tmp_path / "report.json").read_text())
    assert found["weights"] == "int4" and found["checks"] == {
        "cpu": {"outcomes": {"passed": 3}, "failures": []}
    }
    assert found["backends"][0]["devices"] and found["results"][0]["decode"] > 0
    assert found["profiles"]["cpu int8"]["decode"]["host"]["matmul"] > 0
    assert not list((tmp_path / "cache").glob("bench-*"))


def test_mistakes_are_told_before_anything_is_measured(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "smollm2-135m", TINY)
    monkeypatch.setattr(survey, "in_turns", pytest.fail)
    assert_mistake(edgeattn_here("bench", "smollm2-135m", "--backend", "reference"), "only attention")
    assert_mistake(edgeattn_here("bench", "smollm2-135m", "--report", tmp_path / "no/report"), "report")


def test_the_help_names_every_shape():
    words = "".join(edgeattn_here("bench", "--help").stdout.split())
    assert all(name in words for name in SHAPES)


@pytest.mark.slow
def test_it_needs_only_a_phone_s_packages(tmp_path):
    lacking = ["onnx", "onnxruntime", "safetensors", "huggingface_hub", "ml_dtypes", "llguidance", "pyopencl"]
    for name in lacking:  # so that they are missing in the measuring processes too
        (tmp_path / f"{name}.py").write_text(
            "raise ModuleNotFoundError(f'No module named {__name__}', name=__name__)"
        )
    command = [
        sys.executable,
        "-m",
        "edgeattn",
        "bench",
        "smollm2-135m",
        *QUICK,
        "--report",
        tmp_path / "report",
    ]
    subprocess.run([*map(str, command)], check=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert json.loads((tmp_path / "report").read_text())["checks"]["cpu"]["outcomes"]["passed"] > 0


def test_a_backend_that_cannot_run_a_shape_whole_says_why(tmp_path):
    with pytest.raises(Unsupported, match="backend reference provides only attention"):
        Decoder(random_model(TINY, "int4", tmp_path), backend="reference")
