"""The op on its own: `attention` and `paged_attention`."""

import sys
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from edgeattn.cache.budget import checked_allocator
from edgeattn.errors import BadInput, Unsupported, memory_errors
from edgeattn.op import KV, STORAGE, Array, AttentionSpec, CallerPages, checks
from edgeattn.op.rounding import ceil_div
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin import Allocator, HostAllocator, PageLayout, SequencePlan, StepPlan, smoothing
from edgeattn.plugin.choice import Choice, choose
from edgeattn.plugin.interface import ReadsCallerPages


class _ShortLived(HostAllocator):
    """Mapping a call's scratch afresh would take longer than a short decode does."""

    _MAP_FROM = 2**20


@memory_errors()
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    output_scale: float | None = None,
    dtype: Any = None,
    kv: str | None = None,
    backend: str = "auto",
    threads: int | None = None,
    allocator: Allocator | None = None,
) -> Array:
    """q (B, Hq, M, D), k (B, Hkv, N, D), v (B, Hkv, N, Dv) -> (B, Hq, M, Dv), in `dtype` or q's type.

    Scores are scaled, then soft-capped, then get `alibi * (key position - query position)`, then the mask:
    bool (True attends) or additive, broadcast to (B, Hq, M, N). With `causal` the last query sees the last
    key, and with a `window` each sees itself and the `window - 1` keys before it. `sinks` is one more logit
    per head, with no value. `output_scale` divides the result. `kv` is how keys and values are held:
    "int8", "float16" or "float32"; None keeps the input's precision. "int4" is as exact as "int8" here,
    since pages age only between a cache's steps.
    """
    axes = ("batch", "heads", "tokens", "dim")
    q, k, v = (checks.any_floats(name, x, axes) for name, x in zip("qkv", (q, k, v), strict=True))
    checks.same("batch size", "q", len(q), "k", len(k))
    checks.same("batch, heads and tokens", "k", k.shape[:3], "v", v.shape[:3])
    checks.same("head size", "q", q.shape[3], "k", k.shape[3])
    batch, heads, queries, dim = q.shape
    checks.count("the batch size", batch, least=0)
    checks.count("the number of queries, batch times tokens,", batch * queries, least=0)
    checks.count("the number of keys, batch times tokens,", batch * k.shape[2], least=0)
    _check_sizes(batch * queries * heads, dim, v.shape[3])
    if mask is not None and not batch:  # no sequence has the lengths to hold it against
        mask = checks.mask(mask, (batch, heads, queries, k.shape[2]))[..., :0, :0]

    out = paged_attention(
        q.transpose(0, 2, 1, 3).reshape(batch * queries, heads, dim),
        checks.narrowed(k).transpose(0, 2, 1, 3),
        checks.narrowed(v).transpose(0, 2, 1, 3),
        query_lens=np.full(batch, queries),
        kv_lens=np.full(batch, k.shape[2]),
        key_table=np.arange(batch)[:, None],
        mask=mask,
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        alibi=alibi,
        sinks=sinks,
        output_scale=output_scale,
        dtype=dtype,
        kv=kv,
        backend=backend,
        threads=threads,
        allocator=allocator,
    )
    return np.ascontiguousarray(out.reshape(batch, queries, heads, v.shape[3]).transpose(0, 2, 1, 3))


@memory_errors()
def paged_attention(
    q: Any,
    key_pages: Any,
    value_pages: Any,
    *,
    query_lens: Any,
    kv_lens: Any,
    key_table: Any,
    value_table: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    output_scale: float | None = None,
    dtype: Any = None,
    kv: str | None = None,
    backend: str = "auto",
    threads: int | None = None,
    allocator: Allocator | None = None,
) -> Array:
    """`attention` over the caller's own pages (pages, page_size, Hkv, dim).

    q is (tokens, Hq, D), sequences end to end, and the result (tokens, Hq, Dv). A table is (sequences, pages
    a sequence); entries past a sequence's length are not read. Descales multiply their input, and broadcast
    to (sequences, Hkv). A mask broadcasts to (sequences, Hq, most queries, most keys), and each sequence
    reads its own corner of it.
    """
    axes = ("pages", "page size", "kv heads", "dim")
    q = checks.any_floats("q", q, ("tokens", "heads", "dim"))
    keys = checks.any_floats("key_pages", key_pages, axes)
    values = checks.any_floats("value_pages", value_pages, axes)
    _check_sizes(len(q) * q.shape[1], q.shape[2], values.shape[3])
    q = checks.narrowed(q)
    checks.same("page size and heads", "key_pages", keys.shape[1:3], "value_pages", values.shape[1:3])
    checks.same("head size", "q", q.shape[2], "key_pages", keys.shape[3])
    query_lens, kv_lens = _lengths("query_lens", query_lens), _lengths("kv_lens", kv_lens)
    checks.same("the number of sequences", "query_lens", len(query_lens), "kv_lens", len(kv_lens))
    checks.same("the number of queries", "query_lens", int(query_lens.sum(dtype=np.int64)), "q", len(q))

    spec = checks.spec(
        q.shape[1],
        keys.shape[2],
        keys.shape[3],
        values.shape[3],
        kv=_own_precision(keys, values) if kv is None else checks.kv_type(kv),
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        alibi=alibi,
        sinks=sinks,
        output_scale=output_scale,
    )
    if mask is not None:
        most = (int(query_lens.max(initial=0)), int(kv_lens.max(initial=0)))
        spec = replace(spec, mask=checks.mask(mask, (len(kv_lens), spec.heads, *most)))
    per_head = (len(kv_lens), spec.kv_heads)
    pages = CallerPages(
        keys,
        values,
        query_lens,
        kv_lens,
        _table("key_table", key_table, keys, kv_lens),
        _table("value_table", key_table if value_table is None else value_table, values, kv_lens),
        checks.factors("k_descale", 1 if k_descale is None else k_descale, per_head),
        checks.factors("v_descale", 1 if v_descale is None else v_descale, per_head),
    )
    dtype = checks.output_type(q) if dtype is None else _output_type(dtype)
    choice = choose(backend, threads, [spec])
    allocator = _ShortLived() if allocator is None else checked_allocator(allocator)

    q = q.astype(np.float32, copy=False)
    if q_descale is not None:
        descale = checks.factors("q_descale", q_descale, per_head)
        q = q * descale.repeat(query_lens, axis=0).repeat(spec.group, axis=1)[..., None]
    if not len(q) or not kv_lens.any():
        return np.zeros((len(q), spec.heads, spec.value_dim), dtype)
    as_they_are = spec.kv == _own_precision(keys, values) and all(map(checks.is_narrowed, (keys, values)))
    if as_they_are and isinstance(choice.backend, ReadsCallerPages):
        out = choice.backend.attend_pages(spec, q, pages, allocator, choice.target)
        out = choice.check_result(out, len(q), spec)
    else:
        out = _through_a_pool(choice, spec, q, pages, allocator)
    return out.astype(dtype, copy=False)


