"""What one attention computes, apart from its queries, keys and values."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from edgeattn.op.storage import KV

Array: TypeAlias = NDArray[Any]

MAX_DIM = 512  # a 16-bit query times an 8-bit key, 512 times over, still fits an int32
MAX_TOKENS = 2**30


@dataclass(frozen=True, eq=False)
class Rotation:
    """The angles of some tokens. Channels past the first `2 * pairs` stay as they are."""

    cos: Array
    """Contiguous float32 (tokens, pairs), as is `sin`."""
    sin: Array
    interleaved: bool = False
    """Pair i is channels (2i, 2i + 1), and otherwise (i, i + pairs)."""

    @property
    def channels(self) -> tuple[slice, slice]:
        """The first of each pair, and the second."""
        pairs = self.cos.shape[1]
        if self.interleaved:
            return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        return slice(0, pairs), slice(pairs, 2 * pairs)

    def apply(self, x: Array) -> Array:
        """Turn x (tokens, heads, dim)."""
        first, second = self.channels
        cos, sin = self.cos[:, None], self.sin[:, None]
        turned = x.copy()
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., second] * cos + x[..., first] * sin
        return turned


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """For a sequence of M queries and N keys, query i stands at position N - M + i.

    A score is scaled, soft-capped, gets `alibi * (key position - query position)`, then the mask.
    Query head h reads kv head `h // group`. A query that sees no key gives zeros.
    """

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    kv: KV = "float32"
    causal: bool = False
    window: int | None = None
    """With `causal`: a query sees itself and the `window - 1` keys before it."""
    softcap: float | None = None
    alibi: Array | None = None
    """float32 (heads,)."""
    sinks: Array | None = None
    """float32 (heads,): one more logit in each softmax, with no value."""
    output_scale: float = 1.0
    """Divides the result."""
    mask: Array | None = None
    """bool (True attends) or additive float32, (sequences, heads, queries, keys), where any size may be 1.

    A sequence reads its own [:M, :N] corner. A key under False or -inf is hidden, whatever its score.
    """
    rotation: Rotation | None = None
    """RoPE for the step's tokens: it turns their queries, and their keys on the way into the cache."""
    smoothing: Array | None = None
    """Only for a pool that `applies_smoothing`. After RoPE, keys are divided by these and queries multiplied.

    Powers of two, as contiguous float32 (sequences or 1, the pool's layers or 1, kv_heads, head_dim).
    """

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def options(self) -> frozenset[str]:
        """The names of the options in use, for a backend to hold against those that it has."""
        optional = ("window", "softcap", "alibi", "sinks", "mask", "rotation")
        used = {name for name in optional if getattr(self, name) is not None}
        if self.causal:
            used.add("causal")
        if self.output_scale != 1:
            used.add("output_scale")
        return frozenset(used)

    def with_rotation(self, rotation: Rotation) -> "AttentionSpec":
        """As `dataclasses.replace`, in a tenth of the time: every step of a decoder calls it."""
        spec = object.__new__(AttentionSpec)
        vars(spec).update(vars(self), rotation=rotation)
        return spec

    def with_smoothing(self, smoothing: Array | None) -> "AttentionSpec":
        if smoothing is self.smoothing:
            return self
        spec = object.__new__(AttentionSpec)
        vars(spec).update(vars(self), smoothing=smoothing)
        return spec

    def mask_of(self, sequence: int, queries: int, keys: int) -> Array | None:
        """One sequence's mask, as a view (heads or 1, queries, keys)."""
        if self.mask is None:
            return None
        corner = self.mask[sequence if len(self.mask) > 1 else 0, :, :queries, :keys]
        return np.broadcast_to(corner, (len(corner), queries, keys))

    def bias(self, mask: Array | None, query_positions: Array, key_positions: Array) -> Array:
        """All that is added to the capped scores, as float64 (heads or 1, queries, keys); -inf hides."""
        distance = key_positions[None, None, :] - query_positions[None, :, None]
        bias = np.zeros(distance.shape)
        if self.alibi is not None:
            bias = bias + self.alibi[:, None, None].astype(np.float64) * distance
        if mask is not None:
            bias = np.where(mask, bias, -np.inf) if mask.dtype == bool else bias + mask
        if self.causal:
            bias = np.where(distance <= 0, bias, -np.inf)
        if self.window is not None:
            bias = np.where(distance > -self.window, bias, -np.inf)
        return bias
