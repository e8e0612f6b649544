"""Graphs that resemble attention, or a mask that resembles a causal one. Each keeps onnxruntime's answer."""

import numpy as np
import pytest

from graphs import assert_agrees, model, normal

INTS = {name: np.int64(value) for name, value in {"zero": 0, "one": 1, "two": 2, "six": 6}.items()}
AXES = {f"axis{n}": np.array([n]) for n in range(4)}
FILLS = {"shown": np.float32(0), "hidden": np.float32(-np.inf)}


def attention(
    scores="s = Identity(product)",
    softmax="p = Softmax(s)",
    keys="kk = Identity(k) vv = Identity(v)",
    outputs="",
    kv_heads=4,
    **weights,
):
    """`i` and `j` are the positions of queries and keys."""
    text = f"""
    g (float[B, 4, M, 8] q, float[B, {kv_heads}, N, 8] past_k, float[B, {kv_heads}, N, 8] past_v,
       float[B, {kv_heads}, M, 8] new_k, float[B, {kv_heads}, M, 8] new_v)
      => (float[B, 4, M, 8] out, float[B, {kv_heads}, T, 8] k, float[B, {kv_heads}, T, 8] v {outputs}) {{
        k = Concat<axis = 2>(past_k, new_k)
        v = Concat<axis = 2>(past_v, new_v)
        {keys}
        past_shape = Shape(past_k)    past = Gather(past_shape, two)
        key_shape = Shape(k)          total = Gather(key_shape, two)
        j = Range(zero, total, one)   rows = Range(past, total, one)   i = Unsqueeze(rows, axis1)
        turned = Transpose<perm = [0, 1, 3, 2]>(kk)
        product = MatMul(q, turned)
        {scores}
        {softmax}
        out = MatMul(p, vv)
    }}"""
    return model(text, **INTS, **AXES, **FILLS, **weights)


def masked(rule, **weights):
    return attention(f"{rule} mask = Where(seen, shown, hidden) s = Add(product, mask)", **weights)


def feeds(kv_heads=4, sizes=((3, 0), (1, 3), (9, 0), (4, 70))):
    for new, past in sizes:
        arrays = {
            f"{kind}_{each}": (kind == "new" and new) or past for kind in ("new", "past") for each in "kv"
        }
        yield {
            "q": normal(2, 4, new, 8),
            **{
                name: normal(2, kv_heads, n, 8, seed=seed) for seed, (name, n) in enumerate(arrays.items(), 1)
            },
        }


@pytest.mark.parametrize(
    ("rule", "window"),
    [
        ("seen = LessOrEqual(j, i)", None),
        ("later = Greater(j, i) seen = Not(later)", None),
        ("next = Add(i, one) seen = Greater(next, j)", None),
        ("gap = Sub(i, j) near = Less(gap, six) a = GreaterOrEqual(gap, zero) seen = And(a, near)", 6),
        ("edge = Sub(i, six) near = GreaterOrEqual(j, edge) a = LessOrEqual(j, i) seen = And(near, a)", 7),
        ("seen = Equal(i, j)", 1),
    ],
)
def test_a_causal_or_windowed_mask_is_proved_and_dropped(rule, window):
    (found,), _ = assert_agrees(masked(rule), *feeds())
    assert (found.causal, found.window, found.mask) == (True, window, "none")
    assert found.present == ("k", "v")


@pytest.mark.parametrize(
    "rule",
    [
        "a = LessOrEqual(j, i) late = Greater(i, six) seen = Or(a, late)",  # causal on short inputs only
        "a = LessOrEqual(j, i) prefix = Less(j, two) seen = Or(a, prefix)",
        "own = Sub(i, past) seen = LessOrEqual(j, own)",  # aligned to the first key
        "next = Add(i, one) seen = LessOrEqual(j, next)",
        "seen = GreaterOrEqual(j, i)",
        "n = Div(i, six) at = Mul(n, six) a = LessOrEqual(j, i) b = LessOrEqual(at, j) seen = And(a, b)",
        "gap = Sub(i, j) a = LessOrEqual(j, i) hole = Equal(gap, six) seen = Xor(a, hole)",
        "gap = Sub(i, j) seen = Less(gap, six)",
    ],
)
def test_any_other_mask_stays_a_tensor(rule):
    (found,), _ = assert_agrees(masked(rule), *feeds())
    assert (found.causal, found.mask) == (False, "tensor")


@pytest.mark.parametrize(("spoiled", "mask"), [(False, "none"), (True, "tensor")])
def test_a_constant_triangle_is_causal_only_if_all_of_it_is(spoiled, mask):
    table = np.tril(np.ones((80, 80), bool))
    table[72, 5] = not spoiled
    rule = """start = Unsqueeze(past, axis0) end = Unsqueeze(total, axis0)
              some = Slice(table, start, end, axis0) seen = Slice(some, axis0, end, axis1)"""
    (found,), _ = assert_agrees(masked(rule, table=table), *feeds())
    assert found.mask == mask


def test_a_mask_that_only_lowers_scores_is_not_taken_to_hide_them():
    scores = "seen = LessOrEqual(j, i) mask = Where(seen, shown, low) s = Add(product, mask)"
    (found,), _ = assert_agrees(attention(scores, low=np.float32(-3)), *feeds())
    assert found.mask == "tensor"


