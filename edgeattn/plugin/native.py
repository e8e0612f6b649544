"""The native function pointer, which lets a graph call a backend with no Python in between. Provisional.

`native.h` is the C side, and explains the fields.
"""

from ctypes import Structure, c_int64, c_void_p
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from edgeattn.op import Array, AttentionSpec
from edgeattn.plugin.plan import StepPlan


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("token", c_int64), ("head", c_int64))


class Mask(Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("additive", "sequence", "head", "query", "key")),
    )


class Rotation(Structure):
    _fields_ = (("cos", c_void_p), ("sin", c_void_p), ("pairs", c_int64), ("interleaved", c_int64))


class Call(Structure):
    _fields_ = (
        ("queries", c_int64),
        ("appended", c_int64),
        ("q", Rows),
        ("k", Rows),
        ("v", Rows),
        ("out", c_void_p),
        ("mask", Mask),
        ("rotation", Rotation),
        ("parallel", c_void_p),
        ("parallel_context", c_void_p),
    )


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
    return x.ctypes.data


def adjacent(x: Array) -> Array:
    """x with its last axis adjacent and its elements aligned, copied only if it must be."""
    return x if x.strides[-1] == x.itemsize and x.flags.aligned else np.array(x, order="C")


def describe_call(spec: AttentionSpec, q: Array, k: Array, v: Array, out: Array) -> Call:
    """q, k and v are `adjacent`, and the caller keeps every array alive."""
    rows = ((x.ctypes.data, *x.strides[:2]) for x in (q, k, v))
    call = Call(len(q), len(k), *rows, out.ctypes.data)
    if (mask := spec.mask) is not None:
        strides = (stride if size > 1 else 0 for size, stride in zip(mask.shape, mask.strides, strict=True))
        call.mask = Mask(address(mask), mask.dtype != bool, *strides)
    if (turn := spec.rotation) is not None:
        call.rotation = Rotation(address(turn.cos), address(turn.sin), turn.cos.shape[1], turn.interleaved)
    return call
