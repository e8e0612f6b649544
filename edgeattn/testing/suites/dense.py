"""`edgeattn.attention`: shapes, masks, options, types and layouts."""

import itertools
from typing import Any

import numpy as np

from edgeattn.op import Array
from edgeattn.testing import compare, expected
from edgeattn.testing.case import case, element_type
from edgeattn.testing.compare import require
from edgeattn.testing.mirror import Mirror
from edgeattn.testing.rig import Rig

# The shapes of ncnn's SDPA tests: heads, kv heads, queries, keys, dim, value dim, mask, scale.
NCNN = (
    (15, 5, 17, 32, 28, 11, "masked", -0.4),
    (8, 8, 66, 66, 32, 20, None, None),
    (8, 8, 64, 61, 26, 18, "masked", None),
    (7, 7, 62, 61, 40, 24, None, None),
    (6, 6, 22, 19, 24, 16, "masked", None),
    (15, 5, 17, 127, 28, 32, None, 0.1),
)

# Queries and keys. Kernels tend to have a path for each.
STEPS = {"prefill": (45, 150), "decode": (1, 330), "short": (3, 70), "long": (300, 600)}
OPTIONS = ("scale", "window", "softcap", "alibi", "sinks", "output_scale", "all")


def _ncnn(rig: Rig, *row: Any) -> tuple[tuple[Array, Array, Array], dict[str, Any]]:
    heads, kv_heads, queries, keys, dim, value_dim, masked, scale = row
    qkv = rig.qkv(queries, keys, heads=heads, kv_heads=kv_heads, dim=dim, value_dim=value_dim)
    return qkv, {"scale": scale, "mask": rig.normal(queries, keys) if masked else None}


@case("dense", NCNN, quick=2)
def ncnn(rig: Rig, *row: Any) -> None:
    qkv, options = _ncnn(rig, *row)
    rig.check_attention(*qkv, **options)


@case("dense")
def ncnn_through_an_empty_cache(rig: Rig) -> None:
    (q, k, v), options = _ncnn(rig, *NCNN[-1])
    manager = Mirror(rig, kv_heads=5, dim=28, value_dim=32).manager
    cache = manager.new()
    with manager.uneven_step([(cache, 127, 17)]) as step:
        out = rig.call(step.attend, 0, *(x[0].swapaxes(0, 1) for x in (q, k, v)), causal=False, **options)
    rig.expect(compare.by_sequence(out, [17]), expected.dense(q, k, v, **options))


@case("out-of-memory", NCNN)
def ncnn_each_allocation_failing(rig: Rig, *row: Any) -> None:
    qkv, options = _ncnn(rig, *row)
    rig.each_allocation_failing(lambda: rig.check_attention(*qkv, **options), rig.allocator.verify)


@case("dense", ["bool", None])
def iree_batches(rig: Rig, mask: str | None) -> None:
    allowed = rig.rng.random((3, 1, 20, 48)) < 0.7 if mask else None
    rig.check_attention(*rig.qkv(20, 48, batch=3, kv_heads=4), mask=allowed, scale=0.25)


@case("heads", [(6, 2), (5, 1), (3, 3), (32, 8), (32, 1), (14, 2), (71, 1)], quick=2)
def grouped(rig: Rig, heads: int, kv_heads: int) -> None:
    for queries in (1, 19):
        rig.check_attention(*rig.qkv(queries, 83, batch=2, heads=heads, kv_heads=kv_heads), causal=True)


_DIMS = [(7, 5), (80, 80), (1, 3), (3, 1), (17, 33), (26, 26), (64, 64), (96, 96), (128, 128), (129, 127)]


@case("sizes", [*_DIMS, (192, 128), (256, 256), (511, 509), (512, 512), (16, 512), (512, 16)], quick=2)
def dims(rig: Rig, dim: int, value_dim: int) -> None:
    for queries in (1, 21):
        rig.check_attention(*rig.qkv(queries, 77, batch=3, dim=dim, value_dim=value_dim), causal=True)


@case("sizes", [(1, 17, 65), (2, 15, 16), (31, 32, 33), (63, 64, 127), (128, 129, 255), (256, 257, 513)])
def keys_around_a_tile(rig: Rig, *lengths: int) -> None:
    for keys, queries in itertools.product(lengths, (1, 7)):
        rig.check_attention(*rig.qkv(queries, keys))


