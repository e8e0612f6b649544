"""Smoothing: moving the size of outlier channels between keys and queries before both are quantized to int8.

A key is quantized in steps of its largest channel, so one channel that is 100 times the others leaves them
a bit or two. A model with such keys has queries that are as small there. Dividing a channel of the keys and
multiplying that of the queries by the same factor changes no score, and gives both their eight bits back.

Factors are powers of two, so they round nothing. Both channels of a rotary pair share one, so it makes
no difference whether they come before RoPE or after.
"""

import numpy as np

from edgeattn.op.spec import Array, Rotation

_WORTHWHILE = 1.4  # by how much a head's error must shrink; less than that may be the sample's noise
_CLEAR_OUTLIER = 5  # times the median channel, where no queries tell whether it matters
_LEAST_SPREAD = 1e-5  # of a channel's power, so that a sample of equal tokens still shows sizes
MAX_EXPONENT = 24


def find_factors(q: Array | None, k: Array, rotation: Rotation | None = None) -> Array | None:
    """float32 (kv_heads, dim), or None if the keys are best left as they are.

    q (tokens, heads, dim) and k (tokens, kv_heads, dim) are samples after RoPE, of which `rotation` tells
    the pairs. They need not be of the same tokens.
    """
    k = k[np.isfinite(k).all(axis=(1, 2))].astype(np.float64)
    if len(k) < 2:
        return None
    with np.errstate(all="ignore"):
        power = np.square(k).mean(axis=0)
        size = _profile(power, rotation, 0.25)  # offsets and outliers together may take half of a head
        # A page takes out what its keys have in common, so only their spread is quantized.
        spread = _profile(k.var(axis=0) + _LEAST_SPREAD * power, rotation)
        if q is None:
            queries = np.where(spread > _CLEAR_OUTLIER, 1 / spread, 1)
        else:
            queries = _profile(_query_power(q, k.shape[1]), rotation)
        # Neither side shrinks below its usual channel, which bounds the harm of a misleading sample.
        balance = np.sqrt(spread / queries).clip(np.minimum(1 / queries, 1), np.maximum(size, 1))
        exponents = np.nan_to_num(np.rint(np.log2(balance))).clip(-MAX_EXPONENT, MAX_EXPONENT)
        factors = np.exp2(exponents)
        helps = _error(queries, spread) > _WORTHWHILE * _error(queries * factors, spread / factors)
    return np.where(helps[:, None], factors, 1).astype(np.float32) if helps.any() else None


def smoothed(q: Array, k: Array, factors: Array | None) -> tuple[Array, Array]:
    """q (tokens, heads, dim) and k (tokens, kv_heads, dim), with the same scores."""
    if factors is None:
        return q, k
    with np.errstate(all="ignore"):  # padding may hold anything
        return q * factors.repeat(q.shape[1] // len(factors), axis=0), k / factors


def packed_gain(factors: Array, heads: int, value_dim: int) -> Array:
    """`smoothed` as one multiplier for a row that holds a token's queries, then its keys, then its values."""
    q, k = smoothed(np.ones((1, heads, 1), np.float32), np.ones(1, np.float32), factors)
    return np.concatenate([q.ravel(), k.ravel(), np.ones(len(factors) * value_dim, np.float32)])


def _query_power(q: Array, kv_heads: int) -> Array:
    """(kv_heads, dim). Each query counts the same, however large it is."""
    power = np.square(q.astype(np.float64)).reshape(len(q), kv_heads, -1, q.shape[2])
    shares = power / np.median(power, axis=3, keepdims=True)
    return np.asarray(np.where(np.isfinite(shares), shares, 0).sum(axis=(0, 2)))


def _profile(power: Array, rotation: Rotation | None, usual: float = 0.5) -> Array:
    """Each channel's size, as a multiple of that quantile of its head."""
    if rotation is not None:
        first, second = rotation.channels
        power = power.copy()
        power[:, first] = power[:, second] = (power[:, first] + power[:, second]) / 2
    return np.asarray(np.sqrt(power / np.sort(power)[:, [int(usual * power.shape[1])]]))


def _error(q: Array, k: Array) -> Array:
    """What quantization adds to a score, up to a constant: each side's step times the other's norm."""
    of_keys, of_queries = (a.max(axis=1) * np.linalg.norm(b, axis=1) for a, b in ((k, q), (q, k)))
    return np.asarray(np.hypot(of_keys, of_queries))
