"""What graphs are lowered to, checked on the interpreter against onnxruntime, and what is in the way."""

import json
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import edgeattn
import exports
import graphs
from edgeattn.graph import fuse_model
from edgeattn.program.fused import Lowered
from edgeattn.program.interpreter import interpret
from edgeattn.program.ops import Activation, Attend, Input, MatMul, widths
from edgeattn.program.weights import Files
from graphs import normal

ATTENTION = "x = com.microsoft.MultiHeadAttention<num_heads=2>(q, q, q)"
WEIGHTS = {"w": normal(32, 32) / 4, "u": normal(32, 32, seed=1) / 4, "g": normal(32), "b": normal(32, seed=1)}
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "cube": 0.044715, "root": 0.79788456, "small": 1e-5}


def lowered(nodes, rank=3, **weights):
    """`nodes` make y of x, which an attention gives."""
    numbers = {name: np.float32(value) for name, value in NUMBERS.items()}
    ports = f"(float[B, T, 32] q, int64[B, T] ids) => (float[{', '.join('?' * rank)}] y, float[B, T, 32] x)"
    graph = graphs.model(f"g {ports} {{ {ATTENTION} {nodes} }}", **WEIGHTS | numbers | weights)
    return graph, fuse_model(graph.SerializeToString(), lowers=True)


def on_host(graph, feeds):
    session = onnxruntime.InferenceSession(graph.tobytes())
    results = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def ops_that_agree(nodes, **weights):
    """The ops after the attention, once they have given onnxruntime's result."""
    graph, fused = lowered(nodes, **weights)
    assert fused.manifest.obstacle is None
    (routine,), files = fused.lowered.program().routines, Files(None, fused.lowered.constants)
    feeds = {"q": 3 * normal(2, 5, 32), "ids": np.arange(-3, 7).reshape(2, 5)}
    y, x = graphs.plain(graph).run(None, feeds)
    host = on_host(files.read(routine.host), feeds)
    ops = {name: Input("x", 32) if isinstance(op, Attend) else op for name, op in routine.ops.items()}
    rows = interpret(ops, files, host | {"x": x})
    ours = {
        name: rows[each.source].reshape(host[each.shape]).astype(each.dtype)
        for name, each in routine.outputs.items()
    }
    ours = (on_host(files.read(routine.tail), feeds | ours) if routine.tail else ours)["y"]
    np.testing.assert_allclose(ours, y, atol=2e-5 * np.abs(y).max())
    return [
        op for op in ops.values() if op.op not in ("input", "join") or len(getattr(op, "parts", "...")) != 3
    ]


@pytest.mark.parametrize(
    ("nodes", "activation"),
    [
        ("s = Sigmoid(p) y = Mul(s, p)", Activation("silu")),
        ("n = Neg(p) e = Exp(n) d = Add(e, one) y = Div(p, d)", Activation("silu")),
        ("t = Mul(p, two) s = Sigmoid(t) y = Mul(p, s)", Activation("silu", 2, 0.5)),
        ("y = com.microsoft.QuickGelu<alpha=2.0>(p)", Activation("silu", 2, 0.5)),
        ("d = Div(p, three) t = Tanh(d) y = Mul(three, t)", Activation("tanh", pytest.approx(1 / 3), 3)),
        ("y = Relu(p)", Activation("relu")),
        ("y = com.microsoft.FastGelu(p, b)", Activation("gelu_tanh")),
        (
            "c = Pow(p, three) m = Mul(c, cube) a = Add(p, m) r = Mul(a, root) t = Tanh(r) o = Add(t, one)"
            "h = Mul(o, half) y = Mul(h, p)",
            Activation("gelu_tanh"),
        ),
    ],
)
def test_an_activation_folds_into_its_matmul_however_it_is_spelled(nodes, activation):
    (matmul,) = ops_that_agree(f"p = MatMul(x, w) {nodes}")
    assert matmul.activation == activation


RMS = "s = Mul(x, x) m = ReduceMean(s, last) e = Add(small, m) r = Sqrt(e) n = Div(x, r)"
SIZES = {"last": [-1], "zero": [0], "first": [1], "middle": [16], "end": [32]}
SIZES |= {"heads": [0, 0, 2, 16], "head": [0, 0, 1, 32], "row": [0, 0, 32], "flat": [-1, 32]}
BY_HEAD = "p = MatMul(x, w) h = Reshape(p, heads) t = Transpose<perm=[0, 2, 1, 3]>(h)"
BY_TOKEN = "k = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(k, row)"