def test_a_scale_after_the_mask_scales_the_mask_too():
    scores = "gap = Sub(j, i) bias = Cast<to = 1>(gap) sum = Add(product, bias) s = Mul(sum, half)"
    (found,), _ = assert_agrees(attention(scores, half=np.float32(0.5)), *feeds())
    assert found.scale == 0.5


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"softmax": "p = Softmax<axis = 2>(s)"}, "not over the keys"),
        ({"softmax": "p = Softmax<axis = 1>(s)"}, "not over the keys"),
        ({"outputs": ", float[B, 4, M, T] p"}, "probabilities are also used"),
        ({"outputs": ", float[B, 4, M, T] product"}, "scores are also used"),
        ({"softmax": "soft = Softmax(s) p = Mul(soft, soft)"}, "pass through Mul"),
        ({"scores": "s = Relu(product)"}, "pass through Relu"),
        (
            {"scores": "gap = Sub(j, i) bias = Cast<to = 1>(gap) sum = Add(product, bias) s = Tanh(sum)"},
            "capped after",
        ),
    ],
)
def test_what_is_not_attention_is_left_with_a_reason(parts, reason):
    found, (why,) = assert_agrees(attention(**parts), *feeds())
    assert not found
    assert reason in why


def repeated(how):
    lines = (how.replace("X", each).replace("Y", each * 2) for each in "kv")
    constants = {
        "twice1": np.array([1, 2, 1, 1, 1]),
        "twice2": np.array([1, 1, 2, 1, 1]),
        "tiles": np.array([1, 2, 1, 1]),
        "four": np.array([0, 4, -1, 8]),
        "pairs": np.array([0, 0, 1, 1]),
        "turns": np.array([0, 1, 0, 1]),
    }
    return attention(keys=" ".join(lines), kv_heads=2, **constants)


@pytest.mark.parametrize(
    ("how", "kv_heads"),
    [
        ("X1 = Unsqueeze(X, axis2) X2 = Expand(X1, twice2) Y = Reshape(X2, four)", 2),
        ("X1 = Unsqueeze(X, axis2) X2 = Tile(X1, twice2) Y = Reshape(X2, four)", 2),
        ("Y = Gather<axis = 1>(X, pairs)", 2),
        ("X1 = Unsqueeze(X, axis1) X2 = Expand(X1, twice1) Y = Reshape(X2, four)", 4),
        ("Y = Tile(X, tiles)", 4),
        ("Y = Gather<axis = 1>(X, turns)", 4),
        ("Y = Concat<axis = 1>(X, X)", 4),
    ],
)
def test_heads_are_grouped_when_repeated_and_not_when_tiled(how, kv_heads):
    (found,), _ = assert_agrees(repeated(how), *feeds(kv_heads=2))
    assert found.kv_heads == kv_heads


def test_a_present_that_the_graph_also_reads_stays_an_array():
    graph = attention(softmax="p = Softmax(s) sum = ReduceSum<keepdims = 0>(k)", outputs=", float sum")
    (found,), _ = assert_agrees(graph, *feeds(sizes=[(2, 1)]))
    assert found.present is None


@pytest.mark.parametrize(
    ("both", "rope_dim"),
    [
        ("both = Concat<axis = -1>(angles, angles)", 8),
        ("both = Concat<axis = -1>(angles, other)", 0),
        ("a = Transpose(angles) b = Concat<axis = 0>(a, a) both = Transpose(b)", 8),
        ("a = Transpose(angles) o = Transpose(other) b = Concat<axis = 0>(a, o) both = Transpose(b)", 0),
    ],
)
def test_rope_is_folded_only_if_both_halves_turn_by_the_same_angles(both, rope_dim):
    turn = """X1 = Slice(X, axis0, half, axis3) X2 = Slice(X, half, end, axis3) X3 = Neg(X2)
              X4 = Concat<axis = -1>(X3, X1) X5 = Mul(X, cos) X6 = Mul(X4, sin) XX = Add(X5, X6)"""
    text = f"""
    g (float[B, 4, M, 8] q, float[B, 4, M, 8] k, float[B, 4, M, 8] v, float[M, 4] angles, float[M, 4] other)
      => (float[B, 4, M, 8] out) {{
        {both}   cos = Cos(both)   sin = Sin(both)
        {turn.replace("X", "q")} {turn.replace("X", "k")}
        turned = Transpose<perm = [0, 1, 3, 2]>(kk)
        s = MatMul(qq, turned)   p = Softmax(s)   out = MatMul(p, v)
    }}"""
    arrays = {name: normal(2, 4, 5, 8, seed=seed) for seed, name in enumerate("qkv")}
    arrays.update(angles=normal(5, 4), other=normal(5, 4, seed=1))
    (found,), _ = assert_agrees(model(text, half=np.array([4]), end=np.array([8]), **AXES), arrays)
    assert found.rope_dim == rope_dim


def test_an_attention_of_which_only_the_present_is_used_is_left():
    text = """g (float[B, T, 16] x, float[B, 2, P, 8] past_key, float[B, 2, P, 8] past_value, int32[B] ends,
        int32 total) => (float[B, 2, ?, 8] present_key, float[B, 2, ?, 8] present_value) {
        y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            x, x, x, past_key, past_value, ends, total)
    }"""
    arrays = {"x": normal(1, 5, 16), "ends": np.array([4], np.int32), "total": np.array(5, np.int32)}
    arrays |= dict.fromkeys(["past_key", "past_value"], normal(1, 2, 0, 8))
    assert assert_agrees(model(text), arrays) == ((), ["only its present is used"])


def test_a_classifiers_softmax_is_no_attention():
    text = "g (float[B, 8] x) => (float[B, 8] y) { s = MatMul(x, w) p = Softmax(s) y = MatMul(p, w) }"
    assert assert_agrees(model(text, w=normal(8, 8)), {"x": normal(3, 8)}, strict=True) == ((), [])
