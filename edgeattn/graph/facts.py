"""What is known of each value before the graph runs: its type, its shape and, if it is small, its contents.

Exporters compute shapes inside the graph, through long chains of Shape, Gather and Concat. Following those
with symbolic sizes is what lets the rest of this package ask what a node does, not how it was written.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from edgeattn.graph.nodes import NoMatch, attribute, made_by, optional
from edgeattn.graph.sizes import Poly, Size, symbol, symbols_of
from edgeattn.graph.source import SourceGraph, read
from edgeattn.op import Array

Shape: TypeAlias = tuple[Size, ...]

PAST = "<past>"  # the symbol for the tokens that a decoder's cache holds
SMALL = 64  # elements
INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)
_READABLE = (*INTEGERS, ir.DataType.BOOL, ir.DataType.UINT8, ir.DataType.DOUBLE)
_READABLE += (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    contents: Array | None = None
    """Integers are objects: an int, a Poly, or None for one that is not known."""


class Facts:
    def __init__(self, source: SourceGraph) -> None:
        self.source = source
        self.opset = source.model.opset_imports.get("", 1)
        self.known: dict[ir.Value, Fact] = {}
        self.origins: dict[str, tuple[ir.Value, int]] = {}
        """For each symbol, a value and the axis of it that has this size."""
        self.numbers = itertools.count()
        """For the names of new nodes."""
        self.limits: dict[Size, int] = {}
        """Sizes that were taken to fit a constant table, with its length."""
        self.scores: set[ir.Value] = set()
        """Matmuls of two activations on their way to a softmax."""

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value is None:
            return Fact()
        if value not in self.known:
            self.known[value] = self._of_constant(value)
        return self.known[value]

    def new_size(self, value: ir.Value, axis: int, name: str | None = None) -> Poly:
        name = name or f"?{len(self.origins)}"
        self.origins.setdefault(name, (value, axis))
        return symbol(name)

    def declared(self, value: ir.Value) -> list[Size | None] | None:
        """The sizes that the graph states, which onnxruntime believes too."""
        if value.shape is None:
            return None
        names: list[Any] = [getattr(size, "value", size) for size in value.shape]
        of_inputs = {name: symbol(name) for name in names if name in self.origins}
        return [name if isinstance(name, int) and name >= 0 else of_inputs.get(name) for name in names]

    def filled(self, value: ir.Value, sizes: Sequence[Size | None]) -> Shape:
        """With a new symbol for each size that is not known."""
        return tuple(self.new_size(value, axis) if size is None else size for axis, size in enumerate(sizes))

    def shape(self, value: ir.Value | None, rank: int | None = None) -> Shape:
        shape = self[value].shape
        if shape is None or rank not in (None, len(shape)):
            wanted = "known" if rank is None else f"known to have {rank} axes"
            raise NoMatch(f"the shape of {value.name if value else 'an input'!r} is not {wanted}")
        return shape

    def tensor(self, value: ir.Value | None) -> ir.TensorProtocol | None:
        """What a constant holds. An initializer that is also an input may be fed, so it is no constant."""
        if value is None or (value.is_graph_input() and self.source.model.ir_version >= 4):
            return None
        if node := made_by(value, "Constant"):
            for name, each in node.attributes.items():
                if name in ("value_int", "value_ints", "value_float", "value_floats"):
                    return ir.tensor(np.array(each.value, np.int64 if "int" in name else np.float32))
            return attribute(node, "value")  # type: ignore[no-any-return]
        return value.const_value

    def array(self, value: ir.Value | None) -> Array | None:
        """The values of a constant of any size."""
        if (contents := self[value].contents) is not None:
            if contents.dtype != object:
                return contents
            return contents.astype(np.int64) if all(type(each) is int for each in contents.flat) else None
        tensor = self.tensor(value)
        return None if tensor is None or tensor.dtype not in _READABLE else read(tensor, self.source.folder)

    def number(self, value: ir.Value | None) -> float | None:
        """The value of a constant with one element."""
        contents = self[value].contents
        if contents is None or contents.size != 1 or (array := self.array(value)) is None:
            return None
        return float(array.flat[0])

    def sizes(self, value: ir.Value | None) -> list[Any]:
        """The elements of a small tensor of integers. Those that are not known are None."""
        fact = self[value]
        if fact.contents is not None:
            return list(fact.contents.flat)
        if fact.shape is None or len(fact.shape) != 1 or not at_most_small(fact.shape):
            raise NoMatch(f"{value.name if value else 'an input'!r} is not known before the graph runs")
        return [None] * fact.shape[0]  # type: ignore[operator]

    def ints(self, node: ir.Node, index: int, name: str) -> list[int] | None:
        """What later opsets give as input `index`, and earlier ones as the attribute `name`."""
        if (value := optional(node, index)) is None:
            return None if name not in node.attributes else list(attribute(node, name))
        if not all(type(each) is int for each in self.sizes(value)):
            raise NoMatch(f"the {name} of {node.op_type} are not constant")
        return self.sizes(value)

    def _of_constant(self, value: ir.Value) -> Fact:
        if (tensor := self.tensor(value)) is None:
            return Fact(value.dtype)
        shape = tuple(tensor.shape.numpy())
        if not at_most_small(shape) or tensor.dtype not in _READABLE:
            return Fact(tensor.dtype, shape)
        try:
            contents = np.array(read(tensor, self.source.folder))
        except ValueError:  # its data does not fit its shape, which onnxruntime will report
            return Fact(tensor.dtype, shape)
        return Fact(tensor.dtype, shape, contents.astype(object) if tensor.dtype in INTEGERS else contents)


def is_named(size: Size | None) -> bool:
    """Whether it is made of the sizes of the model's inputs alone."""
    return size is not None and not any(name.startswith("?") for name in symbols_of(size))


def is_positive(size: Size) -> bool:
    """For a size with no negative term. A model's inputs are taken not to be empty, but for the past."""
    return size != 0 and is_named(size) and not any(name.endswith(PAST) for name in symbols_of(size))


def at_most_small(shape: Shape) -> bool:
    fixed = [size for size in shape if isinstance(size, int) and size <= SMALL]
    return len(fixed) == len(shape) and math.prod(fixed) <= SMALL
