"""The walk from a value back to the ops that compute it.

An op has a row for each token. A value may shape those rows in any way, and cut each into heads: its last
axis only has to divide the op's width.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Shape
from edgeattn.graph.lowering.host import HostGraph
from edgeattn.graph.lowering.tensors import Tensors
from edgeattn.graph.nodes import FLOATS, WRONG_GRAPH, NoMatch, kind, label, optional, subgraphs
from edgeattn.graph.sizes import Size, product
from edgeattn.program.manifest import DOMAIN, Attention, Recurrence
from edgeattn.program.ops import Gather, Input, Op, width_of
from edgeattn.program.weights import Constants, Matrix, TensorRef

Rule: TypeAlias = Callable[["Walk", ir.Node, ir.Value], str]
"""Emits the ops for one output of a node, and names the last."""

REALS = (*FLOATS, ir.DataType.DOUBLE)  # torch spells a norm of float16 in doubles

# The nodes that start the device's part, each with the input that holds its weights.
_SEEDS = {"Gather": 0, "ms.GatherBlockQuantized": 0, "ms.MatMulNBits": 1, "ms.EmbedLayerNormalization": 2}
_SEEDS |= dict.fromkeys(["MatMul", "Gemm", "ms.FusedMatMul", "ms.FusedGemm", "Conv"], 1)


class _Named(NoMatch):
    """Its message already names a node."""


class Walk:
    def __init__(
        self,
        builder: Builder,
        host: HostGraph,
        constants: Constants,
        attentions: Sequence[Attention],
        states: Sequence[Recurrence],
        rules: Mapping[str, Rule],
    ) -> None:
        self.builder, self.facts, self.host = builder, builder.facts, host
        self.constants, self.attentions, self.states = constants, attentions, states
        self.ops: dict[str, Op] = {}
        self.widths: dict[str, int] = {}
        graphs = dict.fromkeys([self.facts.source.model.graph, builder.graph])
        self.order = {node: at for at, node in enumerate(itertools.chain(*graphs))}
        self.tensors = Tensors(self.facts, constants, self.order)
        self._rules = rules
        self._names: dict[ir.Value, str] = {}
        self._emitted: dict[Op, str] = {}
        self._on_device: set[ir.Value] = set()
        for node in self.order:
            if self._runs_on_device(node):
                self._on_device.update(node.outputs)
            if kind(node) == "ms.EmbedLayerNormalization":  # it also counts the mask
                self._on_device.difference_update(node.outputs[1:2])

    def on_device(self, value: ir.Value | None) -> bool:
        """Whether weights or an attention went into it. The host computes all else."""
        return value in self._on_device

    def emit(self, op: Op, width: int | None = None) -> str:
        if op not in self._emitted:
            name = self._emitted[op] = f"{op.op}{len(self.ops)}"
            self.ops[name], self.widths[name] = op, width or width_of(op, self.widths)
        return self._emitted[op]

    def rows(self, value: ir.Value | None) -> str:
        """The op that holds `value`."""
        assert value is not None
        if value not in self._names:
            self._names[value] = self._lower(value)
        return self._names[value]

    @contextmanager
    def supposing(self, value: ir.Value, name: str) -> Iterator[None]:
        """That the op `name` holds `value`. What follows from that is forgotten afterwards."""
        known, self._names = self._names, {value: name}
        try:
            yield
        finally:
            self._names = known

    @contextmanager
    def blaming(self, node: ir.Node) -> Iterator[None]:
        """For what goes wrong inside, unless an earlier node is already named."""
        try:
            yield
        except _Named:
            raise
        except WRONG_GRAPH as error:
            why = error if isinstance(error, NoMatch) else "its inputs and attributes do not fit together"
            raise _Named(f"{node.op_type} {label(node)!r} is in the way: {why}") from error

    def whole_rows(self, value: ir.Value | None) -> str:
        """`rows`, for a node that needs the last axis to be all of a row."""
        if self.widths[name := self.rows(value)] != self.columns(value):
            raise NoMatch("it works on heads, outside attention")
        return name

    def columns(self, value: ir.Value | None) -> int:
        shape = self.facts.shape(value)
        if not shape or not isinstance(shape[-1], int) or not shape[-1]:
            raise NoMatch("its last axis has no fixed size")
        return shape[-1]

    def vector(self, value: ir.Value | None, width: int, times: float = 1) -> TensorRef | None:
        """A constant along the last axis, repeated for each head."""
        if value is None:
            return None
        array = self.tensors.array(value)
        if array.size != (array.shape or (1,))[-1] or width % array.size:
            raise NoMatch(f"{value.name!r} is not a vector along the last axis")
        return self.constants.add(np.tile(times * array.ravel(), width // array.size))

    def is_vector(self, value: ir.Value | None) -> bool:
        return self.tensors.is_constant(value) and product(self.facts.shape(value)[:-1]) == 1

    def moved(self, values: Sequence[ir.Value | None], move: Callable[[list[ir.Value]], ir.Value]) -> str:
        """For what only moves rows: the host moves their numbers, and the device gathers by those."""
        builder, sources, numbered = self.builder, list[str | Matrix](), []
        first: Size = 0
        for value in values:
            assert value is not None
            constant = self.tensors.is_constant(value)
            sources.append(self.tensors.floats(value) if constant else self.whole_rows(value))
            shape = (*self.facts.shape(value)[:-1], 1)
            numbers = builder.positions(product(shape))
            numbers = builder.op("Add", numbers, builder.sizes([first])) if first else numbers
            numbered.append(builder.op("Reshape", numbers, builder.sizes(shape)))
            first += product(shape)
        return self.emit(Gather(tuple(sources), self.host.output(move(numbered))))

    def measure_by(self, value: ir.Value, twin: ir.Value, axes: Mapping[int, int]) -> None:
        """Sizes that only `value` tells are from now on asked of those axes of `twin`, which the host has."""
        for name, (origin, axis) in self.facts.origins.items():
            if origin is value and axis in axes:
                self.facts.origins[name] = (twin, axes[axis])

    def broadcast(self, value: ir.Value | None, shape: Shape) -> str:
        """`rows`, repeated to fill `shape`."""
        own, builder = self.facts.shape(value), self.builder
        if own[-1:] == shape[-1:] and product(own) == product(shape):
            return self.rows(value)
        if own[-1:] == shape[-1:] and (self.on_device(value) or self.tensors.is_constant(value)):
            return self.moved([value], lambda x: builder.op("Expand", x[0], builder.sizes((*shape[:-1], 1))))
        if self.on_device(value) or not isinstance(shape[-1], int):
            raise NoMatch("it repeats a token's number along the last axis")
        return self.emit(
            Input(self.host.output(builder.op("Expand", value, builder.sizes(shape))), shape[-1])
        )

    def _lower(self, value: ir.Value) -> str:
        node = value.producer()
        if self.tensors.is_constant(value):
            return self.moved([value], lambda numbers: numbers[0])
        if node is None or not self.on_device(value):
            return self.emit(Input(self.host.output(value), self.columns(value)))
        with self.blaming(node):
            if kind(node) not in self._rules:
                raise NoMatch("there is no kernel for it")
            name = self._rules[kind(node)](self, node, value)
            if self.facts[value].dtype not in REALS:
                raise NoMatch("its result is not of floats")
            return name

    def _runs_on_device(self, node: ir.Node) -> bool:
        if node.domain == DOMAIN or subgraphs(node) or any(each in self._on_device for each in node.inputs):
            return True
        weights = optional(node, _SEEDS[kind(node)]) if kind(node) in _SEEDS else None
        if not self.tensors.is_constant(weights) or self.facts[node.outputs[0]].dtype not in FLOATS:
            return False
        return len(self.facts.shape(weights)) > 1
