"""Inputs that have tripped other runtimes: NaN next door, offsets and outliers in keys, and mistakes."""

import itertools

import numpy as np

from edgeattn.cache import CacheManager
from edgeattn.errors import BadInput
from edgeattn.op import STORAGE, Array, Rope
from edgeattn.testing import expected
from edgeattn.testing.case import case
from edgeattn.testing.mirror import Mirror
from edgeattn.testing.rig import Rig
from edgeattn.testing.suites.paged import Batch

NOT_FINITE = ("nan", "inf")
QUANTIZED = [kv for kv, storage in STORAGE.items() if storage.quantized]


@case("isolation", NOT_FINITE)
def between_batch_rows(rig: Rig, value: str) -> None:
    for queries in (1, 13):
        qkv = rig.qkv(queries, 70, batch=3)
        right = expected.dense(*qkv, causal=True)
        for x in qkv:
            x[1] = float(value)
        out = rig.attention(*qkv, causal=True)
        out[1] = right[1] = 0
        rig.expect(out, right)


@case("isolation", NOT_FINITE)
def between_paged_sequences(rig: Rig, value: str) -> None:
    batch = Batch(rig, [(5, 37), (9, 100), (1, 21), (3, 3)])
    right = expected.ragged(batch.sequences, causal=True)
    for x in batch.sequences[1]:
        x[:] = float(value)
    out = batch.attend(causal=True)
    out[1] = right[1] = 0
    rig.expect(out, right)


@case("isolation", itertools.product(NOT_FINITE, (16, 64)))
def between_caches_and_through_reused_pages(rig: Rig, value: str, chunk: int) -> None:
    mirror = Mirror(rig, chunk=chunk)
    sequences = [mirror.new() for _ in range(3)]
    for counts in ((5, 128, 21), (1, 1, 1)):
        new = [mirror.draw(count) for count in counts]
        for x in (new[1].q, new[1].k, new[1].v):
            x[:] = float(value)
        out = mirror.feed(*zip(sequences, new, strict=True))[0]
        right = mirror.right(0, list(zip(sequences, counts, strict=True)))
        out[1] = right[1] = 0
        rig.expect(out, right)
    sequences[1].cache.close()
    mirror.verify(mirror.filled(3, 1, 70, 1))


@case("isolation", itertools.product((21, 1, 64), NOT_FINITE))
def truncated_tokens_are_gone(rig: Rig, length: int, value: str) -> None:
    mirror = Mirror(rig)
    sequence, spoiled = mirror.filled(length), mirror.draw(60)
    spoiled.k[:] = spoiled.v[:] = float(value)
    mirror.feed((sequence, spoiled))
    sequence.truncate(length)
    for count in (1, 1, 6):
        mirror.step((sequence, count))
    mirror.verify(sequence)


@case("isolation", NOT_FINITE)
def a_hidden_key_may_hold_anything(rig: Rig, value: str) -> None:
    """The first of a page among them, which int8 would take as the page's offset."""
    allowed = ~np.isin(np.arange(140), [0, 1, 40, 64, 128])
    for queries, mask in ((1, allowed), (13, np.where(allowed, np.float32(0), np.float32(-np.inf)))):
        q, k, v = rig.qkv(queries, 140)
        right = expected.dense(q, k, v, mask=mask)
        k[:, :, ~allowed, ::3] = float(value)
        rig.expect(rig.attention(q, k, v, mask=mask), right)


def _with_offset(k: Array, channels: Array) -> None:
    k[..., channels] += np.float32(200)


@case("key-offsets", [64, 128, 26], kv=QUANTIZED)
def after_rope(rig: Rig, dim: int) -> None:
    channels = rig.rng.permutation(dim)[:4]
    q, k, v = rig.qkv(40, 300, dim=dim)
    _with_offset(k, channels)
    rig.check_attention(q, k, v, causal=True)

    mirror = Mirror(rig, dim=dim, windows=(None, 50))
    tokens = mirror.draw(150)
    _with_offset(tokens.k, channels)
    mirror.filled(tokens[:1], tokens[1:100], tokens[100:101], tokens[101:])


