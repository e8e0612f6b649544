"""Find the frequencies that RoPE's tables were made from, so that tens of megabytes need not be loaded."""

import math

import numpy as np

from edgeattn.op import Array
from edgeattn.program.feeds import Wave

_ROWS_AT_ONCE = 4096
_FUNCTION_ERROR = 3 * float(np.finfo(np.float32).eps)  # of a float32 cosine, and of scaling it


def fit_waves(cos: Array, sin: Array) -> tuple[Wave, Wave] | None:
    """For tables (positions, pairs). None unless they give every cell, to within the rounding of its type."""
    if cos.shape != sin.shape or len(cos) < 2 or not 0 < (scale := float(cos[0, 0])) < math.inf:
        return None
    with np.errstate(all="ignore"):
        exact = _frequencies(cos, sin)
        for rounds, frequencies in ((True, exact.astype(np.float32)), (False, exact)):
            numbers = tuple(frequencies.tolist())
            waves = Wave("cos", numbers, scale, rounds), Wave("sin", numbers, scale, rounds)
            if all(map(_gives, waves, (cos, sin))):
                return waves
    return None


def _frequencies(cos: Array, sin: Array) -> Array:
    def corrected(frequencies: Array, rows: Array) -> Array:
        """By least squares. They must already be right to within half a turn at these rows."""
        angles = np.arctan2(sin[rows], cos[rows], dtype=np.float64)
        errors = (angles - np.multiply.outer(rows, frequencies) + math.pi) % math.tau - math.pi
        weights = rows / np.square(rows, dtype=np.float64).sum()
        return np.asarray(frequencies + (weights[:, None] * errors).sum(axis=0))

    frequencies: Array = np.zeros(cos.shape[1])
    for power in range((len(cos) - 1).bit_length()):  # there, a float32 product is exact
        frequencies = corrected(frequencies, np.array([2**power]))
    # Many rows average out the rounding of the cells. An odd step meets every rounding of the angles.
    return corrected(frequencies, np.arange(1, len(cos), len(cos) // _ROWS_AT_ONCE | 1))


def _gives(wave: Wave, table: Array) -> bool:
    tolerance = wave.scale * (float(np.finfo(table.dtype).eps) + _FUNCTION_ERROR)
    for first in range(0, len(table), _ROWS_AT_ONCE):
        rows = table[first : first + _ROWS_AT_ONCE]
        if not np.abs(wave.at(np.arange(first, first + len(rows))) - rows).max() <= tolerance:
            return False
    return True
