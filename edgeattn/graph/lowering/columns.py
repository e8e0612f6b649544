"""Take some of an op's columns, or put several ops' side by side."""

import itertools
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from edgeattn.graph.lowering.walk import Walk
from edgeattn.graph.nodes import NoMatch, kind, required
from edgeattn.graph.shapes import cuts
from edgeattn.graph.sizes import product
from edgeattn.program.ops import Join

Part = tuple[str, int, int]


def are_cut(walk: Walk, data: ir.Value | None, axis: int) -> bool:
    """Whether this axis lies within a row: it is the last, or counts heads."""
    shape = walk.facts.shape(data)
    if axis == len(shape) - 1:
        return True
    if not isinstance(size := product(shape[axis:]), int) or walk.tensors.is_constant(data):
        return False
    width = walk.widths[walk.rows(data)]
    return width != shape[-1] and not width % size


def taken(walk: Walk, node: ir.Node, value: ir.Value, x: str, axis: int, size: int, inner: int = 1) -> str:
    """What a Split, Slice or Gather takes of `x`, along an axis of `size` entries of `inner` columns each."""
    starts = range(0, walk.widths[x], size * inner)
    entries = _entries(walk, node, value, axis, size)
    return _join(walk, ((x, at + each * inner, at + (each + 1) * inner) for at in starts for each in entries))


def side_by_side(walk: Walk, names: Sequence[str]) -> str:
    """Columns that were cut from one op go back together without a copy."""
    parts: list[Part] = []
    for name in names:
        op = walk.ops[name]
        parts += op.parts if isinstance(op, Join) else [(name, 0, walk.widths[name])]
    return _join(walk, parts)


def _entries(walk: Walk, node: ir.Node, value: ir.Value, axis: int, size: int) -> Sequence[int]:
    facts = walk.facts
    if kind(node) == "Gather":
        indices = facts.array(required(node, 1))
        if indices is None or axis == len(facts.shape(node.inputs[0])) - 1:
            raise NoMatch("it reorders the last axis")
        return [range(size)[each] for each in indices.flat]
    if kind(node) == "Split":
        before = itertools.takewhile(lambda each: each is not value, node.outputs)
        first = sum(facts.shape(each)[axis] for each in before)
    else:
        first, _, step = cuts(facts, node)[axis]
        if step != 1:
            raise NoMatch("it takes columns in steps")
    return range(size)[first : first + facts.shape(value)[axis]]  # type: ignore[index]


def _join(walk: Walk, parts: Iterable[Part]) -> str:
    runs: list[Part] = []
    for source, first, end in parts:
        if runs and runs[-1][::2] == (source, first):
            first = runs.pop()[1]
        runs.append((source, first, end))
    source = runs[0][0]
    return source if runs == [(source, 0, walk.widths[source])] else walk.emit(Join(tuple(runs)))