@case("sizes", [(2, 5, 13), (3, 4, 6, 8), (15, 16, 17), (31, 33, 63), (64, 65, 129)])
def queries_around_a_tile(rig: Rig, *counts: int) -> None:
    for queries, kv_heads in itertools.product(counts, (2, 4)):
        rig.check_attention(*rig.qkv(queries, 140, kv_heads=kv_heads), causal=True)


@case("sizes")
def nothing_to_attend(rig: Rig) -> None:
    for batch, queries, keys in ((1, 0, 5), (1, 5, 0), (0, 5, 5), (2, 0, 0), (1, 1, 1)):
        rig.check_attention(*rig.qkv(queries, keys, batch=batch))


@case("causal", [(1, 4), (70, 70), (40, 25), (2, 2), (5, 200), (130, 131), (300, 600)], quick=3)
def last_query_sees_last_key(rig: Rig, queries: int, keys: int) -> None:
    rig.check_attention(*rig.qkv(queries, keys, batch=2), causal=True)


@case(
    "masks", itertools.product(("bhqk", "k", "qk", "bk", "hk", "bqk", "hqk", "q"), ("bool", "add")), quick=3
)
def broadcast(rig: Rig, axes: str, kind: str) -> None:
    """The mask has the axes named, and size 1 on the others."""
    for queries in (1, 18):
        shape = [size if axis in axes else 1 for axis, size in zip("bhqk", (2, 4, queries, 75), strict=True)]
        while shape[0] == 1 and len(shape) > 1:
            del shape[0]
        allowed = rig.rng.random(shape) < 0.7
        mask = allowed if kind == "bool" else np.where(allowed, rig.normal(*shape), np.float32(-np.inf))
        rig.check_attention(*rig.qkv(queries, 75, batch=2), mask=mask)