@pytest.mark.parametrize(
    ("nodes", "kinds"),
    [
        (f"{RMS} o = Mul(n, g) p = MatMul(o, w) a = Add(b, p) y = Add(x, a)", "matmul"),
        (f"{RMS} o = Mul(n, g) p = MatMul(o, w) y = Add(o, p)", "norm matmul"),
        (f"{RMS} o = Add(n, b) y = Mul(o, g)", "norm elementwise"),
        ("p = MatMul(x, w) v = MatMul(x, u) a = Add(v, b) r = Relu(p) y = Mul(a, r)", "matmul"),
        ("p = MatMul(x, w) r = Relu(p) y = Add(r, b)", "matmul elementwise"),
        ("p = MatMul(x, w) r = Relu(p) y = Mul(r, p)", "matmul elementwise"),
        ("p = MatMul(x, w) a = Add(p, x) y = Add(a, b)", "matmul elementwise"),
        ("p = MatMul(x, w) d = Div(p, g) s = Sub(d, b) y = Sub(s, x)", "matmul elementwise elementwise"),
        (
            "p = MatMul(x, w) a = Add(p, b) l, r = Split<axis=-1, num_outputs=2>(a) "
            "s = Sigmoid(l) y = Mul(s, r)",
            "matmul",
        ),
        ("l = Slice(x, middle, end, last) y = Concat<axis=2>(l, x)", "join join"),
        ("l = Gather<axis=1>(x, zero) y = Add(x, l)", "gather gather elementwise"),
        ("y = Slice(x, first, end, first)", "gather"),
        ("y = Transpose<perm=[1, 0, 2]>(x)", "gather"),
        ("e = Gather(w, ids) y = Concat<axis=1>(e, x)", "gather gather"),
        ("c = Cast<to=1>(ids) m = Unsqueeze(c, last) y = Mul(x, m)", "elementwise"),
        (f"{RMS} a = Add(one, g) o = Mul(n, a) y = MatMul(o, w)", "matmul"),
        (
            "m = Mul(w, two) c = Slice(m, zero, middle, last) d = Slice(b, middle, end) "
            "p = MatMul(x, c) y = Add(p, d)",
            "matmul",
        ),
        ("m = Mul(w, g) t = Transpose(m) e = Gather(t, ids) y = Add(x, e)", "gather elementwise"),
        (f"{RMS} c = CastLike(g, x) o = Mul(n, c) l = CastLike(o, x) y = MatMul(l, w)", "matmul"),
        ("y = com.microsoft.FusedMatMul<alpha=0.3, transB=1>(x, w)", "matmul"),
        (
            f"{BY_HEAD} {RMS.replace('x', 't')} d = Slice(g, middle, end) o = Mul(n, d) {BY_TOKEN}",
            "matmul norm",
        ),
        (f"h = Reshape(x, head) t = Transpose<perm=[0, 2, 1, 3]>(h) o = Relu(t) {BY_TOKEN}", "elementwise"),
        (
            "d = Cast<to=11>(x) s = Mul(d, d) m = ReduceMean(s, last) c = Cast<to=11>(small) "
            "e = Add(m, c) r = Sqrt(e) n = Div(d, r) y = Cast<to=1>(n)",
            "norm",
        ),
    ],
)
def test_ops_fold_only_where_the_result_stays_the_same(nodes, kinds):
    assert " ".join(op.op for op in ops_that_agree(nodes, **SIZES)) == kinds


def test_a_small_constant_is_not_taken_for_rounding():
    nodes = "h = Cast<to=10>(x) a = Add(h, little) y = Cast<to=1>(a)"
    fused = lowered(nodes, little=np.float16(2**-11))[1]
    (routine,), files = fused.lowered.program().routines, Files(None, fused.lowered.constants)
    assert (files.read(routine.ops[routine.outputs["y"].source].bias) == 2**-11).all()


def test_nodes_on_the_host_are_not_taken_for_equal_by_how_they_print():
    fills = (f"{x} = ConstantOfShape<value=float[1] {{0.5{n}}}>(s)" for n, x in enumerate("cd"))
    with np.printoptions(precision=1):
        ops_that_agree(f"s = Shape(q) {' '.join(fills)} m = Mul(x, c) y = Mul(m, d)")


