"""The right answers, in float64, from the options as a user spells them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgeattn.op import Array, AttentionSpec, Rope, reference
from edgeattn.program.interpreter import interpret
from edgeattn.program.ops import Input, Op, operands
from edgeattn.program.weights import Files


def dense(
    q: Array, k: Array, v: Array, *, scale: float | None = None, mask: Array | None = None, **options: Any
) -> Array:
    """As `edgeattn.attention`."""
    heads, dim = q.shape[1], q.shape[3]
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
        mask = mask if mask.dtype == bool else mask.astype(np.float64)
    scale = dim**-0.5 if scale is None else scale
    spec = AttentionSpec(heads, k.shape[1], dim, v.shape[3], scale, mask=mask, **options)
    return reference.attention(q, k, v, spec)


def ragged(sequences: Sequence[Sequence[Array]], *, mask: Array | None = None, **options: Any) -> Array:
    """Each sequence's q, k and v (tokens, heads, dim) -> (sequences, heads, most queries, dim)."""
    q, _, v = sequences[0]
    out = np.zeros((len(sequences), q.shape[1], max(len(q) for q, _, _ in sequences), v.shape[2]))
    for index, (q, k, v) in enumerate(sequences):
        own = None if mask is None else mask[index if len(mask) > 1 else 0]
        by_head = (x.transpose(1, 0, 2)[None] for x in (q, k, v))
        out[index, :, : len(q)] = dense(*by_head, mask=own, **options)[0]
    return out


def rotated(x: Array, rope: Rope | None, start: int) -> Array:
    """x (tokens, heads, dim) at the positions from `start` on. Each pair is a complex number."""
    x = x.astype(np.float64)
    if rope is not None:
        pairs = np.arange(len(rope.frequencies))
        real, imaginary = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
        angles = np.multiply.outer(start + np.arange(len(x)), rope.frequencies)[:, None]
        turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
        x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def op_result(op: Op, results: Mapping[str, Array], files: Files, host: Mapping[str, Array]) -> Array:
    """Of any op but Attend, from the `results` of those that it reads."""
    reads: dict[str, Op] = {name: Input(f"rows of {name}", results[name].shape[1]) for name in operands(op)}
    given = {f"rows of {name}": results[name] for name in reads}
    return interpret(reads | {"": op}, files, {**host, **given})[""]


def split_heads(x: Array, spec: AttentionSpec) -> list[Array]:
    """What an Attend reads, (..., columns) -> q, k and v, each (..., heads, dim)."""
    parts = np.split(x, np.cumsum([spec.heads, spec.kv_heads]) * spec.head_dim, axis=-1)
    heads = (spec.heads, spec.kv_heads, spec.kv_heads)
    return [part.reshape(*x.shape[:-1], count, -1) for part, count in zip(parts, heads, strict=True)]
