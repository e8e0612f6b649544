"""Attention in float64: the definition that every backend is held to."""

import numpy as np

from edgeattn.op.spec import Array, AttentionSpec
from edgeattn.op.storage import KV

LIMITS: dict[KV, float] = {"float32": 1e-5, "float16": 2e-3, "int8": 2.5e-2, "int4": 2.5e-2}
"""On ||result - reference|| / ||reference||, for normally distributed inputs.

In int4 the reference is given what the aged pages hold, so their own rounding does not count.
"""

_QUERY_BLOCK = 256  # bounds the score matrix


def attention(q: Array, k: Array, v: Array, spec: AttentionSpec) -> Array:
    """q (B, Hq, M, D), k (B, Hkv, N, D), v (B, Hkv, N, Dv) -> float64 (B, Hq, M, Dv)."""
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    out = np.zeros((batch, heads, queries, v.shape[3]))
    positions = np.arange(keys - queries, keys)
    for sequence in range(batch):
        mask = spec.mask_of(sequence, queries, keys)
        wide_k, wide_v = k[sequence].astype(np.float64), v[sequence].astype(np.float64)
        for start in range(0, queries, _QUERY_BLOCK):
            rows = slice(start, start + _QUERY_BLOCK)
            bias = spec.bias(None if mask is None else mask[:, rows], positions[rows], np.arange(keys))
            with np.errstate(invalid="ignore", over="ignore"):
                out[sequence, :, rows] = _attend(q[sequence, :, rows], wide_k, wide_v, bias, spec)
    return out / spec.output_scale


def _attend(q: Array, k: Array, v: Array, bias: Array, spec: AttentionSpec) -> Array:
    heads, queries, dim = q.shape
    kv_heads, keys, value_dim = v.shape
    rows = heads // kv_heads * queries
    grouped = q.astype(np.float64).reshape(kv_heads, rows, dim)
    scores = (grouped @ k.transpose(0, 2, 1)).reshape(heads, queries, keys) * spec.scale
    if spec.softcap is not None:
        scores = np.tanh(scores / spec.softcap) * spec.softcap
    scores = np.where(bias == -np.inf, -np.inf, scores + bias)

    sinks = -np.inf if spec.sinks is None else spec.sinks[:, None, None].astype(np.float64)
    peak = np.maximum(scores.max(axis=-1, keepdims=True, initial=-np.inf), sinks)
    peak = np.where(peak == -np.inf, 0, peak)
    weights = np.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peak)
    weights /= np.where(total == 0, 1, total)
    out: Array = weights.reshape(kv_heads, rows, keys) @ v
    return out.reshape(heads, queries, value_dim)
