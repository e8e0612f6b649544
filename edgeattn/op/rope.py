"""Rotary position embeddings."""

from dataclasses import dataclass, field

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import checks
from edgeattn.op.spec import MAX_DIM, Array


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


@dataclass(frozen=True)
class Rope:
    """How a layer turns queries and keys: pair i by `position * frequencies[i]` radians."""

    frequencies: tuple[float, ...]
    interleaved: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        frequencies = checks.array("frequencies", self.frequencies)
        numeric = frequencies.dtype.kind in "fiu" and np.isfinite(frequencies).all()
        if not numeric or frequencies.ndim != 1 or not frequencies.size:
            raise BadInput("a Rope needs one finite frequency for each pair of channels")
        object.__setattr__(self, "frequencies", tuple(map(float, frequencies)))
        object.__setattr__(self, "interleaved", checks.flag("interleaved", self.interleaved))

    @classmethod
    def from_theta(cls, dim: int, theta: float = 10000.0, *, interleaved: bool = False) -> "Rope":
        """The usual geometric frequencies, over the first `dim` channels."""
        if (theta := checks.number("RoPE's theta", theta)) <= 0:
            raise BadInput(f"RoPE's theta must be positive, not {theta}")
        pairs = checks.count("RoPE's dim", dim, least=2, most=MAX_DIM) // 2
        return cls(tuple(theta ** (-pair / pairs) for pair in range(pairs)), interleaved=interleaved)

    def at(self, positions: Array) -> Rotation:
        angles = np.multiply.outer(positions, self.frequencies)
        return Rotation(
            np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32), self.interleaved
        )