def _through_a_pool(
    choice: Choice, spec: AttentionSpec, q: Array, pages: CallerPages, allocator: Allocator
) -> Array:
    """One sequence at a time, so that only the longest is ever copied."""
    layout = PageLayout(1, spec.kv_heads, spec.head_dim, spec.value_dim, spec.kv)
    layout = replace(layout, chunk_pages=ceil_div(int(pages.kv_lens.max()), layout.page_size))
    out = np.zeros((len(q), spec.heads, spec.value_dim), np.float32)
    with closing(choice.backend.pool(layout, allocator, choice.target)) as pool:
        pool.resize(layout.chunk_pages)
        end = 0
        for index, (queries, length) in enumerate(
            zip(pages.query_lens.tolist(), pages.kv_lens.tolist(), strict=True)
        ):
            rows, end = slice(end, end + queries), end + queries
            if queries and length:
                table = np.arange(ceil_div(length, layout.page_size), dtype=np.int32)
                plan = StepPlan((SequencePlan(queries, length, length, 0, table),))
                own = (
                    spec
                    if spec.mask is None or len(spec.mask) == 1
                    else replace(spec, mask=spec.mask[index, None])
                )
                k, v = pages.gather(index)
                if STORAGE[spec.kv].quantized:
                    own = own.with_smoothing(smoothing.by_sequence([smoothing.measured(own, 0, q[rows], k)]))
                result = smoothing.attend(pool, plan, 0, own, q[rows], k, v)
                out[rows] = choice.check_result(result, queries, spec)
    return out


def _own_precision(keys: Array, values: Array) -> KV:
    """The narrowest cache type that loses nothing."""
    return "float16" if keys.dtype.type is values.dtype.type is np.float16 else "float32"


def _check_sizes(rows: int, dim: int, value_dim: int) -> None:
    """A broadcast view may have any shape, but its result needs an address for each byte."""
    what = "the size of q or of the result, queries times heads times head size,"
    checks.count(what, rows * max(dim, value_dim), least=0, most=sys.maxsize // 4)


def _output_type(dtype: Any) -> np.dtype[Any]:
    """Also by name, and as torch spells it."""
    name = str(dtype).removeprefix("torch.")
    with suppress(TypeError, ValueError):
        name = np.dtype(dtype).name
    if name == "bfloat16":
        try:
            import ml_dtypes
        except ImportError:
            raise Unsupported("dtype bfloat16 needs the ml_dtypes package, which is not installed") from None
        return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]
    if name not in ("float32", "float16"):
        raise BadInput(f"dtype is {dtype!r}, but must be float32, float16 or bfloat16")
    return np.dtype(name)


def _lengths(name: str, value: Any) -> Array:
    lengths = checks.integers(name, value, ("sequences",))
    if len(lengths) and not 0 <= lengths.min() <= lengths.max() <= MAX_TOKENS:
        index = int(np.argmax((lengths < 0) | (lengths > MAX_TOKENS)))
        raise BadInput(f"{name}[{index}] is {lengths[index]}, but must lie between 0 and {MAX_TOKENS}")
    return lengths.astype(np.int32)


def _table(name: str, value: Any, pool: Array, kv_lens: Array) -> Array:
    """An int32 copy, checked as far as the lengths reach."""
    table = np.array(checks.integers(name, value, ("sequences", "pages a sequence")), order="C")
    checks.same("the number of sequences", name, len(table), "kv_lens", len(kv_lens))
    pages, page_size = pool.shape[:2]
    if (longest := int(kv_lens.max(initial=0))) > table.shape[1] * page_size:
        raise BadInput(
            f"kv_lens[{kv_lens.argmax()}] is {longest}, but {name} has {table.shape[1]} pages of {page_size} "
            f"for each sequence, which hold {table.shape[1] * page_size}"
        )
    reached = np.arange(table.shape[1]) * page_size < kv_lens[:, None]
    if (outside := reached & ((table < 0) | (table >= min(pages, 2**31)))).any():
        row, column = np.argwhere(outside)[0]
        raise BadInput(f"{name}[{row}, {column}] is {table[row, column]}, but the pool has {pages} pages")
    return table.astype(np.int32, copy=False)
