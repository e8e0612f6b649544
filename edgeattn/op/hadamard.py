"""A rotation that spreads each channel over all the others, so that none stands out when it is rounded.

Both sides of a dot product may be rotated without changing it. Each run of `width(dim)` channels gets its
signs flipped by a fixed pattern, then the Walsh-Hadamard transform over sqrt(width). Without the signs, what
all channels have in common would gather in one.
"""

import numpy as np

from edgeattn.op.spec import MAX_DIM, Array

# The Rudin-Shapiro sequence: channel i is negated if i has an odd number of adjacent pairs of set bits.
_SIGNS = np.array([(-1) ** (i & i >> 1).bit_count() for i in range(MAX_DIM)], np.float32)


def width(dim: int) -> int:
    """The largest power of two that divides `dim`."""
    return dim & -dim


def rotate(x: Array) -> Array:
    """float32 (..., dim)."""
    return _transform(x * _SIGNS[: x.shape[-1]])


def rotate_back(x: Array) -> Array:
    return np.asarray(_transform(x) * _SIGNS[: x.shape[-1]])


def _transform(x: Array) -> Array:
    """In butterflies, since a matmul's rounding would depend on how many rows there are."""
    run = width(x.shape[-1])
    channels = np.moveaxis(x * np.float32(run**-0.5), -1, 0).copy()
    for stage in range(run.bit_length() - 1):
        pairs = channels.reshape(len(channels) >> stage + 1, 2, channels[0].size << stage)
        pairs[:, 0], pairs[:, 1] = pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]
    return np.ascontiguousarray(np.moveaxis(channels, 0, -1))
