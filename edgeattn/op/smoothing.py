"""Smoothing: moving the size of outlier channels between keys and queries before both are rounded to int8.

A key is rounded in steps of its largest channel, so one channel that is 100 times the others leaves them
a bit or two. A model with such keys has queries that are as small there. Dividing a channel of the keys and
multiplying that of the queries by the same factor changes no score, and gives both their eight bits back.

Factors are powers of two, so they round nothing. They apply after RoPE, because the two channels of a slow
pair stay apart for thousands of tokens, and may need different ones.
"""

import numpy as np

from edgeattn.op.rope import Rope
from edgeattn.op.spec import Array

HORIZON = 2048  # factors suit this many positions; more would cost the early ones, which every text has
MAX_EXPONENT = 24
_WORTHWHILE = 1.4  # by how much a head's error must shrink; less than that may be the sample's noise
_LEAST_SPREAD = 1e-5  # of a channel's power, so that a sample of equal tokens still shows sizes


def find_factors(q: Array | None, k: Array, rope: Rope | None = None, horizon: int = HORIZON) -> Array | None:
    """float32 (kv_heads, dim), or None if the keys are best left as they are.

    q (tokens, heads, dim) and k (tokens, kv_heads, dim) are samples after `rope`, from early positions. They
    need not be of the same tokens. With no queries, every channel of the keys gets the same size.
    """
    k = k[np.isfinite(k).all(axis=(1, 2))].astype(np.float64)
    if len(k) < 2:
        return None
    with np.errstate(all="ignore"):
        # A page takes out what its keys have in common, so only their spread is rounded.
        keys = _sizes(k.var(axis=0) + _LEAST_SPREAD * np.square(k).mean(axis=0), rope, horizon)
        if q is None:
            queries = np.where(keys > 0, 1 / keys, 0)
        else:
            queries = _sizes(_query_power(q, k.shape[1]), rope, horizon)
        exponents = np.nan_to_num(np.rint(np.log2(_balance(queries, keys))), posinf=0, neginf=0)
        factors = np.exp2(exponents.clip(-MAX_EXPONENT, MAX_EXPONENT))
        helps = _error(queries, keys) > _WORTHWHILE * _error(queries * factors, keys / factors)
    return np.where(helps[:, None], factors, 1).astype(np.float32) if helps.any() else None


def _balance(queries: Array, keys: Array) -> Array:
    """Factors, before rounding. Scaling a channel's keys up and its queries down only scales its factor."""
    even = np.sqrt(keys / queries)  # gives both sides the size sqrt(keys * queries)
    live = np.isfinite(even) & (even > 0)
    usual, level = _median(even, live), _median(np.sqrt(keys * queries), live)
    # A weak channel is moved only until neither side stands out. That bounds the harm of a misleading sample.
    return np.asarray(usual.clip(np.fmin(keys / level, even), np.fmax(level / queries, even)) / usual)


def _median(x: Array, live: Array) -> Array:
    """(kv_heads, 1), of each head's live channels."""
    return np.take_along_axis(np.sort(np.where(live, x, np.nan)), live.sum(axis=1, keepdims=True) // 2, 1)


def _query_power(q: Array, kv_heads: int) -> Array:
    """(kv_heads, dim). Each query counts the same, however large it is."""
    q = q[np.isfinite(q).all(axis=(1, 2))].astype(np.float64)
    power = np.square(q).reshape(len(q), kv_heads, q.shape[1] // kv_heads, q.shape[2])
    weights = np.nansum(power / power.sum(axis=(0, 2), keepdims=True), axis=3, keepdims=True)
    return np.asarray(np.nansum(power / weights, axis=(0, 2)))


def _sizes(power: Array, rope: Rope | None, horizon: int) -> Array:
    """Each channel's RMS over the horizon. At an angle a, it has sin(a)^2 of its partner's power."""
    if rope is not None:
        first, second = rope.at(np.arange(0)).channels
        leak = (1 - np.sinc(2 * np.array(rope.frequencies) * horizon / np.pi)) / 2  # the mean of that
        power, early = power.copy(), power
        power[:, first] = early[:, first] * (1 - leak) + early[:, second] * leak
        power[:, second] = early[:, second] * (1 - leak) + early[:, first] * leak
    return np.asarray(np.sqrt(power))


def _error(q: Array, k: Array) -> Array:
    """What rounding both sides adds to a score, up to a constant: each one's step times the other's norm."""
    of_keys, of_queries = (a.max(axis=1) * np.linalg.norm(b, axis=1) for a, b in ((k, q), (q, k)))
    return np.asarray(np.hypot(of_keys, of_queries))
