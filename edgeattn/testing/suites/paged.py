"""`edgeattn.paged_attention`: the caller's own pages, in the shapes of vLLM's and IREE's tests."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import ELEMENTS, KV, STORAGE, Array
from edgeattn.op.rounding import ceil_div
from edgeattn.testing import compare, expected
from edgeattn.testing.allocators import Guarded
from edgeattn.testing.case import case, element_type
from edgeattn.testing.compare import require
from edgeattn.testing.rig import Rig
from edgeattn.testing.suites.dense import OPTIONS

# (queries, keys) of each sequence.
BATCHES = {
    "mixed1": ((10, 256), (5, 64), (32, 128)),
    "mixed2": ((1, 128), (5, 18), (129, 463)),
    "mixed3": ((1, 1024), (5, 18), (129, 1328)),
    "decode1": ((1, 128), (1, 256), (1, 384), (1, 512)),
    "decode2": ((1, 1024), (1, 1536), (1, 2048)),
    "prefill1": ((256, 256), (128, 512)),
    "prefill2": ((64, 128), (32, 256), (16, 512)),
    "prefill3": ((256, 1024), (128, 2048)),
}
HEADS, POOL_PAGES = 8, 2048
FP8 = "float8_e4m3fn"

# Every sequence is a draw, with repeats, from a few runs of tokens. So the same reference serves both page
# sizes and all cache types, and only the pages that hold a run are ever resident.
_RUNS, _RUN = 24, 64


@lru_cache(maxsize=1)
def _runs(seed: int, dim: int, dtype: str) -> tuple[Array, Array]:
    """Keys and values (2, runs, tokens, heads, dim): in `dtype`, and the same as float32."""
    normal = np.random.default_rng([seed, dim]).standard_normal((2, _RUNS, _RUN, HEADS, dim), np.float32)
    narrow = normal.astype(element_type(dtype))
    return narrow, narrow.astype(np.float32)


@lru_cache(maxsize=2)
def _pool(seed: int, dim: int, dtype: str, page_size: int) -> tuple[Guarded, Array, Array]:
    """The memory, keys and values (2, pages, page_size, heads, dim) in it, and the pages of each run."""
    runs, shape = _runs(seed, dim, dtype)[0], (2, POOL_PAGES, page_size, HEADS, dim)
    memory = Guarded(int(np.prod(shape)) * runs.itemsize)
    pool = memory.data.view(runs.dtype).reshape(shape)
    inner = 1 + np.random.default_rng([seed, page_size]).permutation(POOL_PAGES - 2)
    pages = np.concatenate([[POOL_PAGES - 1, 0], inner])[: _RUNS * _RUN // page_size]
    pool[:, pages] = runs.reshape(2, -1, *shape[2:])
    pool.flags.writeable = False
    return memory, pool, pages.reshape(_RUNS, -1)


def _draw(seed: int, batch: str, dim: int, dtype: str) -> tuple[Array, Array]:
    """q, and the runs of each sequence."""
    rng, (queries, keys) = np.random.default_rng([seed, *batch.encode()]), np.array(BATCHES[batch]).T
    runs = rng.integers(_RUNS, size=(len(keys), ceil_div(keys.max(), _RUN)))
    runs[-1, 1] = runs[0, 0]
    return rng.standard_normal((queries.sum(), HEADS, dim), np.float32).astype(element_type(dtype)), runs


def _descales(batch: str, q_type: str, page_type: str) -> dict[str, Any]:
    each = np.ones((len(BATCHES[batch]), HEADS), np.float32)
    of_pages = {"k_descale": 0.5 * each, "v_descale": 0.25 * each} if page_type == FP8 else {}
    return of_pages | ({"q_descale": 0.75} if q_type == FP8 else {})


def _vllm(
    rig: Rig, q_type: str, page_type: str, dim: int, batch: str, page_size: int, names: str = ""
) -> None:
    memory, pool, pages = _pool(rig.seed, dim, page_type, page_size)
    q, runs = _draw(rig.seed, batch, dim, q_type)
    query_lens, kv_lens = zip(*BATCHES[batch], strict=True)
    table = pages[runs].reshape(len(runs), -1).astype(np.int32)
    options: dict[str, Any] = rig.options(names, HEADS) | {"causal": True}
    descales = _descales(batch, q_type, page_type)
    out = rig.paged_attention(
        q, pool[0], pool[1], query_lens=query_lens, kv_lens=kv_lens, key_table=table, **options, **descales
    )
    require(not (damage := memory.damage()), f"the guard of the caller's pool shows {damage}")

    key = (rig.seed, q_type, page_type, dim, batch, names)
    if key not in _references:
        _references.clear()
        q, tokens = q.astype(np.float32), _runs(rig.seed, dim, page_type)[1]
        q_descale, k_descale, v_descale = (np.max(descales.get(f"{x}_descale", np.float32(1))) for x in "qkv")
        sequences = []
        for rows, own, length in zip(np.split(q, np.cumsum(query_lens)[:-1]), runs, kv_lens, strict=True):
            k, v = tokens[:, own].reshape(2, -1, HEADS, dim)[:, :length]
            sequences.append((rows * q_descale, k * k_descale, v * v_descale))
        _references[key] = expected.ragged(sequences, **options)
    rig.expect(out, _references[key])
    if descales:
        compare.each_close(out, _references[key], atol=0.15, rtol=0.15)
    elif not STORAGE[rig.kv].quantized:
        compare.each_close(out, _references[key], atol=1.5e-2, rtol=1e-2)


_references: dict[tuple[object, ...], Array] = {}  # the latest: cases that share one run in a row


def _grid(feature: str, label: str, q_type: str, page_type: str) -> None:
    """Pages reach a backend as they are only in their own precision. Otherwise the op gathers them first,
    and the backend sees the same call whatever their size and type. So for the other cache types, one page
    size of the float16 grid will do, and the smallest batch of the rest."""
    own: KV = "float16" if page_type == "float16" else "float32"

    def vllm(rig: Rig, _: str, dim: int, batch: str, page_size: int) -> None:
        _vllm(rig, q_type, page_type, dim, batch, page_size)

    for dim, batch in itertools.product((128, 256), BATCHES):
        quick = dim == 128 and batch == "mixed1"
        types: Sequence[KV] = ELEMENTS if label == "float16" or batch == "mixed1" else [own]
        case(feature, [(label, dim, batch, 16)], kv=types, quick=quick)(vllm)
        case(feature, [(label, dim, batch, 64)], kv=[own], quick=0)(vllm)


_grid("paged", "float16", "float16", "float16")
_grid("paged", "bfloat16", "bfloat16", "bfloat16")
_grid("fp8", "pages", "float16", FP8)
_grid("fp8", "both", FP8, FP8)
_grid("fp8", "query", FP8, "float16")


def _option(names: str) -> None:
    variants = [("mixed2", "float16"), ("decode1", "float16"), ("prefill2", "float16"), ("mixed1", FP8)]

    @case("options-together" if names == "all" else names, variants, quick=0)
    def vllm(rig: Rig, batch: str, dtype: str) -> None:
        _vllm(rig, dtype, dtype, 128, batch, 16, names)


for _names in OPTIONS[1:]:
    _option(_names)


class Batch:
    """Small sequences, scattered over one pool that holds keys and values both, and NaN everywhere else."""

    def __init__(
        self, rig: Rig, lengths: Sequence[tuple[int, int]], page_size: int = 16, dtype: str = "float32"
    ) -> None:
        self._rig, self._dtype, self._page_size = rig, element_type(dtype), page_size
        self.query_lens, self.kv_lens = zip(*lengths, strict=True)
        self.sequences = [
            (rig.normal(queries, 4, 32), *rig.normal(2, keys, 2, 32).astype(self._dtype))
            for queries, keys in lengths
        ]
        shape = (2, len(lengths), ceil_div(max(self.kv_lens), page_size))
        self.tables = rig.rng.permutation(int(np.prod(shape))).reshape(shape).astype(np.int64)

    def attend(self, **options: Any) -> Array:
        pool = np.full((self.tables.size, self._page_size, 2, 32), np.nan, self._dtype)
        for index, (_, *keys_and_values) in enumerate(self.sequences):
            for table, tokens in zip(self.tables, keys_and_values, strict=True):
                page, slot = np.divmod(np.arange(len(tokens)), self._page_size)
                pool[table[index, page], slot] = tokens
        pool = self._rig.guarded(pool)
        q = np.concatenate([q for q, _, _ in self.sequences])
        lengths = {"query_lens": self.query_lens, "kv_lens": self.kv_lens}
        tables = {"key_table": self.tables[0], "value_table": self.tables[1]}
        return self._rig.paged_attention(q, pool, pool, **lengths | tables | options)

    def check(self, **options: Any) -> None:
        self._rig.expect(self.attend(**options), expected.ragged(self.sequences, **options))


MIXED = ((1, 70), (23, 23), (0, 9), (5, 131), (2, 0), (1, 1))
DECODES = ((1, 301), (2, 18), (0, 9), (1, 0), (1, 1), (1, 67))
STEPS = (MIXED, DECODES)  # a step of decodes alone tends to have a path of its own


@case("paged")
def iree_one_pool_two_tables(rig: Rig) -> None:
    batch = Batch(rig, [(4, 64)] * 4, dtype="float16")
    batch.sequences = [(q.astype(np.float16), k, v) for q, k, v in batch.sequences]
    out = batch.attend(dtype=np.float32, scale=0.2)
    require(out.dtype == np.float32, f"the result is {out.dtype}, though float32 was asked for")
    rig.expect(out, expected.ragged(batch.sequences, scale=0.2))


@case("paged", itertools.product((16, 7, 1, 3, 24, 32, 64, 100, 256), ("float32", "float16")), quick=3)
def nan_in_unused_slots(rig: Rig, page_size: int, dtype: str) -> None:
    for lengths in STEPS:
        batch = Batch(rig, lengths, page_size, dtype)
        batch.check(causal=True)
        batch.check()
    batch.check(causal=True, window=38)


@case("paged")
def table_entries_past_the_length(rig: Rig) -> None:
    for lengths in STEPS:
        batch = Batch(rig, lengths)
        reached = np.arange(batch.tables.shape[2]) * 16 < np.array(batch.kv_lens)[:, None]
        keys, values = np.where(reached, batch.tables, [[[-1]], [[2**31 - 1]]])
        rig.expect(batch.attend(key_table=keys, value_table=values), expected.ragged(batch.sequences))


@case("masks", ["bool", "add"])
def each_sequence_reads_its_corner(rig: Rig, kind: str) -> None:
    for lengths in STEPS:
        mask = rig.normal(len(lengths), 4, *np.max(lengths, axis=0))
        Batch(rig, lengths).check(causal=True, mask=mask > -0.5 if kind == "bool" else mask)


@case("fp8", [FP8, "float8_e5m2", "float16"])
def descales_differ_by_sequence_and_head(rig: Rig, dtype: str) -> None:
    for lengths in STEPS:
        batch = Batch(rig, lengths, dtype=dtype)
        of_q, of_k, of_v = rig.rng.uniform(0.4, 1.2, (3, len(lengths), 2, 1)).astype(np.float32)
        out = batch.attend(
            causal=True, q_descale=of_q[..., 0], k_descale=of_k[..., 0], v_descale=of_v[..., 0]
        )
        scaled = [
            (q * of_q[index].repeat(2, axis=0), k.astype(float) * of_k[index], v.astype(float) * of_v[index])
            for index, (q, k, v) in enumerate(batch.sequences)
        ]
        rig.expect(out, expected.ragged(scaled, causal=True))


@case("bad-input")
def pages_and_lengths(rig: Rig) -> None:
    batch = Batch(rig, [(2, 20), (1, 32)])
    for name, page in itertools.product(("key_table", "value_table"), (8, -1, 2**32)):
        table = batch.tables[0].copy()
        table[1, 1] = page
        rig.refuses(BadInput, [name, str(page), "8 pages"], lambda: batch.attend(**{name: table}))  # noqa: B023
    rig.refuses(BadInput, ["kv_lens", "33", "32"], lambda: batch.attend(kv_lens=[20, 33]))
    rig.refuses(BadInput, ["kv_lens", str(2**40)], lambda: batch.attend(kv_lens=[20, 2**40]))
    rig.refuses(BadInput, ["query_lens", "4", "3"], lambda: batch.attend(query_lens=[2, 2]))
    batch.check()
