"""Every model that lowers, on the CPU's executable and on the interpreter."""

import json
from contextlib import closing

import numpy as np
import pytest

import edgeattn
import edgeattn_models
import exports
from checkpoints import FAMILIES, write_checkpoint
from edgeattn import graph
from edgeattn.decode.decoder import Decoder
from edgeattn.graph.format1 import with_quantization
from edgeattn.program.fused import Fused, Lowered
from edgeattn.program.ops import MatMul
from edgeattn_cpu import CpuBackend
from sample_program import Interpreted, error
from support import export

IDS = np.random.default_rng(0).integers(3, 250, 40)


def sample(cases, *quick):
    return [
        pytest.param(each, marks=() if each in quick else pytest.mark.slow, id=str(each)) for each in cases
    ]


@pytest.fixture
def errors(monkeypatch):
    """Of each output of each run on the CPU. The interpreter then fills the same cache slots."""
    found, compile_on_cpu = [], CpuBackend.compile

    def compile_both(backend, program, files, *others):
        executable = compile_on_cpu(backend, program, files, *others)
        run_on_cpu = executable.run

        def run(*step):
            results, right = run_on_cpu(*step), Interpreted(program, files).run(*step)
            found.extend(error(results[name], right[name]) for name in right if right[name].size)
            return results

        executable.run = run
        return executable

    monkeypatch.setattr(CpuBackend, "compile", compile_both)
    monkeypatch.setattr(CpuBackend, "on_host", False)  # a session gives its program only to a GPU
    return found


def matmuls(program):
    return [op for each in program.routines for op in each.ops.values() if isinstance(op, MatMul)]


def assert_decoder_agrees(source, folder, errors):
    folder.mkdir()
    graph.fuse_decoder(source, folder)
    fused = Fused.read(folder)
    with closing(Decoder(fused, backend="cpu", kv="float32", prefill_size=16)) as decoder:
        first, second = decoder.manager.new(), decoder.manager.new()
        decoder.forward([(first, IDS[:35])])
        decoder.forward([(first, IDS[35:]), (second, IDS[:3])], all_logits=True)
        decoder.forward([(first, [7])])
    quantizes = any(op.quantizes_activations for op in matmuls(fused.lowered.program()))
    assert len(errors) >= 3 and max(errors) < (0.05 if quantizes else 1e-4)


@pytest.mark.parametrize(
    "name",
    sample([x for x in exports.DECODERS if x in exports.LOWERED], "genai-llama-tied-int4", "optimum-gpt2"),
)
def test_an_exported_decoder_agrees_with_the_interpreter(name, tmp_path, errors):
    if "nopast" in name:
        exports.Loop(edgeattn.InferenceSession(exports.path(name), backend="cpu"), name).step(IDS[None])
        assert max(errors) < 1e-4
    else:
        assert_decoder_agrees(exports.path(name), tmp_path / "fused", errors)


@pytest.mark.parametrize(
    "case", sample([(x, y) for x in FAMILIES for y in edgeattn_models.WEIGHTS], ("gemma3_text", "int4"))
)
def test_a_converted_family_agrees_with_the_interpreter(case, tmp_path, errors):
    sizes = {"hidden_size": 72, "intermediate_size": 100, "vocab_size": 251, "mlp_bias": True}
    (tmp_path / "onnx").mkdir()
    edgeattn_models.convert(write_checkpoint(tmp_path, case[0], **sizes), tmp_path / "onnx", weights=case[1])
    assert_decoder_agrees(tmp_path / "onnx/model.onnx", tmp_path / "fused", errors)


@pytest.mark.parametrize(
    "name", sample([x for x in exports.ENCODERS if x in exports.LOWERED], "optimum-bert")
)
def test_an_encoder_agrees_with_the_interpreter(name, errors):
    session = edgeattn.InferenceSession(exports.path(name), backend="cpu")
    with np.load(export(name) / "reference.npz") as known:
        session.run(None, {each.name: known[each.name] for each in session.get_inputs()})
    assert max(errors) < 1e-4


@pytest.mark.parametrize("quantizes", [True, False])
def test_a_program_of_format_1_learns_from_its_graph_whether_to_quantize(quantizes):
    path = exports.path("genai-llama-int4")
    fused = graph.fuse_model(path if quantizes else exports.exactly(path), lowers=True)
    program, data = fused.lowered.program(), json.loads(fused.lowered.json)
    assert {op.quantizes_activations for op in matmuls(program)} == {quantizes}
    for op in data["routines"][0]["ops"].values():
        op.pop("quantizes_activations", None)
    assert with_quantization(Lowered(json.dumps(data).encode(), b"").program(), fused.graph) == program
