"""What graphs are lowered to, checked on the interpreter against onnxruntime, and what is in the way."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import edgeattn
import exports
import graphs
from edgeattn.graph import fuse_model
from edgeattn.graph.manifest import Lowered
from edgeattn.op.interpreter import interpret
from edgeattn.op.program import Activation, Attend, Input, Product, widths
from edgeattn.op.weights import Files
from graphs import normal

ATTENTION = "x = com.microsoft.MultiHeadAttention<num_heads=2>(q, q, q)"
WEIGHTS = {"w": normal(32, 32) / 4, "u": normal(32, 32, seed=1) / 4, "g": normal(32), "b": normal(32, seed=1)}
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "cube": 0.044715, "root": 0.79788456, "small": 1e-5}


def lowered(nodes, **weights):
    """`nodes` make y of x, which an attention gives."""
    numbers = {name: np.float32(value) for name, value in NUMBERS.items()}
    ports = "(float[B, T, 32] q, int64[B, T] ids) => (float[?, ?, ?] y, float[B, T, 32] x)"
    graph = graphs.model(f"g {ports} {{ {ATTENTION} {nodes} }}", **WEIGHTS | numbers | weights)
    return graph, fuse_model(graph.SerializeToString(), lowers=True)


def ops_that_agree(nodes, **weights):
    """The ops after the attention, once they have given onnxruntime's result."""
    graph, fused = lowered(nodes, **weights)
    assert fused.manifest.obstacle is None
    (routine,), files = fused.lowered.program().routines, Files(None, fused.lowered.constants)
    feeds = {"q": 3 * normal(2, 5, 32), "ids": np.arange(-3, 7).reshape(2, 5)}
    y, x = graphs.plain(graph).run(None, feeds)
    session = onnxruntime.InferenceSession(files.read(routine.host).tobytes())
    results = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
    host = {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}
    ops = {name: Input("x", 32) if isinstance(op, Attend) else op for name, op in routine.ops.items()}
    output = routine.outputs["y"]
    ours = interpret(ops, files, host | {"x": x})[output.source].reshape(host[output.shape])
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
def test_an_activation_folds_into_its_product_however_it_is_spelled(nodes, activation):
    (product,) = ops_that_agree(f"p = MatMul(x, w) {nodes}")
    assert product.activation == activation


RMS = "s = Mul(x, x) m = ReduceMean(s, last) e = Add(small, m) r = Sqrt(e) n = Div(x, r)"
SIZES = {"last": [-1], "zero": [0], "first": [1], "middle": [16], "end": [32]}


@pytest.mark.parametrize(
    ("nodes", "kinds"),
    [
        (f"{RMS} o = Mul(n, g) p = MatMul(o, w) a = Add(b, p) y = Add(x, a)", "product"),
        (f"{RMS} o = Mul(n, g) p = MatMul(o, w) y = Add(o, p)", "norm product"),
        (f"{RMS} o = Add(n, b) y = Mul(o, g)", "norm elementwise"),
        ("p = MatMul(x, w) v = MatMul(x, u) a = Add(v, b) r = Relu(p) y = Mul(a, r)", "product"),
        ("p = MatMul(x, w) r = Relu(p) y = Add(r, b)", "product elementwise"),
        ("p = MatMul(x, w) r = Relu(p) y = Mul(r, p)", "product elementwise"),
        ("p = MatMul(x, w) a = Add(p, x) y = Add(a, b)", "product elementwise"),
        ("p = MatMul(x, w) d = Div(p, g) s = Sub(d, b) y = Sub(s, x)", "product elementwise elementwise"),
        (
            "p = MatMul(x, w) a = Add(p, b) l, r = Split<axis=-1, num_outputs=2>(a) "
            "s = Sigmoid(l) y = Mul(s, r)",
            "product",
        ),
        ("l = Slice(x, middle, end, last) y = Concat<axis=2>(l, x)", "join join"),
        ("l = Gather<axis=1>(x, zero) y = Add(x, l)", "gather gather elementwise"),
        ("y = Slice(x, first, end, first)", "gather"),
        ("y = Transpose<perm=[1, 0, 2]>(x)", "gather"),
        ("e = Gather(w, ids) y = Concat<axis=1>(e, x)", "gather gather"),
        ("c = Cast<to=1>(ids) m = Unsqueeze(c, last) y = Mul(x, m)", "elementwise"),
    ],
)
def test_ops_fold_only_where_the_result_stays_the_same(nodes, kinds):
    assert " ".join(op.op for op in ops_that_agree(nodes, **SIZES)) == kinds


def quantised(bits, blocks, size, zeros):
    rng = np.random.default_rng(0)
    weights = {"c": rng.integers(0, 256, (20, blocks, size * bits // 8), np.uint8), "s": normal(20 * blocks)}
    return weights | {"z": rng.integers(0, 256, (20, -(-blocks * bits // 8)), np.uint8)} if zeros else weights


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(("bits", "size"), [(4, 16), (4, 32), (4, 128), (8, 32), (8, 64)])
def test_blocks_mean_what_they_do_to_onnxruntime(bits, size, zeros):
    attributes = f"K=32, N=20, bits={bits}, block_size={size}"
    nodes = f"y = com.microsoft.MatMulNBits<{attributes}>(x, c, s{', z' * zeros})"
    ops_that_agree(nodes, **quantised(bits, -(-32 // size), size, zeros))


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
    fused = lowered(nodes, **SIZES)[1]
    assert fused.lowered is None
    with pytest.raises(ValueError, match=obstacle):
        raise ValueError(fused.manifest.obstacle)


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
        lambda op: replace(op, onto=op.x, matrices=(op.matrices[0].part(0, 5),)),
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
    ops = {name: spoil(op) if isinstance(op, Product) else op for name, op in routine.ops.items()}
    with pytest.raises(edgeattn.Error, match="contradicts itself at 'product"):
        widths(replace(routine, ops=ops), specs)


def test_a_damaged_program_is_named():
    data = json.loads(lowered("y = MatMul(x, w)")[1].lowered.json)
    next(iter(data["routines"][0]["ops"].values()))["op"] = "convolution"
    for content in (json.dumps(data).encode(), b"{", b"[]"):
        with pytest.raises(edgeattn.Error, match=r"program\.json is damaged"):
            Lowered(content, b"").program()
