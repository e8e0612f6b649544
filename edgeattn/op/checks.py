"""Turn what a user passes into checked arrays and a spec, or say which argument is wrong and why."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op.spec import MAX_DIM, MAX_TOKENS, Array, AttentionSpec
from edgeattn.op.storage import KV, KV_TYPES

# By name, because a phone has no ml_dtypes to compare with.
FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
FLOAT_TYPES = ("float32", "float16", "bfloat16", *FP8_TYPES)
_FLOAT32 = np.dtype(np.float32)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_SOFTCAP = 1e20  # kernels divide scores by it, in float32

Word = TypeVar("Word", bound=str)


def array(name: str, value: Any) -> Array:
    """`value` as a NumPy array, without a copy where it has `__dlpack__` or `__array__`."""
    try:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            return _from_torch(torch, value.detach())
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (AttributeError, TypeError, ValueError, RuntimeError, BufferError) as error:
        raise BadInput(f"{name} is not an array in host memory: {error}") from error


def _from_torch(torch: Any, tensor: Any) -> Array:
    """NumPy takes neither bfloat16 nor fp8 from torch, so those cross as their bits."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in ("bfloat16", *FP8_TYPES):
        return np.asarray(tensor)
    import ml_dtypes

    bits = tensor.view(torch.int16 if dtype == "bfloat16" else torch.uint8)
    return np.asarray(bits).view(np.dtype(getattr(ml_dtypes, dtype)))  # type: ignore[no-any-return]


def floats(name: str, value: Any, axes: Sequence[str]) -> Array:
    """An array of one of FLOAT_TYPES with these axes. float64 becomes float32."""
    if type(value) is np.ndarray and value.dtype == _FLOAT32 and value.ndim == len(axes):
        return value
    return narrowed(any_floats(name, value, axes))


def any_floats(name: str, value: Any, axes: Sequence[str]) -> Array:
    """As `floats`, but never a copy: float64 and the other byte order stay as they are."""
    x = value if type(value) is np.ndarray else array(name, value)
    if x.ndim != len(axes):
        raise BadInput(f"{name} has shape {x.shape}, but needs {len(axes)} axes: ({', '.join(axes)})")
    if x.dtype != _FLOAT32 and x.dtype.name not in (*FLOAT_TYPES, "float64"):
        raise BadInput(f"{name} has type {x.dtype}, but needs one of {', '.join(FLOAT_TYPES)}")
    return x


def is_narrowed(x: Array) -> bool:
    return x.itemsize <= 4 and x.dtype.isnative


def narrowed(x: Array) -> Array:
    """What `any_floats` let through, as one of FLOAT_TYPES in this machine's byte order."""
    return x if is_narrowed(x) else x.astype(_FLOAT32 if x.itemsize > 4 else x.dtype.newbyteorder())


def output_type(q: Array) -> np.dtype[Any]:
    """The type of the queries, unless that is too coarse to hold a result."""
    return q.dtype if q.itemsize > 1 else _FLOAT32


def integers(name: str, value: Any, axes: Sequence[str]) -> Array:
    x = array(name, value)
    if x.dtype == object and all(type(each) is int for each in x.flat):
        for each in x.flat:
            count(f"an entry of {name}", each, least=-(2**63), most=2**63 - 1)
        x = x.astype(np.int64)
    if x.ndim != len(axes) or (x.size and x.dtype.kind not in "iu"):
        raise BadInput(f"{name} is {x.dtype} {x.shape}, but needs integers shaped ({', '.join(axes)})")
    return x


def factors(name: str, value: Any, shape: tuple[int, ...], *, may_be_absent: bool = False) -> Array:
    """Numbers broadcast to `shape`, as contiguous float32 of our own. An absent logit is -inf."""
    x = array(name, value)
    if x.dtype.kind not in "fiu" and x.dtype.name not in FLOAT_TYPES:
        raise BadInput(f"{name} has type {x.dtype}, but needs numbers")
    with np.errstate(over="ignore"):
        narrow = x.astype(np.float32)
    if not (valid := np.isfinite(narrow) | (may_be_absent and narrow == -np.inf)).all():
        raise BadInput(f"{name} must be finite as a float32, but holds {x[~valid][0]}")
    try:
        return np.broadcast_to(narrow, shape).copy()
    except ValueError:
        raise BadInput(f"{name} has shape {x.shape}, which does not broadcast to {shape}") from None


