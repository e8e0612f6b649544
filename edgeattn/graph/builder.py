"""Add nodes to a graph, with their facts, in ways that every opset from 11 on accepts."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeattn.graph.facts import Fact, Facts, Shape, is_positive
from edgeattn.graph.inference import learn
from edgeattn.graph.nodes import NoMatch
from edgeattn.graph.sizes import Poly, Size, terms_of


class Builder:
    """New nodes go to the end of `graph`, which is sorted once the work is done. Equal ones are made once."""

    def __init__(self, facts: Facts, graph: ir.Graph) -> None:
        self.facts = facts
        self.graph = graph
        self.added: list[ir.Node] = []
        self._made: dict[Hashable, ir.Value] = {}

    def op(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        key = (op_type, inputs, repr(attributes))
        return self._find(key) or self._add(key, ir.node(op_type, inputs, attributes, domain=domain))

    def chain(self, op_type: str, values: Iterable[ir.Value]) -> ir.Value:
        """An op of two inputs, over one value or more."""
        return functools.reduce(lambda a, b: self.op(op_type, a, b), values)

    def copy(self, value: ir.Value) -> ir.Value:
        """A value of its own, as each output of a graph must be."""
        return self._add(object(), ir.node("Identity", [value]))

    def constant(self, values: Any, dtype: Any = np.int64) -> ir.Value:
        array = np.array(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        return self._find(key) or self._add(key, ir.node("Constant", [], {"value": ir.tensor(array)}))

    def tensor(self, tensor: ir.TensorProtocol) -> ir.Value:
        """A constant from another graph."""
        return self._find(id(tensor)) or self._add(id(tensor), ir.node("Constant", [], {"value": tensor}))

    def input(self, name: str, shape: Shape) -> ir.Value:
        """An int64 input of the model, added unless it is there."""
        inputs = self.facts.source.model.graph.inputs
        value = next((each for each in reversed(inputs) if each.name == name), None)
        if value is None:
            value = ir.val(
                name, ir.DataType.INT64, [size if isinstance(size, int) else None for size in shape]
            )
            inputs.append(value)
            self.facts.known[value] = Fact(ir.DataType.INT64, shape)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        if dtype is None:
            raise NoMatch("the type of its result is not known")
        return value if self.facts[value].dtype == dtype else self.op("Cast", value, to=dtype.value)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        return value if list(order) == sorted(order) else self.op("Transpose", value, perm=list(order))

    def slice(self, value: ir.Value, axis: int, start: Size, end: Size) -> ir.Value:
        return self.op("Slice", value, self.sizes([start]), self.sizes([end]), self.constant([axis]))

    def split(self, value: ir.Value, widths: Sequence[int]) -> Sequence[ir.Value]:
        """Along the last axis."""
        inputs, old = [value, self.constant(widths)], self.facts.opset < 13
        attributes = {"axis": -1, "split": list(widths)} if old else {"axis": -1}
        node = ir.node("Split", inputs[: 2 - old], attributes, num_outputs=len(widths))  # type: ignore[arg-type]
        self._add(node, node)
        return node.outputs

    def reshape(self, value: ir.Value, shape: Sequence[Size], before: Shape | None = None) -> ir.Value:
        """`before` is the shape of `value`, where the caller has a plainer way to write it."""
        fact = self.facts[value]
        if tuple(shape) in (fact.shape, before):
            return value
        result = self.op("Reshape", value, self.sizes(target(before or fact.shape, shape)))
        self.facts.known[result] = Fact(fact.dtype, tuple(shape), self.facts[result].contents)
        return result

    def sizes(self, sizes: Sequence[Size]) -> ir.Value:
        """int64 (len(sizes),)."""
        if not any(isinstance(size, Poly) for size in sizes):
            return self.constant(sizes)
        parts = [self._size(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def positions(self, count: Size) -> ir.Value:
        """int64 (count,)."""
        ends = (self.reshape(self.sizes([each]), ()) for each in (0, count))
        return self.op("Range", *ends, self.constant(1))

    def _size(self, size: Size) -> ir.Value:
        products = []
        for term, factor in sorted(terms_of(size).items()) or [((), 0)]:
            parts = [self._symbol(name) for name in term]
            if factor != 1 or not parts:
                parts.append(self.constant([factor]))
            products.append(self.chain("Mul", parts))
        return self.chain("Add", products)

    def _symbol(self, name: str) -> ir.Value:
        value, axis = self.facts.origins[name]
        if (node := value.producer()) is not None and node.graph is None:
            raise NoMatch("one of its sizes is known only inside another attention")
        return self.op("Gather", self.op("Shape", value), self.constant([axis]))

    def _find(self, key: Hashable) -> ir.Value | None:
        value = self._made.get(key)
        return value if value is not None and value.producer().graph is not None else None  # type: ignore[union-attr]

    def _add(self, key: Hashable, node: ir.Node) -> ir.Value:
        node.name = f"edgeattn/{node.op_type}_{next(self.facts.numbers)}"
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}:{index}"
        self.graph.append(node)
        self.added.append(node)
        learn(self.facts, node)
        self._made[key] = node.outputs[0]
        return node.outputs[0]


def target(before: Shape | None, after: Sequence[Size]) -> list[Size]:
    """Reshape's second input, constant if it can be: 0 copies a size, and one -1 takes what is left."""
    sizes = list(after)
    unknown = [axis for axis, size in enumerate(after) if isinstance(size, Poly)]
    copied = [axis for axis in unknown if before is not None and before[axis : axis + 1] == (after[axis],)]
    for axis in copied:
        sizes[axis] = 0
    rest = [axis for axis in unknown if axis not in copied]
    if len(rest) == 1 and all(is_positive(size) for axis, size in enumerate(after) if axis not in rest):
        sizes[rest[0]] = -1
    return sizes