@case("masks", ["bool", "add"], quick=2)
def fully_masked_rows_give_zeros(rig: Rig, kind: str) -> None:
    for queries, keys in (STEPS["prefill"], STEPS["decode"]):
        allowed = np.ones((2, 4, queries, keys), bool)
        allowed[0, :, 0] = allowed[1, 1] = allowed[1, 2, queries // 2 :] = False
        mask = allowed if kind == "bool" else np.where(allowed, np.float32(0), np.float32(-np.inf))
        rig.check_attention(*rig.qkv(queries, keys, batch=2), mask=mask)


@case("masks", ["lowest", "inf", "bool", "10000"])
def whole_tiles_hidden(rig: Rig, spelling: str) -> None:
    """Padding on either side, as exporters spell it."""
    hidden = {"lowest": float(np.finfo(np.float32).min), "inf": -np.inf, "10000": -1e4}.get(spelling)
    allowed = np.ones((3, 1, 1, 600), bool)
    allowed[0, ..., :290] = allowed[1, ..., 200:] = allowed[2, ..., 30:550] = False
    mask = allowed if hidden is None else np.where(allowed, np.float32(0), np.float32(hidden))
    for queries in (1, 9):
        rig.check_attention(*rig.qkv(queries, 600, batch=3), mask=mask)


@case("masks", STEPS, quick=2)
def none_is_all_allowed(rig: Rig, step: str) -> None:
    qkv, shape = rig.qkv(*STEPS[step]), STEPS[step]
    for causal in (False, True):
        right = expected.dense(*qkv, causal=causal)
        for mask in (None, np.ones(shape, bool), np.zeros(shape, np.float32)):
            rig.expect(rig.attention(*qkv, mask=mask, causal=causal), right)


def _option(names: str) -> None:
    @case("options-together" if names == "all" else names, STEPS, quick=2)
    def dense(rig: Rig, step: str) -> None:
        qkv, options = rig.qkv(*STEPS[step], batch=2), rig.options(names)
        rig.check_attention(*qkv, **options)
        rig.check_attention(*qkv, **options, mask=rig.normal(*STEPS[step]))


for _names in OPTIONS:
    _option(_names)


@case("scale", [0.0, -0.2, 1e-4])
def any_sign(rig: Rig, scale: float) -> None:
    for step in ("prefill", "decode"):
        rig.check_attention(*rig.qkv(*STEPS[step]), scale=scale, causal=True)


@case("scale")
def scores_beyond_the_range_of_exp(rig: Rig) -> None:
    """Each query is one of the keys, which then wins by hundreds: rounding cannot change the winner."""
    _, k, v = rig.qkv(0, 300, dim=64)
    for queries in (1, 20):
        q = k[:, :, rig.rng.permutation(300)[:queries]].repeat(2, axis=1)
        rig.check_attention(q, k, v, scale=30.0)


@case("window", [1, 2, 16, 63, 64, 65, 256, 10**6])
def widths(rig: Rig, window: int) -> None:
    for queries in (1, 70):
        rig.check_attention(*rig.qkv(queries, 330), causal=True, window=window)


@case("sinks")
def with_masked_rows_and_extreme_logits(rig: Rig) -> None:
    sinks = np.array([-np.inf, -200, 2, 9], np.float32)
    rig.check_attention(*rig.qkv(12, 9), causal=True, sinks=sinks)


@case("types", ["float16", "bfloat16"], quick=2)
def in_and_out(rig: Rig, name: str) -> None:
    dtype = element_type(name)
    q, k, v = (x.astype(dtype) for x in rig.qkv(9, 70))
    mask = rig.normal(9, 70).astype(dtype)
    out = rig.check_attention(q, k, v, mask=mask)
    require(out.dtype == dtype, f"the result is {out.dtype}, though q is {name}")
    rig.expect(rig.attention(q, k, v, dtype=np.float32), expected.dense(q, k, v))
    rig.check_attention(q.astype(np.float32), k, v.astype(np.float32))


def _laid_out(rig: Rig, x: Array, layout: str) -> Array:
    """The values of x in guarded memory, with NaN in the gaps."""
    if layout == "transposed":
        return rig.guarded(x.T.copy()).T
    if layout == "reversed":
        return np.flip(rig.guarded(np.flip(x)))
    if layout == "unaligned":
        shifted = rig.guarded(np.frombuffer(bytearray(b"\xff" + x.tobytes()), np.uint8))
        return shifted[1:].view(x.dtype).reshape(x.shape)
    step = 2 if layout == "gaps" else 1
    inner = tuple(slice(1, 1 + step * size, step) for size in x.shape)
    outer = np.full([step * size + 2 for size in x.shape], np.nan, x.dtype)
    outer[inner] = x
    return rig.guarded(outer)[inner]


@case("strides", ["inner", "gaps", "transposed", "reversed", "unaligned"], quick=2)
def read_only_views(rig: Rig, layout: str) -> None:
    for queries in (1, 9):
        arrays = (*rig.qkv(queries, 70), rig.normal(4, queries, 70))
        q, k, v, mask = (_laid_out(rig, x, layout) for x in arrays)
        rig.check_attention(q, k, v, mask=mask)

    mirror = Mirror(rig)
    sequence, new = mirror.new(), mirror.draw(20)
    with mirror.manager.step([(sequence.cache, 20)]) as step:
        out = step.attend(0, *(_laid_out(rig, x[0], layout) for x in (new.q, new.k, new.v)))
    sequence.tokens = new
    rig.expect(compare.by_sequence(out, [20]), mirror.right(0, [(sequence, 20)]))


@case("strides")
def broadcast_views(rig: Rig) -> None:
    q, k, v = rig.qkv(9, 70, kv_heads=1)
    k, v = (np.broadcast_to(rig.guarded(x), (3, 2, 70, 32)) for x in (k, v))
    rig.check_attention(np.broadcast_to(rig.guarded(q), (3, 4, 9, 32)), k, v)


@case("threads", [(3, 1500), (1, 5000), (2, 5000), (7, 5000), (4, 33000)])
def long_decode_of_one_kv_head(rig: Rig, threads: int, keys: int) -> None:
    """Too little work a head to share, unless the keys are split and the parts merged."""
    rig.threads = threads
    qkv = rig.qkv(1, keys, kv_heads=1)
    rig.check_attention(*qkv)
    rig.check_attention(*qkv, mask=np.arange(keys) > 0.6 * keys)
    rig.check_attention(*qkv, causal=True, window=keys // 2 + 1)


@case("options-together", [(3, 1500), (2, 9000)])
def long_decode(rig: Rig, threads: int, keys: int) -> None:
    rig.threads = threads
    options: dict[str, Any] = rig.options("all") | {"window": keys - 100}
    rig.check_attention(*rig.qkv(2, keys, kv_heads=1), **options)


@case("threads", [3, 1, 2, 8])
def prefill(rig: Rig, threads: int) -> None:
    rig.threads = threads
    rig.check_attention(*rig.qkv(150, 200, heads=6, kv_heads=3), causal=True)
