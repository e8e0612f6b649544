"""Follow a tensor through the ops that only move its elements, and say where each of its axes went.

A layout names what each axis counts. Keys whose heads are about to be repeated twice, for instance:

    (batch, 2, 2, keys, 16)      [[BATCH], [HEAD in twos], [HEAD], [TOKEN], [CHANNEL]]

Going back through the Expand drops the third axis, which leaves HEAD in twos: grouped heads. Had the
heads been tiled instead, what is left would be HEAD in ones but too few of them, which is no valid layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Facts, Shape
from edgeattn.graph.nodes import FLOATS, RESHAPES, NoMatch, attribute, kind, only_reader
from edgeattn.graph.shapes import permutation
from edgeattn.graph.sizes import Size, divide, product

BATCH, HEAD, TOKEN, CHANNEL = "b", "h", "t", "c"
BY_HEAD, BY_TOKEN = "bhtc", "bthc"


class Factor(NamedTuple):
    label: str
    size: Size
    unit: Size = 1
    """One step along this factor is so many of what `label` counts."""


Layout: TypeAlias = tuple[tuple[Factor, ...], ...]
"""The factors of each axis, the slowest first. None has size 1."""


@dataclass(frozen=True)
class View:
    """A value that, times `scale`, is an operand of attention."""

    value: ir.Value
    layout: Layout
    scale: float = 1.0

    @classmethod
    def of(
        cls,
        facts: Facts,
        value: ir.Value,
        labels: str,
        sizes: Sequence[Size] | None = None,
        *,
        shape: Shape | None = None,
    ) -> "View":
        """A value whose elements lie in the order of `labels`, with one axis each unless `sizes` differ."""
        shape = shape or facts.shape(value)
        layout = regroup(tuple((Factor(*pair),) for pair in zip(labels, sizes or shape, strict=True)), shape)
        if layout is None:
            raise NoMatch(f"{value.name!r} does not divide into its heads")
        return cls(value, layout)

    @property
    def factors(self) -> list[Factor]:
        return _merged([factor for axis in self.layout for factor in axis])

    @property
    def shape(self) -> Shape:
        return tuple(product(factor.size for factor in axis) for axis in self.layout)

    def size(self, label: str) -> Size:
        return product(factor.size for factor in self.factors if factor.label == label)

    def axis_labels(self) -> list[str]:
        return ["".join(factor.label for factor in axis) for axis in self.layout]

    def has_axes(self, labels: Sequence[str]) -> bool:
        """Whether the axes count just these, in this order. A label of size 1 is nowhere."""
        present = {factor.label for factor in self.factors}
        return self.axis_labels() == ["".join(each for each in axis if each in present) for axis in labels]

    def in_order(self, labels: str) -> bool:
        order = [labels.index(factor.label) for factor in self.factors]
        return order == sorted(order)

    def stands_for(self, full: "View", *, grouped: bool) -> bool:
        """Whether each label is in one piece, and whole but for a group's repeats of a head."""
        factors = self.factors
        if len({factor.label for factor in factors}) < len(factors):
            return False
        for label in BY_HEAD:
            own = next((each for each in factors if each.label == label), None)
            reach = [each.size * each.unit for each in full.factors if each.label == label] or [1]
            if label == HEAD and grouped:
                if own is not None and own.size * own.unit not in reach:
                    return False
            elif self.size(label) != full.size(label):
                return False
        return True


def regroup(layout: Layout, shape: Shape | None) -> Layout | None:
    """The layout after a Reshape to `shape`, if that cuts between factors or splits one evenly."""
    if shape is None:
        return None
    pending = _merged([factor for axis in layout for factor in axis])[::-1]
    axes = []
    for size in shape:
        axis: list[Factor] = []
        while size != 1:
            if not pending:
                return None
            factor = pending.pop()
            if (rest := divide(size, factor.size)) is None:
                if (inner := divide(factor.size, size)) is None:
                    return None
                pending.append(factor._replace(size=inner))
                factor, rest = Factor(factor.label, size, factor.unit * inner), 1
            axis.append(factor)
            size = rest
        axes.append(tuple(axis))
    return None if pending else tuple(axes)


def _merged(factors: Sequence[Factor]) -> list[Factor]:
    merged: list[Factor] = []
    for factor in factors:
        if merged and merged[-1].label == factor.label and merged[-1].unit == factor.size * factor.unit:
            merged[-1] = factor._replace(size=merged[-1].size * factor.size)
        elif factor.size != 1:
            merged.append(factor)
    return merged


