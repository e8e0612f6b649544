"""How close to the float64 reference a result must be, and where it is not."""

from collections.abc import Sequence

import numpy as np

from edgeattn.op import Array

ROW_FACTOR = 10  # one wrong row would drown in the norm of a thousand right ones, so each has a limit too
AXES = ("batch", "head", "query", "channel")

_ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


class Failure(AssertionError):
    """A backend broke a promise."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failure(problem)


def close(
    result: Array, expected: Array, limit: float, *, axes: Sequence[str] = AXES, what: str = "the result"
) -> None:
    """Finite, within `limit` as a whole, with no row far outside it, and zero in the rows that must be."""
    require(result.shape == expected.shape, f"{what} has shape {result.shape}, not {expected.shape}")
    if not result.size:
        return
    limit = max(limit, _ROUNDING.get(result.dtype.name, 0))
    result = result.astype(np.float64)
    if not (finite := np.isfinite(result)).all():
        raise _mismatch(f"{what} is not finite", ~finite, result, expected, axes)

    distance = np.abs(result - expected)
    errors, norms = (np.square(x).sum(axis=-1, keepdims=True) for x in (distance, expected))
    if (stray := distance * (norms == 0)).any():
        raise _mismatch(f"{what} has a row that should be all zeros", stray, result, expected, axes)
    if not norms.any():
        return
    if (error := np.sqrt(errors.sum() / norms.sum())) > limit:
        raise _mismatch(f"{what} has error {error:.2e}, above {limit:.2g}", distance, result, expected, axes)
    rows = np.sqrt(errors / np.maximum(norms, norms[norms > 0].mean()))
    if (worst := rows.max()) > ROW_FACTOR * limit:
        problem = f"a row of {what} has error {worst:.2e}, above {ROW_FACTOR * limit:.2g}"
        raise _mismatch(problem, distance * (rows == worst), result, expected, axes)


def each_close(result: Array, expected: Array, *, atol: float, rtol: float) -> None:
    result = result.astype(np.float64)
    excess = np.abs(result - expected) - atol - rtol * np.abs(expected)
    if not (excess <= 0).all():
        raise _mismatch(f"the result is outside atol {atol}, rtol {rtol}", excess, result, expected, AXES)


def identical(result: Array, expected: Array, what: str, *, axes: Sequence[str] = AXES) -> None:
    require(result.shape == expected.shape, f"{what} has shape {result.shape}, not {expected.shape}")
    bits = f"u{expected.itemsize}"
    if (differs := result.view(bits) != expected.view(bits)).any():
        raise _mismatch(f"{what} is not bit for bit the same", differs, result, expected, axes)


def by_sequence(rows: Array, counts: Sequence[int]) -> Array:
    """(tokens, heads, dim), sequences end to end -> (sequences, heads, most tokens, dim), zero padded."""
    require(len(rows) == sum(counts), f"the result has {len(rows)} rows, not {sum(counts)}")
    padded = np.zeros((len(counts), rows.shape[1], max(counts, default=0), rows.shape[2]), rows.dtype)
    for sequence, part in zip(padded, np.split(rows, np.cumsum(counts)[:-1]), strict=True):
        sequence[:, : len(part)] = part.transpose(1, 0, 2)
    return padded


def _mismatch(problem: str, badness: Array, result: Array, expected: Array, axes: Sequence[str]) -> Failure:
    index = np.unravel_index(np.argmax(badness), badness.shape)
    where = ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=True))
    return Failure(f"{problem}: at {where}, got {result[index]:.8g} and expected {expected[index]:.8g}")