@case("key-offsets", [(64, 1000000), (128, 1000000), (128, 10000), (64, 10000)], kv=QUANTIZED)
def before_rope_in_slow_channels(rig: Rig, dim: int, theta: int) -> None:
    mirror = Mirror(rig, heads=8, dim=dim, rope=Rope.from_theta(dim, theta))
    tokens, slowest_quarter = mirror.draw(400), np.arange(dim // 2 - dim // 8, dim // 2)
    _with_offset(tokens.k, rig.rng.choice([*slowest_quarter, *slowest_quarter + dim // 2], 4, replace=False))
    mirror.filled(tokens[:300], tokens[300:])


@case("key-offsets", ["other", "zero", "huge", "nan", "inf"], kv=QUANTIZED, quick=5)
def first_key_is_padding(rig: Rig, kind: str) -> None:
    """Padding lacks the offset that the real keys have. Their page must not take its offset from it."""
    mirror = Mirror(rig, dim=64)
    tokens, allowed = mirror.draw(60), np.arange(60) >= 5
    _with_offset(tokens.k[:, 5:], np.array([3, 20, 47]))
    tokens.k[:, :5] *= {"other": 1, "zero": 0, "huge": 1e25, "nan": np.nan, "inf": np.inf}[kind]
    for cuts in ((0, 60), (0, 3, 7, 60)):
        sequence = mirror.new()
        for start, end in itertools.pairwise(cuts):
            mirror.step((sequence, tokens[start:end]), mask=allowed[None, None, None, :end])


@case("key-outliers", [(64, "turned"), (128, "turned"), (26, "plain")], kv=QUANTIZED)
def through_a_cache(rig: Rig, dim: int, kind: str) -> None:
    """A model whose keys are far larger in a few pairs of channels, and its queries as much smaller."""
    rope, gain = Rope.from_theta(dim) if kind == "turned" else None, np.ones(dim // 2, np.float32)
    gain[rig.rng.permutation(dim // 2)[:3]] = 8, 32, 128
    q, k, v = rig.qkv(150, 150, dim=dim)
    q, k = q / np.tile(gain, 2), k * np.tile(gain, 2)
    rig.check_attention(q, k, v, causal=True)

    rows = [x[0].swapaxes(0, 1) for x in (q, k, v)]
    if rope is not None:
        q, k = (rope.at(np.arange(150)).apply(x).swapaxes(0, 1)[None] for x in rows[:2])
    with CacheManager(layers=1, kv_heads=k.shape[1], head_dim=dim, rope=rope, **rig.where) as manager:
        cache, outs = manager.new(), []
        for start, end in itertools.pairwise((0, 1, 9, 149, 150)):
            with manager.step([(cache, end - start)]) as step:
                outs.append(step.attend(0, *(x[start:end] for x in rows)))
    rig.expect(np.concatenate(outs).swapaxes(0, 1)[None], expected.dense(q, k, v, causal=True))


@case("bad-input")
def shapes(rig: Rig) -> None:
    q, k, v = rig.qkv(3, 5)
    rig.refuses(BadInput, ["3 heads", "2 heads"], lambda: rig.attention(q[:, :3], k, v))
    rig.refuses(BadInput, ["q", "k", "31", "32"], lambda: rig.attention(q[..., :31], k, v))
    rig.refuses(BadInput, ["mask", "(3, 4)", "3, 5)"], lambda: rig.attention(q, k, v, mask=rig.normal(3, 4)))
    rig.refuses(BadInput, ["513", "512"], lambda: rig.attention(*rig.qkv(1, 1, dim=513)))
    endless = np.broadcast_to(k[:, :, :1], (1, 2, 2**33, 32))
    rig.refuses(BadInput, ["keys", str(2**33)], lambda: rig.attention(q, endless, endless))
    rig.check_attention(q, k, v)