def scaling(facts: Facts, node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """The input of a node that multiplies by a constant, and the constant."""
    if node is None or kind(node) not in ("Mul", "Div"):
        return None
    for x, by in (node.inputs, node.inputs[::-1])[: 2 if kind(node) == "Mul" else 1]:
        number = facts.number(by)
        if x is not None and number and len(facts[x].shape or ()) >= len(facts.shape(by)):
            return x, number if kind(node) == "Mul" else 1 / number
    return None


def sources(facts: Facts, view: View, *, exact: bool) -> Iterator[View]:
    """`view`, then what it was made from, and so on. Unless `exact`, also before scales and repeats."""
    step: View | None = view
    while step is not None:
        yield step
        step = _before(facts, step, exact)


def _before(facts: Facts, view: View, exact: bool) -> View | None:
    node = view.value.producer()
    if node is None or not node.inputs or (source := node.inputs[0]) is None:
        return None
    op, before, layout = kind(node), facts[source], None
    if op == "Identity" or (op == "Cast" and before.dtype in FLOATS):
        layout = view.layout
    elif op in RESHAPES:
        layout = regroup(view.layout, before.shape)
    elif op == "Transpose":
        layout = tuple(view.layout[axis] for axis in np.argsort(permutation(node, len(view.layout))))
    elif exact or before.shape is None:
        return None
    elif scaled := scaling(facts, node):
        return View(scaled[0], view.layout, view.scale * scaled[1])
    elif op in ("Expand", "Tile"):
        layout = _without_repeats(view, before.shape)
    elif op == "Gather":
        layout = _without_gathered_repeats(facts, node, view)
    return None if layout is None else replace(view, value=source, layout=layout)


def _without_repeats(view: View, shape: Shape) -> Layout | None:
    """Expand and Tile both put their copies of an axis one after another."""
    added = len(view.layout) - len(shape)
    axes = []
    for axis, size, full in zip(view.layout[added:], shape, view.shape[added:], strict=True):
        copies = divide(full, size)
        if copies is None or (parts := regroup((axis,), (copies, size))) is None:
            return None
        axes.append(parts[1])
    return tuple(axes)


def _without_gathered_repeats(facts: Facts, node: ir.Node, view: View) -> Layout | None:
    """repeat_interleave, as a Gather of [0, 0, 1, 1]."""
    axis, indices = attribute(node, "axis", 0), facts.array(node.inputs[1])
    size = facts.shape(node.inputs[0])[axis]
    if indices is None or indices.ndim != 1 or not isinstance(size, int) or not 0 < size <= len(indices):
        return None
    if not np.array_equal(indices, np.arange(size).repeat(len(indices) // size)):
        return None
    layout = list(view.layout)
    if (parts := regroup((layout[axis],), (size, len(indices) // size))) is None:
        return None
    layout[axis] = parts[0]
    return tuple(layout)


def after(facts: Facts, view: View, node: ir.Node) -> View | None:
    """`view` as the output of `node`, which reads it."""
    op, result, layout = kind(node), node.outputs[0], None
    if op == "Identity" or (op == "Cast" and facts[result].dtype in FLOATS):
        layout = view.layout
    elif op in RESHAPES:
        layout = regroup(view.layout, facts[result].shape)
    elif op == "Transpose":
        layout = tuple(view.layout[axis] for axis in permutation(node, len(view.layout)))
    return None if layout is None else replace(view, value=result, layout=layout)


def results(facts: Facts, view: View) -> Iterator[View]:
    """`view`, then what is made of it for as long as nothing else reads it."""
    step: View | None = view
    while step is not None:
        yield step
        reader = only_reader(step.value)
        step = None if reader is None else after(facts, step, reader)


def by_token(builder: Builder, view: View) -> ir.Value:
    """As the fused node takes it: (batch, tokens, heads * dim) or (batch, tokens, heads, dim)."""
    batch, tokens, heads, dim = sizes = tuple(map(view.size, BY_TOKEN))
    if not view.in_order(BY_TOKEN):
        order = _order(view)
        value = builder.reshape(view.value, [view.size(label) for label in order], view.shape)
        return builder.transpose(value, [order.index(label) for label in BY_TOKEN])
    return (
        view.value
        if view.shape == sizes
        else builder.reshape(view.value, (batch, tokens, heads * dim), view.shape)
    )


def from_by_token(builder: Builder, value: ir.Value, view: View) -> ir.Value:
    """The inverse of `by_token`."""
    if not view.in_order(BY_TOKEN):
        value = builder.reshape(value, [view.size(label) for label in BY_TOKEN])
        value = builder.transpose(value, [BY_TOKEN.index(label) for label in _order(view)])
    return builder.reshape(value, view.shape)


def _order(view: View) -> list[str]:
    order = [factor.label for factor in view.factors]
    return [label for label in BY_HEAD if label not in order] + order
