"""What one element of a host graph's value is, for any token and any length, and the arithmetic on that.

An element is a number, one of these terms, or None where nothing is known. None is no failure yet, since a
Where may drop it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from edgeattn.op import Array
from edgeattn.program.weights import TensorRef

_INTEGERS = ("int32", "int64")
_WIDE_FLOATS = ("float32", "float64")


@dataclass(frozen=True)
class Index:
    """An integer input // `divisor` + `offset`. The input is from 0 to `most`."""

    source: Literal["ids", "positions", "rows"]
    most: float = math.inf
    offset: int = 0
    divisor: int = 1


@dataclass(frozen=True)
class Length:
    """Some number from `least` to `most`, which all tokens share."""

    least: float
    most: float


@dataclass(frozen=True)
class Angle:
    """position * frequency, which is rounded to float32 if it `rounds`."""

    frequency: float
    rounds: bool


@dataclass(frozen=True)
class Sinusoid:
    function: Literal["cos", "sin"]
    angle: Angle
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Cell:
    """table[position + offset, column]"""

    table: Array
    stored: TensorRef | None
    offset: int
    column: int


def cast(x: Any, dtype: str) -> Any:
    match x:
        case Index() if dtype in _INTEGERS:
            return x
        case Index(source="positions", offset=0, divisor=1) if dtype in _WIDE_FLOATS:
            return Angle(1.0, rounds=dtype == "float32")
        case Length() if dtype in _INTEGERS + _WIDE_FLOATS:
            return x
        case Angle() if dtype in _WIDE_FLOATS:
            return replace(x, rounds=x.rounds or dtype == "float32")
        case Sinusoid() | Cell() if dtype in ("float16", *_WIDE_FLOATS):  # only a rounding is dropped
            return x
    return None


def add(a: Any, b: Any) -> Any:
    match _term_first(a, b):
        case Index() as index, int(number):
            return replace(index, offset=index.offset + number)
        case Length(least, most), int(number):
            return Length(least + number, most + number)
    return None


def multiply(a: Any, b: Any, dtype: str) -> Any:
    """An angle has room for one rounding, so one of its two factors must be a power of two."""
    match _term_first(a, b):
        case Angle() as angle, float(number) if _is_power_of_two(angle.frequency):
            return Angle(angle.frequency * number, rounds=dtype == "float32")
        case Angle() as angle, float(number) if _is_power_of_two(number):
            return replace(angle, frequency=angle.frequency * number)
        case Sinusoid() as wave, float(number):
            return replace(wave, scale=wave.scale * number)
    return None


def divide(a: Any, b: Any, dtype: str) -> Any:
    if isinstance(a, Index) and not a.offset and isinstance(b, int) and b > 0:
        return replace(a, divisor=a.divisor * b)
    return multiply(a, 1 / b, dtype) if isinstance(b, float) and _is_power_of_two(b) else None


def sinusoid(x: Any, function: Literal["cos", "sin"]) -> Sinusoid | None:
    return Sinusoid(function, x) if isinstance(x, Angle) else None


def less(a: Any, b: Any, *, or_equal: bool = False) -> bool | None:
    (a_least, a_most), (b_least, b_most) = _bounds(a), _bounds(b)
    if a_most < b_least or (or_equal and a_most == b_least):
        return True
    return False if a_least > b_most or (not or_equal and a_least == b_most) else None


def minimum(a: Any, b: Any) -> Any:
    return a if less(a, b, or_equal=True) else b if less(b, a, or_equal=True) else None


def maximum(a: Any, b: Any) -> Any:
    return b if less(a, b, or_equal=True) else a if less(b, a, or_equal=True) else None


def largest(x: Any) -> Length | None:
    """Among the tokens of a step."""
    return Length(*_bounds(x)) if isinstance(x, Index) else None


def _bounds(x: Any) -> tuple[float, float]:
    match x:
        case int() | float():
            return x, x
        case Index(divisor=1):
            return x.offset, x.most + x.offset
        case Length():
            return x.least, x.most
    return -math.inf, math.inf


def _term_first(a: Any, b: Any) -> tuple[Any, Any]:
    return (b, a) if isinstance(a, int | float) else (a, b)


def _is_power_of_two(number: float) -> bool:
    return math.frexp(number)[0] == 0.5
