"""The native function pointer, which lets a graph call a backend with no Python in between. Provisional.

`native.h` is the C side, and explains the fields.
"""

import struct
from ctypes import Structure, addressof, c_char, c_int64, c_void_p
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from edgeattn.op import Array, AttentionSpec
from edgeattn.plugin.plan import StepPlan


class CRows(Structure):
    _fields_ = (("data", c_void_p), ("token", c_int64), ("head", c_int64))


class Mask(Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("additive", "sequence", "head", "query", "key")),
    )


class CRotation(Structure):
    _fields_ = (("cos", c_void_p), ("sin", c_void_p), ("pairs", c_int64), ("interleaved", c_int64))


class Call(Structure):
    _fields_ = (
        ("queries", c_int64),
        ("appended", c_int64),
        ("q", CRows),
        ("k", CRows),
        ("v", CRows),
        ("out", c_void_p),
        ("mask", Mask),
        ("rotation", CRotation),
        ("parallel", c_void_p),
        ("parallel_context", c_void_p),
    )


_CALL = struct.Struct("qq" + "Pqq" * 3 + "P" + "Pqqqqq" + "PPqq" + "PP")
"""Call again: packing it takes a tenth of the time that ctypes takes to fill it."""
_NO_MASK, _NO_ROTATION = (0,) * 6, (0,) * 4


@dataclass(frozen=True)
class Binding:
    """One layer of a pool under one spec. It holds until the pool is closed, through any resize."""

    function: int
    """The address of an `ea_attend`."""
    argument: int
    """Its first argument."""
    keep: object
    """Whatever must live as long as `argument` is in use."""


@runtime_checkable
class NativePool(Protocol):
    """Optional for a pool."""

    def bind(self, layer: int, spec: AttentionSpec) -> Binding:
        """Called once a layer. The spec's mask and rotation are ignored: they come with each call."""

    def enter(self, plan: StepPlan) -> None:
        """Called once a step, before any bound layer runs."""


def address(x: Array) -> int:
    try:
        return addressof(c_char.from_buffer(x))  # type: ignore[arg-type]  # a third of the time of the general way
    except (TypeError, ValueError):
        return x.ctypes.data


def adjacent(x: Array) -> Array:
    """x with its last axis adjacent and its elements aligned, copied only if it must be."""
    return x if x.strides[-1] == x.itemsize and x.flags.aligned else np.array(x, order="C")


def pack_call(spec: AttentionSpec, q: Array, k: Array, v: Array, out: Array) -> bytes:
    """An `ea_call` on the backend's own threads. q, k and v are `adjacent`, and must outlive it."""
    mask: tuple[int, ...] = _NO_MASK
    rotation: tuple[int, ...] = _NO_ROTATION
    if (x := spec.mask) is not None:
        strides = (stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True))
        mask = (address(x), x.dtype != bool, *strides)
    if (turn := spec.rotation) is not None:
        rotation = (address(turn.cos), address(turn.sin), turn.cos.shape[1], turn.interleaved)
    rows = (address(q), *q.strides[:2], address(k), *k.strides[:2], address(v), *v.strides[:2])
    return _CALL.pack(len(q), len(k), *rows, address(out), *mask, *rotation, 0, 0)
