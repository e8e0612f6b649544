"""A model's inputs and outputs: their symbolic sizes, and what the rewrite takes for granted about them.

Sizes with one name are equal, as onnxruntime also assumes. Names do not say that a mask covers past and
new tokens, so that is added here. Each assumption becomes an Agreement, which the session checks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgeattn.graph.facts import PAST, Fact, Facts
from edgeattn.graph.nodes import FLOATS, attribute, behind, kind
from edgeattn.graph.sizes import Size, symbol
from edgeattn.program.manifest import ATTENTION_MASK, INPUT_IDS, POSITION_IDS, Agreement, Port

TOKENS = "<tokens>"
_PAST_INPUTS = {"Attention": (4, 5), "ms.MultiHeadAttention": (6, 7), "ms.Attention": (4,)}


class Ports:
    """With `one_row`, the model is fed as a Decoder feeds it: one row of tokens, and no padding."""

    def __init__(self, facts: Facts, *, one_row: bool) -> None:
        self.facts = facts
        graph = facts.source.model.graph
        fed = [each for each in graph.inputs if not each.is_initializer()]
        self.inputs = {each.name: each for each in fed if each.name}
        self.described = tuple(map(_describe, fed)), tuple(map(_describe, graph.outputs))
        self.agreements: list[Agreement] = []
        self.ids = self.inputs.get(INPUT_IDS) or self.inputs.get("inputs_embeds")
        self._growing = {each: scope for each in fed if (scope := _grows_in(each))}

        for value in sorted(graph.inputs, key=self._is_past):
            if (
                isinstance(value.type, ir.TensorType)
                and value.shape is not None
                and facts.tensor(value) is None
            ):
                sizes = (self._size(value, axis, one_row) for axis in range(len(value.shape)))
                facts.known[value] = Fact(value.dtype, tuple(sizes))
        if one_row or graph in self._growing.values():
            self._widen_mask(with_past=any(map(self._is_past, fed)), when=None)

    @contextmanager
    def inside(self, node: ir.Node, graph: ir.Graph) -> Iterator[None]:
        """A merged decoder is an If on an input, between a branch with a past and one that ignores it."""
        mask, switch = self.inputs.get(ATTENTION_MASK), node.inputs[0] if kind(node) == "If" else None
        if (
            mask is None
            or switch is None
            or not switch.name
            or switch.name not in self.inputs
            or not self._growing
        ):
            yield
            return
        outside = self.facts[mask]
        when = (switch.name, graph is attribute(node, "then_branch"))
        self._widen_mask(with_past=graph in self._growing.values(), when=when)
        yield
        self.facts.known[mask] = outside

    def _is_past(self, value: ir.Value) -> bool:
        return value in self._growing or (str(value.name).startswith("past") and len(value.shape or ()) > 2)

    def _size(self, value: ir.Value, axis: int, one_row: bool) -> Size:
        assert value.shape is not None
        declared, rank = value.shape[axis], len(value.shape)
        if isinstance(declared, int) and declared >= 0:
            return declared
        name = (_is_checked(value) and getattr(declared, "value", None)) or f"{value.name}[{axis}]"
        batch = rank == 5 or (value.name, rank) == (POSITION_IDS, 3)  # behind keys and values, or three rows
        if one_row and axis == batch:
            return 1
        if self._is_past(value) and axis == rank - 2:
            name = PAST if one_row or value in self._growing else f"{name} of {PAST}"
        elif value.name == ATTENTION_MASK and axis == 1 and any(map(self._is_past, self.inputs.values())):
            name = f"{value.name}[{axis}]"
        elif one_row and axis == batch + 1 and (value is self.ids or value.name == POSITION_IDS):
            name = TOKENS
        size = self.facts.new_size(value, axis, name)
        first, first_axis = self.facts.origins[name]
        if (first, first_axis) != (value, axis):
            self.agreements.append(Agreement((str(value.name), axis), ((str(first.name), first_axis),)))
        return size

    def _widen_mask(self, *, with_past: bool, when: tuple[str, bool] | None) -> None:
        mask = self.inputs.get(ATTENTION_MASK)
        fact, ids = self.facts[mask], self.facts[self.ids].shape or ()
        if mask is None or self.ids is None or len(fact.shape or ()) != 2 or len(ids) < 2:
            return
        if with_past and PAST not in self.facts.origins:
            return
        parts = [self.facts.origins[PAST], (self.ids, 1)] if with_past else [(self.ids, 1)]
        width = ids[1] + (symbol(PAST) if with_past else 0)
        self.facts.known[mask] = replace(fact, shape=(self.facts.shape(mask)[0], width))
        agreement = Agreement((ATTENTION_MASK, 1), tuple((str(each.name), n) for each, n in parts), when)
        if agreement not in self.agreements:
            self.agreements.append(agreement)


def input_behind(facts: Facts, value: ir.Value | None) -> ir.Value | None:
    """The model's input that `value` is, in this type or another."""
    value = behind(value, "Cast", "Identity")
    if value is None or not value.is_graph_input() or value.is_initializer():
        return None
    return value if value.graph is facts.source.model.graph else None


def output_ahead(value: ir.Value) -> ir.Value | None:
    """The output of `value`'s own graph that is `value`, in this type or another."""
    if value.is_graph_output():
        return value
    copies = [each.outputs[0] for each in value.consumers() if kind(each) in ("Cast", "Identity")]
    return next((each for each in copies if each.is_graph_output() and not each.uses()), None)


def _is_checked(value: ir.Value) -> bool:
    """Whether the session always has this input as an array. Nothing may be assumed of any other."""
    if value.dtype is None or value.is_initializer():
        return False
    return value.dtype in (ir.DataType.BOOL, *FLOATS) or np.issubdtype(value.dtype.numpy(), np.number)


def _grows_in(value: ir.Value) -> ir.Graph | None:
    """The graph in which this input, with the step's tokens after it, becomes an output."""
    if len(value.shape or ()) < 4:
        return None
    for node, index in (use for each in _copies(value) for use in each.uses()):
        joined = kind(node) == "Concat" and index == 0 and attribute(node, "axis") in (2, -2)
        kept = joined and any(each.is_graph_output() for each in _copies(node.outputs[0]))
        if kept or index in _PAST_INPUTS.get(kind(node), ()):
            return node.graph
    return None


def _copies(value: ir.Value) -> list[ir.Value]:
    """`value`, and what only Cast and Identity make of it."""
    copies = [value]
    for each in copies:
        copies += [node.outputs[0] for node in each.consumers() if kind(node) in ("Cast", "Identity")]
    return copies


def _describe(value: ir.Value) -> Port:
    sizes = None if value.shape is None else tuple(n if isinstance(n, int) else n.value for n in value.shape)
    return Port(str(value.name), _spell(value.type), sizes)


def _spell(kind: ir.TypeProtocol | ir.DataType | None) -> str:
    if kind is None or isinstance(kind, ir.DataType):
        return "" if kind is None else kind.name.lower()
    name = {ir.SequenceType: "seq", ir.OptionalType: "optional"}.get(type(kind), "tensor")  # type: ignore[arg-type]
    return f"{name}({_spell(kind.elem_type)})"
