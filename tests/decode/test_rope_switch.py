"""Decoders whose RoPE depends on the sequence's length, against onnxruntime on each whole sequence."""

import numpy as np
import onnx
import onnxruntime
import pytest

import edgeattn
import exports
from edgeattn.decode.decoder import Decoder
from edgeattn.graph import fuse_decoder
from edgeattn.graph.lengths import LengthLimits
from edgeattn.graph.upgrade import upgraded
from edgeattn.program.fused import Fused
from exports import Loop

IDS = np.random.default_rng(0).integers(3, 250, 48)
PHI3 = "genai-phi3-longrope-fp32"

# Each computes `scale`, by which a Llama's positions are multiplied.
CONSTANTS = "int64 one = {1}, int64 n = {32}, int64 m = {40}, float whole = {1}, float half = {0.5}"
LENGTHS = """
    last = ReduceMax <keepdims = 0> (position_ids)
    length = Add (last, one)
    shape = Shape (attention_mask)
    width = Gather (shape, one)
    count = ReduceSum (attention_mask)
    real = Cast <to = 1> (length)
"""
SWITCHES = {
    "largest position plus one": "long = Greater (length, n)  scale = Where (long, half, whole)",
    "length on the right": "short = GreaterOrEqual (n, width)  scale = Where (short, whole, half)",
    "sum of the mask": "short = LessOrEqual (count, n)  scale = Where (short, whole, half)",
    "float": "bound = Cast <to = 1> (n)  long = Less (bound, real)  scale = Where (long, half, whole)",
    "arithmetic": "long = GreaterOrEqual (last, n)  step = Cast <to = 1> (long)  scale = Add (step, whole)",
    "if": """long = Greater (width, n)  scale = If (long) <
        then_branch = a () => (float x) { x = Identity (half) },
        else_branch = b () => (float y) { y = Identity (whole) }>""",
}
LIMITS = {
    "dynamic": "most = Max (length, m)  x = Cast <to = 1> (most)  scale = Pow (x, half)",
    "dynamic in a branch": "long = Greater (width, m)  x = Div (whole, real)  scale = Where (long, x, whole)",
    "second switch": """long = Greater (width, n)  longer = Greater (width, m)
        x = Where (long, half, whole)  y = Where (longer, half, whole)  scale = Mul (x, y)""",
}


def scaled_llama(folder, text):
    model = onnx.load(exports.path("optimum-llama"))
    added = onnx.parser.parse_graph(f"g () => (float scale) <{CONSTANTS}> {{ {LENGTHS} {text} }}")
    nodes = list(model.graph.node)
    matmul = next(node for node in nodes if node.op_type == "MatMul" and "rotary" in node.name)
    scaling = onnx.helper.make_node("Mul", [matmul.input[1], "scale"], ["scaled"])
    matmul.input[1], at = "scaled", nodes.index(matmul)
    del model.graph.node[:]
    model.graph.node.extend([*nodes[:at], *added.node, scaling, *nodes[at:]])
    model.graph.initializer.extend(added.initializer)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def fused(source, folder):
    fuse_decoder(source, folder)
    return Fused.read(folder)


def open_decoder(model):
    return Decoder(model, backend="cpu", kv="float32", threads=1, prefill_size=10)


def one_pass(source, *counts):
    """The last logits of each of these prefixes."""
    session = onnxruntime.InferenceSession(source)
    return np.array([Loop(session, PHI3).step(IDS[None, :count])[0, -1] for count in counts])


@pytest.mark.parametrize("form", [PHI3, *SWITCHES])
def test_each_sequence_of_a_sliced_batch_is_turned_by_its_whole_length(tmp_path, form):
    source = exports.path(PHI3) if form == PHI3 else scaled_llama(tmp_path, SWITCHES[form])
    decoder, counts = open_decoder(fused(source, tmp_path)), (33, 32, 48, 5)
    expected = one_pass(source, *counts)
    assert decoder.rope_switch == 32
    logits = decoder.forward([(decoder.manager.new(), IDS[:count]) for count in counts])
    np.testing.assert_allclose(logits, expected, atol=1e-3)

    caches = [decoder.manager.new() for _ in counts]
    decoder.forward([(cache, IDS[:3]) for cache in caches], lengths=counts)
    decoder.forward([(each, IDS[3 : n - 1]) for each, n in zip(caches, counts, strict=True)], lengths=counts)
    cut = [decoder.forward([(caches[0], IDS[32:33])])[0]]
    cut += [decoder.forward([(each, [int(IDS[len(each)])])])[0] for each in caches[1:]]
    np.testing.assert_allclose(cut, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["optimum-phi3-longrope", "genai-llama-fp16-dml", "dynamo-llama-opset23"])
def test_fixed_angles_have_no_switch(tmp_path, name):
    assert open_decoder(fused(exports.path(name), tmp_path)).rope_switch is None


@pytest.mark.parametrize("form", LIMITS)
def test_the_context_ends_where_a_cache_could_not_follow_the_angles(tmp_path, form):
    source = scaled_llama(tmp_path, LIMITS[form])
    decoder = open_decoder(fused(source, tmp_path))
    cache = decoder.manager.new()
    np.testing.assert_allclose(decoder.forward([(cache, IDS[:40])]), one_pass(source, 40), atol=1e-3)
    with pytest.raises(edgeattn.Error, match="context is full at 40"):
        decoder.forward([(cache, [5])])


@pytest.mark.parametrize(
    "text", ["scale = Div (whole, real)", "x = Cast <to = 1> (width)  scale = Pow (x, half)"]
)
def test_angles_that_change_at_every_length_are_refused(tmp_path, text):
    with pytest.raises(edgeattn.Unsupported, match="change with the sequence's length"):
        fused(scaled_llama(tmp_path, text), tmp_path)


def test_a_format_1_graph_that_measures_each_slice_runs_only_up_to_its_switch(tmp_path, monkeypatch):
    monkeypatch.setattr("edgeattn.graph.decoder.feed_length", lambda builder: LengthLimits(None, None))
    source = scaled_llama(tmp_path, SWITCHES["largest position plus one"])
    decoder = open_decoder(upgraded(fused(source, tmp_path), str(tmp_path), lambda _: ()))
    logits = decoder.forward([(decoder.manager.new(), IDS[:32])])
    np.testing.assert_allclose(logits, one_pass(source, 32), atol=1e-3)
    with pytest.raises(edgeattn.Unsupported, match=r"more than 32 tokens.*prepare the model again"):
        decoder.forward([(decoder.manager.new(), IDS[:33])])