MEAN = "c = Cast<to=1>(ids) m = Unsqueeze(c, last) p = Mul(x, m) s = ReduceSum<keepdims=0>(p, first)"


@pytest.mark.parametrize(
    ("nodes", "kinds"),
    [
        (f"{MEAN} n = ReduceSum<keepdims=0>(m, first) y = Div(s, n)", ""),
        (
            "c = Cast<to=9>(ids) m = Unsqueeze(c, last) p = Where(m, x, one) "
            "y = ReduceMean<keepdims=0>(p, first)",
            "",
        ),
        ("p = MatMul(x, w) s = ReduceMax<keepdims=0>(p, first) y = LpNormalization(s)", "matmul"),
        ("z = Squeeze(zero) l = Gather<axis=1>(x, z) n = ReduceL2(l, last) y = Div(l, n)", "gather"),
        ("p = MatMul(x, w) l = Slice(p, zero, first, last) y = Squeeze(l, last)", "matmul"),
        (
            "f = Reshape(x, flat) "
            'y = com.microsoft.FusedGemm<alpha=0.5, beta=2.0, activation="Tanh">(f, w, b)',
            "matmul elementwise elementwise",
        ),
    ],
)
def test_an_encoder_may_end_in_pooling_or_in_a_score_for_each_token(nodes, kinds):
    assert " ".join(op.op for op in ops_that_agree(nodes, rank=2, **SIZES)) == kinds


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ('i, "", w, u, "", g, b', "y, n"),
        ('i, t, w, u, w, g, b, "", t', "y, n"),
        ("i, t, w, u, w, g, b, t", "e, n, y"),
    ],
)
def test_embeddings_with_their_norm_mean_what_they_do_to_onnxruntime(inputs, outputs):
    indices = "a = Abs(ids) i = Cast<to=6>(a) l = Less(ids, first) t = Cast<to=6>(l)"
    ops_that_agree(f"{indices} {outputs} = com.microsoft.EmbedLayerNormalization({inputs})", **SIZES)


