"""Options of the attention ops, and ways of spelling attention, that no sample export has."""

import numpy as np
import pytest

from graphs import assert_agrees, fused, model, normal, plain


def grouped(attributes="", extra="", dim=32, pairs=16, inputs=""):
    text = f"""
    g (float[B, M, {8 * dim}] qkv, int64[B, T] attention_mask, float[B, 2, P, {dim}] past_k,
       float[B, 2, P, {dim}] past_v {inputs})
      => (float[B, M, {4 * dim}] out, float[B, 2, U, {dim}] present_k, float[B, 2, U, {dim}] present_v) {{
        count = ReduceSum<keepdims = 0>(attention_mask, axis)   last = Sub(count, axis)
        lengths = Cast<to = 6>(last)
        shape = Shape(attention_mask)   width = Gather(shape, one)   total = Cast<to = 6>(width)
        out, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2 {attributes}>
            (qkv, "", "", past_k, past_v, lengths, total, cos, sin {extra})
    }}"""
    angles = normal(100, pairs)
    return model(
        text, axis=np.array([1]), one=np.int64(1), cos=np.cos(angles), sin=np.sin(angles), sinks=normal(4)
    )


def grouped_feeds(new, past, slots=None):
    arrays = {
        name: normal(1, 2, slots or past, 32, seed=seed) for seed, name in enumerate(("past_k", "past_v"))
    }
    for each in arrays.values():
        each[:, :, past:] = 0
    return {"qkv": normal(1, new, 256), "attention_mask": np.ones((1, past + new), np.int64), **arrays}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attributes": ", do_rotary = 1, rotary_interleaved = 1"},
        {"attributes": ", do_rotary = 1", "pairs": 8},
        {"attributes": ", local_window_size = 5, softcap = 2.0, scale = 0.3"},
        {"attributes": ", smooth_softmax = 1"},
        {"extra": ', "", "", sinks'},
    ],
    ids=str,
)
def test_group_query_attention_with_each_option(options, backend):
    steps = (grouped_feeds(7, 0), grouped_feeds(1, 70), grouped_feeds(3, 9))
    (found,), _ = assert_agrees(grouped(**options), *steps, backend=backend)
    assert found.packed


def test_group_query_attention_with_a_bias():
    graph = grouped(extra=', "", bias', inputs=", float[1, 4, M, T] bias")
    assert assert_agrees(graph, {**grouped_feeds(3, 9), "bias": normal(1, 4, 3, 12)})[0]


def test_a_past_that_is_a_buffer_with_room_to_spare():
    assert assert_agrees(
        grouped(", do_rotary = 1"), grouped_feeds(1, 9, slots=40), grouped_feeds(5, 0, slots=40)
    )[0]


def test_a_buffer_that_evicts_is_laid_out_as_onnxruntimes_and_read_back():
    graph = grouped(", do_rotary = 1, local_window_size = 5, sliding_window_cache = 1")
    ours, theirs, feeds, seen = fused(graph), plain(graph), grouped_feeds(1, 0, slots=8), 0
    for new in (3, 1, 6, 1, 1, 1, 9, 1):
        seen += new
        feeds.update(qkv=normal(1, new, 256, seed=seen), attention_mask=np.ones((1, seen), np.int64))
        (out, keys, _), (expected, feeds["past_k"], feeds["past_v"]) = (
            ours.run(None, feeds),
            theirs.run(None, feeds),
        )
        np.testing.assert_allclose(out, expected, atol=2e-5)
        held = min(seen, 5)  # what lies past the held tokens is unspecified
        assert keys.shape == (1, 2, 8, 32)
        np.testing.assert_allclose(keys[:, :, :held], feeds["past_k"][:, :, :held], atol=2e-5)