def count(name: str, value: Any, *, least: int = 1, most: int = MAX_TOKENS) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise BadInput(f"{name} must be a whole number, not {value!r}", about=name)
    if not least <= int(value) <= most:
        raise BadInput(f"{name} is {value}, but must lie between {least} and {most}", about=name)
    return int(value)


def number(name: str, value: Any) -> float:
    try:
        result = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) <= _FLOAT32_MAX:
        raise BadInput(f"{name} must be a finite number, not {value!r}", about=name)
    return result


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_) and not (type(value) is int and value in (0, 1)):
        raise BadInput(f"{name} must be True or False, not {value!r}")
    return bool(value)


def one_of(name: str, value: Any, choices: Sequence[Word]) -> Word:
    """The choice that `value` spells, in any letter case."""
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice:
            return choice
    raise BadInput(f"{name} is {value!r}, but must be one of {', '.join(choices)}", about=name)


def kv_type(value: Any) -> KV:
    return one_of("kv", value, KV_TYPES)


def same(what: str, first: str, first_value: object, second: str, second_value: object) -> None:
    if first_value != second_value:
        raise BadInput(f"{first} and {second} must agree in {what}: {first_value} against {second_value}")


def mask(value: Any, shape: tuple[int, int, int, int]) -> Array:
    """A bool or float32 mask with four axes, each of `shape`'s size or of size 1."""
    x = array("mask", value)
    if x.dtype != bool and x.dtype.kind != "f" and x.dtype.name not in FLOAT_TYPES:
        raise BadInput(f"mask has type {x.dtype}: pass bool (True attends) or floats to add to the scores")
    if x.ndim > 4 or any(
        size not in (1, full) for size, full in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise BadInput(
            f"mask has shape {x.shape}, which does not broadcast to (batch, heads, queries, keys) = {shape}"
        )
    x = x[(None,) * (4 - x.ndim)]
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]  # undo np.broadcast_to
    if x.dtype == bool:
        return x
    with np.errstate(over="ignore"):
        return np.require(x, np.float32, "A")


def spec(
    heads: int,
    kv_heads: int,
    head_dim: int,
    value_dim: int,
    *,
    kv: KV,
    causal: Any,
    scale: Any = None,
    window: Any = None,
    softcap: Any = None,
    alibi: Any = None,
    sinks: Any = None,
    output_scale: Any = None,
) -> AttentionSpec:
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise BadInput(f"q has {heads} heads, which is not a multiple of the {kv_heads} heads of k and v")
    causal = flag("causal", causal)
    if window is not None:
        window = min(count("window", window, most=sys.maxsize), MAX_TOKENS)
        if not causal:
            raise BadInput(f"window={window} needs causal=True")
    if softcap is not None and (softcap := number("softcap", softcap)) <= 0:
        raise BadInput(f"softcap must be positive, not {softcap}: leave it out for none")
    if softcap is not None and not 1 / _MAX_SOFTCAP <= softcap <= _MAX_SOFTCAP:
        limits = f"{1 / _MAX_SOFTCAP:g} and {_MAX_SOFTCAP:g}"
        raise BadInput(f"softcap is {softcap:g}, but must lie between {limits}: leave it out for none")
    if output_scale is not None and (output_scale := number("output_scale", output_scale)) == 0:
        raise BadInput("output_scale divides the result, so it cannot be 0")
    return AttentionSpec(
        heads,
        kv_heads,
        count("the head size of q and k", head_dim, most=MAX_DIM),
        count("the head size of v", value_dim, most=MAX_DIM),
        head_dim**-0.5 if scale is None else number("scale", scale),
        kv=kv,
        causal=causal,
        window=window,
        softcap=softcap,
        alibi=None if alibi is None else factors("alibi", alibi, (heads,)),
        sinks=None if sinks is None else factors("sinks", sinks, (heads,), may_be_absent=True),
        output_scale=1.0 if output_scale is None else output_scale,
    )
