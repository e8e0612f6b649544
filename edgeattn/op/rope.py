"""Rotary position embeddings."""

from dataclasses import dataclass, field

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import checks
from edgeattn.op.spec import MAX_DIM, Array, Rotation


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
