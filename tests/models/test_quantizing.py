"""`weights` quantizes a float ONNX export."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import edgeattn
import support
from checkpoints import write_checkpoint
from commands import edgeattn_here
from decoding import plain_logits
from edgeattn_models.loading.quantizing import quantize_export

IDS = np.random.default_rng(0).integers(3, 256, (1, 12))
QUICK = ["optimum-gpt2", "genai-llama-fp16-cuda"]
SLOW = """
    dynamo-llama-opset18 dynamo-llama-opset23 optimum-llama-fp16 genai-llama-fp32 genai-phi3-longrope-fp32
    genai-qwen3-fp32 optimum-bloom optimum-falcon optimum-gemma2 optimum-gpt_neox optimum-llama optimum-qwen2
    genai-gemma2-fullcache-fp32 optimum1-llama-merged optimum1-gpt2-merged
    ../families/genai-lfm2 ../families/genai-qwen3_5
""".split()  # noqa: SIM905


def export(name):
    if not (folder := support.ROOT.parent / "shared" / "exports" / name).is_dir():
        support.missing("the sample exports are not in ../shared/exports")
    return folder


def quantized(graph, folder, weights="int8"):
    folder.mkdir()
    quantize_export(graph, folder, weights, None)
    return folder / "model.onnx"


def nbytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.onnx*"))


def first_logits(model, weights):
    """Of one token at a time: with more, these models' sharp softmax amplifies any rounding."""
    with edgeattn.load(model, weights=weights, backend="cpu", kv="float32") as loaded:
        logits = [loaded.conversation().feed([token]) for token in IDS[0].tolist()]
        return np.array(logits), loaded.report.whole_model


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_an_export_stays_near_its_float_logits(name):
    exact, is_whole = first_logits(export(name), None)
    errors = []
    for weights in ("int8", "int4"):
        logits, stays_whole = first_logits(export(name), weights)
        errors.append(np.linalg.norm(logits - exact) / np.linalg.norm(exact))
        assert stays_whole == is_whole
    assert 0 < errors[0] < 0.06
    assert errors[0] < errors[1] < 0.5


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_float_conversion_is_quantized_as_its_checkpoint_is(weights, tmp_path, converted):
    folder = write_checkpoint(tmp_path / "model", "qwen3", tie_word_embeddings=True, hidden_size=72)
    direct, graph = converted(folder, weights), quantized(converted(folder), tmp_path / "quantized", weights)
    np.testing.assert_allclose(plain_logits(graph, IDS), plain_logits(direct, IDS), atol=1e-4)
    assert nbytes(graph.parent) < 1.2 * nbytes(direct.parent)


def test_embeddings_that_are_stored_twice_end_up_once_and_are_never_whole_in_memory(tmp_path):
    table = np.random.default_rng(0).standard_normal((100_000, 128), np.float32)
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["x"]),
        helper.make_node("MatMul", ["x", "head"], ["logits"]),
    ]
    ports = [
        [helper.make_tensor_value_info(name, kind, None)] for name, kind in (("input_ids", 7), ("logits", 1))
    ]
    tensors = [numpy_helper.from_array(table, "table"), numpy_helper.from_array(table.T, "head")]
    onnx.save(helper.make_model(helper.make_graph(nodes, "tied", *ports, tensors)), tmp_path / "float.onnx")
    tracemalloc.start()
    graph = quantized(tmp_path / "float.onnx", tmp_path / "quantized", "int4")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes * 0.75
    assert table.size < nbytes(graph.parent) < 1.2 * table.size


def test_a_prepared_export_is_small_and_gives_the_same_logits(tmp_path):
    source = export("genai-llama-fp32")
    command = ["prepare", str(source), "-o", str(tmp_path / "phone"), "--weights", "int4", "--json"]
    done = edgeattn_here(*command)
    assert json.loads(done.stdout)["weights"] == "int4"
    assert nbytes(tmp_path / "phone" / "weights") < 0.4 * nbytes(source)
    np.testing.assert_array_equal(first_logits(tmp_path / "phone", None)[0], first_logits(source, "int4")[0])


@pytest.mark.parametrize("name", ["genai-llama-int4", "optimum-llama-int8"])
def test_a_quantized_export_is_not_quantized_again(name):
    with pytest.raises(edgeattn.BadInput, match="already quantized: leave it out"):
        edgeattn.load(export(name), weights="int4")