def quantized(bits, blocks, size, zeros):
    rng = np.random.default_rng(0)
    weights = {"c": rng.integers(0, 256, (20, blocks, size * bits // 8), np.uint8), "s": normal(20 * blocks)}
    return weights | {"z": rng.integers(0, 256, (20, -(-blocks * bits // 8)), np.uint8)} if zeros else weights


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(("bits", "size"), [(4, 16), (4, 32), (4, 128), (8, 32), (8, 64)])
def test_blocks_mean_what_they_do_to_onnxruntime(bits, size, zeros):
    attributes = f"K=32, N=20, bits={bits}, block_size={size}"
    nodes = f"y = com.microsoft.MatMulNBits<{attributes}>(x, c, s{', z' * zeros})"
    ops_that_agree(nodes, **quantized(bits, -(-32 // size), size, zeros))


@pytest.mark.parametrize(("levels", "quantizes"), [((4, 4), True), ((4, 0), False), ((3, 3), False)])
def test_activations_may_be_quantized_only_where_every_node_allows_it(levels, quantizes):
    matmuls = (
        f"{x} = com.microsoft.MatMulNBits<K=32, N=20, block_size=32, accuracy_level={level}>(x, c, s)"
        for x, level in zip("pv", levels, strict=True)
    )
    fused = lowered(f"{' '.join(matmuls)} r = Relu(p) y = Mul(r, v)", **quantized(4, 1, 32, False))[1]
    (routine,) = fused.lowered.program().routines
    assert [op.quantizes_activations for op in routine.ops.values() if isinstance(op, MatMul)] == [quantizes]


@pytest.mark.parametrize(("size", "whole"), [(16, True), (32, True), (16, False)])
def test_zero_points_may_be_floats(size, whole):
    zeros = 8 + 5 * normal(20, 32 // size)
    nodes = f"y = com.microsoft.MatMulNBits<K=32, N=20, bits=4, block_size={size}>(x, c, s, z)"
    ops = ops_that_agree(
        nodes, **quantized(4, 32 // size, size, False), z=zeros.round().clip(0, 15) if whole else zeros
    )
    assert len(ops) == (1 if whole else 3)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
def test_a_table_in_blocks_means_what_it_does_to_onnxruntime(dtype, zeros):
    rng, packed = np.random.default_rng(0), 1 + (dtype == np.uint8)
    c, z = (rng.integers(0, 16**packed, (20, width // packed)).astype(dtype) for width in (32, 2))
    nodes = f"y = com.microsoft.GatherBlockQuantized<block_size=16>(c, ids, s{', z' * zeros})"
    ops_that_agree(nodes, c=c, s=normal(20, 2), z=z)


@pytest.mark.parametrize(
    ("nodes", "obstacle"),
    [
        ("p = Softmax(x) y = MatMul(p, w)", "Softmax 'Softmax of p' is in the way: there is no kernel"),
        ("s = ReduceSum(x, first) y = Sub(x, s)", "ReduceSum .* no kernel"),
        (f"{BY_HEAD} o = Add(t, by_head) {BY_TOKEN}", "it works on heads"),
        (
            "y = com.microsoft.MatMulNBits<K=32, N=20, block_size=32, weight_prepacked=1>(x, c, scales)",
            "CUDA",
        ),
        ("e = Erf(x) y = Mul(e, x)", "Erf .* no kernel"),
        (
            RMS.replace("s, last", "s, first").replace(" n =", " y ="),
            "Div .* outside a norm|Div .* last axis",
        ),
        (RMS.replace("Div(x, r)", "Div(q, r)").replace(" n =", " y ="), "Div .* outside a norm"),
        ("t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(x, t)", "MatMul .* not a constant matrix"),
        (
            "i = ArgMax<axis=2, keepdims=0>(x) y = Gather(w, i)",
            "an index .* depends on an attention's result",
        ),
    ],
)
def test_what_is_in_the_way_is_named(nodes, obstacle):
    weights = {"by_head": normal(2, 1, 16), "c": np.zeros((20, 1, 16), np.uint8), "scales": normal(20)}
    fused = lowered(nodes, **SIZES, **weights)[1]
    assert fused.lowered is None
    assert re.search(obstacle, fused.manifest.obstacle)


@pytest.mark.parametrize("defaults", [{}, {"switch": np.array(True)}])
def test_an_if_gives_a_routine_for_each_branch_only_if_its_switch_must_be_fed(defaults):
    def branch(name):
        return f"{name} () => (float[B, T, 32] x) {{ {ATTENTION} }}"

    text = f"""g (float[B, T, 32] q, bool switch) => (float[B, T, 32] y) {{
        y = If<then_branch = {branch("a")}, else_branch = {branch("b")}>(switch)
    }}"""
    found = fuse_model(graphs.model(text, **defaults).SerializeToString(), lowers=True).lowered
    whens = [each.when for each in found.program().routines] if found else []
    assert whens == ([] if defaults else [("switch", True), ("switch", False)])


@pytest.mark.parametrize("name", exports.LOWERED)
def test_an_export_takes_at_most_ten_dispatches_a_layer(name):
    fused = fuse_model(exports.path(name), lowers=True)
    assert fused.graph == fuse_model(exports.path(name)).graph
    for routine in fused.lowered.program().routines:
        first, second = (at for at, op in enumerate(routine.ops.values()) if isinstance(op, Attend))
        assert second - first + 2 <= 10  # an attention is three


@pytest.mark.parametrize(
    "spoil",
    [
        lambda op: replace(op, x="nothing"),
        lambda op: replace(op, residual=op.x, matrices=(op.matrices[0].part(0, 5),)),
        lambda op: replace(op, matrices=(replace(op.matrices[0], end=33),)),
        lambda op: replace(op, bias=op.matrices[0].values),
        lambda op: replace(op, gated=True),
        lambda op: replace(op, activation=Activation("unheard of")),
    ],
)
def test_a_program_that_would_send_a_kernel_out_of_bounds_is_refused(spoil):
    fused = lowered("y = MatMul(x, w)")[1]
    (routine,), specs = fused.lowered.program().routines, [fused.manifest.attentions[0].spec("int8")]
    assert widths(routine, specs)[routine.outputs["y"].source] == 32
    ops = {name: spoil(op) if isinstance(op, MatMul) else op for name, op in routine.ops.items()}
    with pytest.raises(edgeattn.Error, match="contradicts itself at 'matmul"):
        widths(replace(routine, ops=ops), specs)


def test_a_damaged_program_is_named():
    data = json.loads(lowered("y = MatMul(x, w)")[1].lowered.json)
    next(iter(data["routines"][0]["ops"].values()))["op"] = "convolution"
    for content in (json.dumps(data).encode(), b"{", b"[]"):
        with pytest.raises(edgeattn.Error, match=r"program\.json is damaged"):
            Lowered(content, b"").program()
