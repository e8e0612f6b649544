"""Linear nodes: each instruction set's kernels, and the functions that stand in for them, against float64."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest

import exports
from edgeattn.errors import BadInput
from edgeattn.graph import fuse_decoder, source
from edgeattn.graph.fused import Fused
from edgeattn.graph.linear import fuse_linears
from edgeattn.graph.rewrite import Rewrite
from edgeattn.runtime.bridge import has_x86_kernels, library
from edgeattn.runtime.decoder import Decoder
from edgeattn.runtime.engine import Engine
from edgeattn.runtime.loading import own_options
from graphs import model, normal, plain

EPSILON = 0.25


@pytest.fixture(params=["avx512_vnni", "avx2", "portable"])
def isa(request, monkeypatch):
    """For a set that this processor lacks, as for "portable", onnxruntime runs the functions."""
    monkeypatch.setenv("EDGEATTN_CPU_ISA", request.param)


class Matrix:
    def __init__(self, name, inputs, outputs, bits, codes=None, scale_type=np.float32):
        rng = np.random.default_rng([inputs, outputs, *name.encode()])
        codes = rng.integers(2**bits, size=(outputs, inputs // 32, 32)) if codes is None else codes
        scales = rng.uniform(-1, 1, codes.shape[:2]).astype(np.float32) / 2**bits / np.float32(inputs**0.5)
        scales = scales.astype(scale_type).astype(np.float32)
        self.values = ((codes - 2 ** (bits - 1)) * scales[..., None].astype(float)).reshape(outputs, -1).T
        packed = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
        self.weights = {f"{name}_codes": packed.astype(np.uint8), f"{name}_scales": scales}
        sizes = f"K={inputs}, N={outputs}, bits={bits}, block_size=32, accuracy_level=4"
        self.times = lambda x: f"com.microsoft.MatMulNBits<{sizes}>({x}, {name}_codes, {name}_scales)"


def rewritten(graph):
    rewrite = Rewrite(
        source.load(graph if isinstance(graph, Path) else graph.SerializeToString()), generating=False
    )
    rewrite.analyse()
    manifest = rewrite.finish(lowers=False).manifest
    fuse_linears(rewrite.facts)
    return Fused(rewrite.source.serialize(), manifest)


def ops(fused):
    return [
        each.op_type for each in onnx.load_from_string(fused.graph).graph.node if each.op_type != "Constant"
    ]


def run(fused, threads=2, **feeds):
    engine = Engine(fused, own_options(), threads)
    return engine.run(["y"], {name: feeds[name] for name in engine.inputs})[0]


def unrounded(rows, inputs):
    """What int8 holds exactly, so that the results can be held to float32's precision."""
    rng = np.random.default_rng([rows, inputs])
    whole = rng.integers(-127, 128, (1, rows, inputs // 32, 32))
    whole[..., 5] = 127
    return (whole * 2.0 ** rng.integers(-9, -3, (*whole.shape[:3], 1))).reshape(1, rows, inputs)


def decoder_part(inputs, outputs, bits, normed, gated, addend, opset=18, scale_types=(np.float32,) * 2):
    """The graph, and what it computes from `x` times the norm's weights, and `r`."""
    up = Matrix("up", inputs, outputs, bits, scale_type=scale_types[0])
    gate = Matrix("gate", inputs, outputs, bits, scale_type=scale_types[1])
    norm = 2.0 ** np.random.default_rng(0).integers(-2, 2, inputs) if normed else np.ones(inputs)
    bias = normal(outputs)
    lines = [
        f"n = SimplifiedLayerNormalization<epsilon={EPSILON}>(x, norm)" if normed else "n = Identity(x)",
        f"u = {up.times('n')}",
        f"g = {gate.times('n')} s = Sigmoid(g) a = Mul(g, s) p = Mul(a, u)" if gated else "p = Identity(u)",
        f"y = Add({addend}, p)" if addend else "y = Neg(p)",
    ]
    ports = f"(float[1, T, {inputs}] x, float[1, T, {outputs}] r) => (float[1, T, {outputs}] y)"
    weights = {**up.weights, **gate.weights, "norm": norm.astype(np.float32), "bias": bias}

    def case(rows):
        n, r = unrounded(rows, inputs), normal(1, rows, outputs)
        x = n / norm
        n = n / np.sqrt((x * x).mean(axis=-1, keepdims=True) + EPSILON) if normed else n
        p = n @ up.values
        p = p * (g := n @ gate.values) / (1 + np.exp(-g)) if gated else p
        return {"x": x.astype(np.float32), "r": r}, p + {"r": r, "bias": bias}[addend] if addend else -p

    return model(f"g {ports} {{ {' '.join(lines)} }}", opset, **weights), case


@pytest.mark.parametrize("bits", [4, 8])
def test_each_variant_is_one_node_with_the_same_result(isa, bits):
    for normed, gated, addend in itertools.product([0, 1], [0, 1], [None, "r", "bias"]):
        graph, case = decoder_part(96, 40, bits, normed, gated, addend, opset=14 if gated else 18)
        fused = rewritten(graph)
        assert ops(fused) == ["Normed" * normed + "Gated" * gated + "Linear" + "Add" * bool(addend)] + [
            "Neg"
        ] * (not addend)
        for feeds, expected in map(case, (1, 7)):
            np.testing.assert_allclose(run(fused, **feeds), expected, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("inputs", "outputs"), [(32, 1), (576, 33), (512, 300), (1056, 17), (4128, 64)])
@pytest.mark.parametrize("isa", ["avx512_vnni", "avx2"], indirect=True)
@pytest.mark.native
def test_every_remainder_of_rows_blocks_and_columns(isa, bits, inputs, outputs):
    for gated, types in ((0, "ff"), (1, "ff"), (0, "ee"), (1, "ee"), (1, "ef")):  # e is exact in float16
        graph, case = decoder_part(inputs, outputs, bits, 1, gated, "r", scale_types=types)
        engine = Engine(rewritten(graph), own_options(), 3)
        for feeds, expected in map(case, (1, 2, 3, 4, 5, 6, 9, 265)):
            np.testing.assert_allclose(engine.run(["y"], feeds)[0], expected, atol=3e-5, rtol=1e-5)


def product(matrix, inputs=64, outputs=16):
    ports = f"(float[1, T, {inputs}] x) => (float[1, T, {outputs}] y)"
    return model(f"g {ports} {{ y = {matrix.times('x')} }}", **matrix.weights)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.native
def test_the_largest_codes_and_inputs_overflow_no_sum(isa, bits, rows):
    pairs = np.array(list(itertools.product([0, 2**bits - 1], repeat=4)))
    matrix = Matrix("w", 64, 16, bits, np.tile(pairs[:, None], (1, 2, 8)))
    for pattern in ([1, 1, 1, 1], [1, 1, -1, -1], [1] * 4 + [-1] * 4):
        x = np.resize(np.array(pattern, np.float32), (1, rows, 64)) * np.resize([1, -1], (rows, 1)).astype(
            "f"
        )
        np.testing.assert_allclose(run(rewritten(product(matrix)), x=x), x @ matrix.values, atol=1e-5)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.native
def test_scales_that_are_kept_in_float16_stay_whole_for_their_other_readers(tmp_path, mapped):
    matrix = Matrix("w", 64, 8192, 4, scale_type=np.float16)
    ports = "(float[1, T, 64] x, int64[N] ids) => (float[1, T, 8192] y, float[N, 2] z)"
    graph = model(f"g {ports} {{ y = {matrix.times('x')} z = Gather(w_scales, ids) }}", **matrix.weights)
    if mapped:
        onnx.save(graph, tmp_path / "model.onnx", save_as_external_data=True)
    before = library().ea_saved_bytes()
    engine = Engine(rewritten(tmp_path / "model.onnx" if mapped else graph), own_options(), 2)
    assert library().ea_saved_bytes() - before == 8192 * 2 * 2 * has_x86_kernels()
    x = unrounded(1, 64).astype(np.float32)
    y, z = engine.run(["y", "z"], {"x": x, "ids": np.arange(8192)})
    np.testing.assert_allclose(y, x @ matrix.values, atol=1e-5)
    np.testing.assert_array_equal(z, matrix.weights["w_scales"])


@pytest.mark.parametrize("rows", [3, 8])
def test_rounding_is_to_the_nearest_and_zeros_stay_zeros(isa, rows):
    matrix, x = Matrix("w", 64, 16, 4), normal(1, rows, 64)
    x[0, 1] = 0
    blocks = x.reshape(-1, 32).astype(float)
    steps = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), 1e-30) / 127
    expected = (np.rint(blocks / steps) * steps).reshape(x.shape) @ matrix.values
    np.testing.assert_allclose(run(rewritten(product(matrix)), x=x), expected, atol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.native
def test_an_input_that_is_not_finite_spoils_its_own_row_only(isa, rows, value):
    x = normal(1, rows, 64)
    x[0, 1, 40] = value
    finite = np.isfinite(run(rewritten(product(Matrix("w", 64, 16, 4))), x=x)[0])
    assert np.delete(finite, 1, axis=0).all()
    assert not (has_x86_kernels() and finite[1].any())  # onnxruntime's rounding loses a NaN


@pytest.mark.parametrize(
    ("old", "new", "left"),
    [
        ("accuracy_level=4", "accuracy_level=0", ["MatMulNBits"] * 2 + ["Mul"] * 2 + ["Sigmoid"]),
        ("Sigmoid(g)", "Sigmoid(u)", ["Linear"] * 2 + ["Mul"] * 2 + ["Sigmoid"]),
        ("Sigmoid(g)", "Tanh(g)", ["Linear"] * 2 + ["Mul"] * 2 + ["Tanh"]),
        ("(x, up", "(z, up", ["Linear"] * 2 + ["Mul"] * 2 + ["Sigmoid"]),
        ("y = Mul(a, u)", "p = Mul(a, u) y = Add(p, p)", ["Add", "GatedLinear"]),
        ("y = Mul(a, u)", "p = Mul(a, u) y = Add(p, one)", ["Add", "GatedLinear"]),
        ("up_scales)", "up_scales, points)", ["Linear", "MatMulNBits", "Mul", "Mul", "Sigmoid"]),
    ],
)
def test_near_misses_keep_their_meaning(old, new, left):
    up, gate = Matrix("up", 64, 16, 4), Matrix("gate", 64, 16, 4)
    body = f"u = {up.times('x')} g = {gate.times('x')} s = Sigmoid(g) a = Mul(g, s) y = Mul(a, u)"
    ports = "(float[1, T, 64] x, float[1, T, 64] z) => (float[1, T, 16] y)"
    more = {"one": np.ones(1, np.float32), "points": np.full((16, 1), 0x35, np.uint8)}
    graph = model(f"g {ports} {{ {body.replace(old, new)} }}", **up.weights, **gate.weights, **more)
    fused, x = rewritten(graph), unrounded(5, 64).astype(np.float32)
    assert sorted(ops(fused)) == left
    feeds = {"x": x, "z": -x}
    np.testing.assert_allclose(run(fused, **feeds), plain(graph).run(None, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("damaged", ["up_scales", "gate_codes", "gate_scales", "norm", "bias", "x"])
@pytest.mark.native
def test_sizes_that_do_not_fit_are_refused(damaged):
    graph, case = decoder_part(64, 16, 4, 1, 1, "bias")
    fused, feeds = rewritten(graph), case(2)[0]
    proto = onnx.load_from_string(fused.graph)
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    for tensor in proto.graph.initializer:
        if tensor.name == damaged:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)[:-2], damaged))
    if damaged == "x":
        feeds["x"] = feeds["x"][..., :32].copy()
    with pytest.raises(BadInput):
        run(Fused(proto.SerializeToString(), fused.manifest), **feeds)


def test_a_real_export_gives_the_logits_of_plain_onnxruntime(isa, tmp_path):
    name, ids = "genai-llama-tied-int4", np.arange(3, 20)
    fuse_decoder(exports.path(name), tmp_path)
    decoder = Decoder(Fused.read(tmp_path), backend="reference", kv="float32", threads=2)
    logits = decoder.forward([(decoder.manager.new(), ids)], all_logits=True)
    exports.assert_close(name, logits, exports.Loop(exports.plain(name), name).step(ids[None])[0])


def test_a_tied_table_is_not_reshaped_whole(tmp_path):
    fuse_decoder(exports.path("genai-llama-tied-int4"), tmp_path)
    graph = onnx.load(tmp_path / "fused.onnx", load_external_data=False).graph
    reshaped = {node.input[0] for node in graph.node if node.op_type == "Reshape"}
    assert reshaped and reshaped.isdisjoint(each.name for each in graph.initializer)