PADDINGS = {
    "int32[B]": np.array([9, 5], np.int32),
    "int32[B, T]": (np.arange(9) >= np.array([[0], [3]])).astype(np.int32),
    "int32[B, M, T]": (normal(2, 4, 9) > -1).astype(np.int32),
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("padding", PADDINGS)
def test_multi_head_attention_with_bias_padding_and_a_past(padding, unidirectional):
    text = f"""
    g (float[B, M, 32] q, float[B, M, 32] k, float[B, M, 32] v, {padding} padding, float[1, 4, M, T] added,
       float[B, 4, P, 8] past_k, float[B, 4, P, 8] past_v)
      => (float[B, M, 32] out, float[B, 4, T, 8] present_k, float[B, 4, T, 8] present_v) {{
        out, present_k, present_v = com.microsoft.MultiHeadAttention
            <num_heads = 4, unidirectional = {unidirectional}>
            (q, k, v, bias, padding, added, past_k, past_v)
    }}"""
    feeds = {name: normal(2, 4, 32, seed=seed) for seed, name in enumerate("qkv")}
    feeds.update(past_k=normal(2, 4, 5, 8), past_v=normal(2, 4, 5, 8, seed=1))
    feeds.update(padding=PADDINGS[padding], added=normal(1, 4, 4, 9))
    (found,), _ = assert_agrees(model(text, bias=normal(96)), feeds)
    assert (found.causal, found.past) == (unidirectional, ("past_k", "past_v"))


def test_attention_with_its_projection_and_a_stacked_past():
    text = """
    g (float[B, M, 32] x, int32[B, T] padding, float[2, B, 4, P, 8] past)
      => (float[B, M, 32] out, float[2, B, 4, T, 8] present) {
        out, present = com.microsoft.Attention<num_heads = 4, unidirectional = 1>(x, w, bias, padding, past)
    }"""
    feeds = {"x": normal(2, 4, 32), "padding": PADDINGS["int32[B, T]"], "past": normal(2, 2, 4, 5, 8)}
    assert assert_agrees(model(text, w=normal(32, 96) / 4, bias=normal(96)), feeds)[0][0].causal


def test_quantized_attention_with_its_projection():
    text = """
    g (uint8[B, M, 32] x) => (float[B, M, 32] out) {
        out = com.microsoft.QAttention<num_heads = 4>(x, w, bias, scale, scale, "", zero)
    }"""
    rng = np.random.default_rng(0)
    weights = {
        "w": rng.integers(-50, 50, (32, 96), np.int8),
        "scale": np.float32(0.01),
        "zero": np.uint8(128),
    }
    assert assert_agrees(
        model(text, bias=normal(96), **weights), {"x": rng.integers(0, 256, (2, 5, 32), np.uint8)}
    )[0]


CORE = "t = Transpose<perm = {}>(k) s = MatMul(q, t) p = Softmax<axis = -1>(s) out = MatMul(p, v)"


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize(
    ("q", "kv", "body"),
    [
        ("M, 8", "N, 8", CORE.format([1, 0])),
        ("B, M, 8", "B, N, 8", CORE.format([0, 2, 1])),
        ("B, 2, 3, M, 8", "B, 2, 1, N, 8", CORE.format([0, 1, 2, 4, 3])),
        ("B, N, 3, M, 8", "B, N, 3, M, 8", CORE.format([0, 1, 2, 4, 3])),
        ("B, 3, M, 8", "B, 3, N, 8", """s = com.microsoft.FusedMatMul<transB = 1, alpha = 0.3>(q, k)
            p = Softmax<axis = 3>(s) dropped = Dropout(p) out = MatMul(dropped, v)"""),
    ],
)  # fmt: skip
def test_spelled_out_attention_of_any_rank(q, kv, body, opset):
    graph = model(f"g (float[{q}] q, float[{kv}] k, float[{kv}] v) => (float[{q}] out) {{ {body} }}", opset)
    sizes = {"B": 2, "M": 5, "N": 7}
    shapes = [[sizes.get(size) or int(size) for size in each.split(", ")] for each in (q, kv, kv)]
    feeds = {name: normal(*shape, seed=ord(name)) for name, shape in zip("qkv", shapes, strict=True)}
    assert len(assert_agrees(graph, feeds)[0]) == 1


def test_attention_inside_a_loop_a_computed_if_and_a_function():
    core = CORE.format([0, 2, 1])
    text = f"""
    g (float[B, M, 8] x, float[B, N, 8] k, float[B, N, 8] v) => (float[B, M, 8] y) <float[B, M, 8] looped> {{
        looped = Loop<body = body (int64 n, bool going, float[B, M, 8] q) => (bool on, float[B, M, 8] out) {{
            on = Identity(going) {core} }}>(times, "", x)
        sum = ReduceSum<keepdims = 0>(x)   positive = Greater(sum, zero)
        y = If<then_branch = a () => (float[B, M, 8] again) {{ again = local.Attend(looped, k, v) }},
               else_branch = b () => (float[B, M, 8] same) {{ same = Identity(looped) }}>(positive)
    }}
    <domain: "local", opset_import: ["": 18]>
    Attend (q, k, v) => (out) {{ {core} }}"""
    graph = model(text, times=np.int64(3), zero=np.float32(0))
    graph.opset_import.add(domain="local", version=1)
    feeds = [
        {"x": normal(2, 5, 8) + shift, "k": normal(2, 7, 8) / 3, "v": normal(2, 7, 8, seed=1)}
        for shift in (1, -1)
    ]
    assert len(assert_agrees(graph, *feeds)[0]) == 2


@pytest.mark.parametrize(
    ("port", "nodes", "defaults", "given"),
    [
        ("float[B, 1, M] other", "s = Add(product, other)", {"other": normal(1, 1, 5)}, normal(2, 1, 5)),
        (
            "int64[5] mask",
            "seen = Cast<to = 9>(mask) bias = Where(seen, shown, hidden) s = Add(product, bias)",
            {"mask": np.array([1, 1, 1, 0, 0]), "shown": np.float32(0), "hidden": np.float32(-np.inf)},
            np.array([1, 0, 1, 1, 1]),
        ),
        ("optional(float[B, M]) other", "s = Identity(product)", {}, normal(2, 5)),
    ],
)
def test_an_input_with_a_default_or_an_optional_one_may_be_left_out(port, nodes, defaults, given):
    text = f"""g (float[B, M, 8] x, float[B, 5, 8] k, {port}) => (float[B, M, 8] out) {{
        t = Transpose<perm = [0, 2, 1]>(k) product = MatMul(x, t) {nodes} p = Softmax(s) out = MatMul(p, k)
    }}"""
    feeds = {"x": normal(2, 5, 8), "k": normal(2, 5, 8, seed=1)}
    assert assert_agrees(model(text, **defaults), feeds, feeds | {port.split()[-1]: given})[0]


@pytest.mark.parametrize(("port", "given"), [("string[B]", ["a", "b"]), ("seq(float[B])", [normal(2)])])
def test_an_input_that_is_no_array_of_numbers_may_share_a_size(port, given):
    text = f"""g ({port} other, float[B, M, 8] q, float[B, M, 8] k, float[B, M, 8] v) => (float[B, M, 8] out)
        {{ {CORE.format([0, 2, 1])} }}"""
    assert assert_agrees(model(text), dict.fromkeys("qkv", normal(2, 5, 8)) | {"other": given})[0]
