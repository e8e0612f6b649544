"""Find where a decoder counts its tokens' positions itself, and give it the input POSITIONS there.

    Range(past, past + tokens)                         most models
    Range(0, tokens) + past                            BioGPT
    (CumSum(mask) * mask - 1)[:, past:]                OPT
    Where(mask == 0, 1, CumSum(mask) - 1)[:, past:]    a wrapper that pads as `generate` does

A decoder's row has no padding, so its mask is all ones, and each value above is a `Ramp`. A graph that takes
POSITIONS can have several sequences in one row, and its host graph can become `Feeds`.
"""

from typing import NamedTuple

import onnx_ir as ir

from edgeattn.graph import tidy
from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import INTEGERS, PAST, Facts
from edgeattn.graph.nodes import RESHAPES, attribute, kind, optional
from edgeattn.graph.ports import TOKENS
from edgeattn.graph.sizes import Poly, Size, at_least, symbol
from edgeattn.graph.source import read
from edgeattn.program import manifest as names

_COUNTING = (*INTEGERS, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_EXACT = 2**24  # those types hold every whole number below this


class Ramp(NamedTuple):
    """first, first + step, first + 2 * step, ... in a value of which at most one axis is longer than 1."""

    first: Size
    step: int = 0


def feed_positions(builder: Builder) -> None:
    facts, graph, tokens = builder.facts, builder.graph, symbol(TOKENS)
    past = symbol(PAST) if PAST in facts.origins else 0
    ramps = {each: Ramp(1) for each in graph.inputs if each.name == names.ATTENTION_MASK}
    for node in list(graph):
        value = node.outputs[0]
        shape, dtype = facts[value].shape, facts[value].dtype
        if shape is None or len(sizes := [size for size in shape if size != 1]) > 1:
            continue
        ramp = _follow(facts, node, [ramps.get(each) or _number(facts, each) for each in node.inputs if each])
        if ramp is None or not (dtype in _COUNTING or ramp in (Ramp(0), Ramp(1))):
            continue
        offset = ramp.first - past
        if (
            sizes == [tokens]
            and ramp.step == 1
            and isinstance(offset, int)
            and (dtype in INTEGERS or not offset)
        ):
            positions = builder.reshape(builder.input(names.POSITIONS, (1, tokens)), shape)
            if offset:
                positions = builder.op("Add", positions, builder.constant(offset))
            value = builder.cast(positions, dtype)
            node.outputs[0].replace_all_uses_with(value)
            if not offset and dtype in INTEGERS:
                continue
        ramps[value] = ramp  # a later node may give the positions more plainly
    tidy.remove_dead(graph)


def _number(facts: Facts, value: ir.Value) -> Ramp | None:
    """One whole number or size that is known before the graph runs."""
    contents = facts[value].contents
    if contents is not None and contents.size == 1 and isinstance(contents.item(), Poly):
        return Ramp(contents.item())
    number = facts.number(value)
    return Ramp(int(number)) if number is not None and abs(number) < _EXACT and number.is_integer() else None


def _follow(facts: Facts, node: ir.Node, inputs: list[Ramp | None]) -> Ramp | None:
    """What `node` gives, if it is a ramp for certain."""
    op = kind(node)
    match op, inputs:
        case "Range", [Ramp(first, 0), _, Ramp(int(step), 0)]:
            return Ramp(first, step)
        case "ConstantOfShape", _:
            filler = attribute(node, "value")
            return Ramp(1) if filler is not None and read(filler, facts.source.folder).item() == 1 else None
        case "CumSum", [Ramp(int(each), 0), Ramp(int(axis), 0)] if _runs_along(facts, node.inputs[0], axis):
            plain = not attribute(node, "exclusive") and not attribute(node, "reverse")
            return Ramp(each, each) if plain else None
        case "Add", [Ramp() as a, Ramp() as b] if _keeps_steps(facts, node, inputs):
            return Ramp(a.first + b.first, a.step + b.step)
        case "Sub", [Ramp() as a, Ramp() as b] if _keeps_steps(facts, node, inputs):
            return Ramp(a.first - b.first, a.step - b.step)
        case "Equal", [Ramp(int(a_number), 0), Ramp(int(b_number), 0)]:
            return Ramp(int(a_number == b_number))
        case "Not", [Ramp(int(truth), 0)]:
            return Ramp(1 - truth)
        case "Where", [Ramp(int(truth), 0), yes, no] if _keeps_steps(facts, node, inputs):
            return yes if truth else no
        case ("Mul", [Ramp(1, 0), other] | [other, Ramp(1, 0)]) if _keeps_steps(facts, node, inputs):
            return other
        case (("Clip" | "Max"), [Ramp(first, step) as ramp, Ramp(floor, 0)]) if optional(node, 1):
            return (
                ramp if step >= 0 and at_least(first, floor) and _keeps_steps(facts, node, inputs) else None
            )
        case "Slice", [Ramp() as ramp, Ramp(start, 0), _, Ramp(int(axis), 0), *steps] if steps in (
            [],
            [Ramp(1)],
        ):
            return _slice(facts, node, ramp, start, axis)
        case "Expand", [ramp, _] if _keeps_steps(facts, node, [ramp]):
            return ramp
        case _, [ramp, *_] if op in ("Cast", "CastLike", "Identity", *RESHAPES):
            return ramp
    return None


def _slice(facts: Facts, node: ir.Node, ramp: Ramp, start: Size, axis: int) -> Ramp | None:
    if optional(node, 3) is None or not _runs_along(facts, node.inputs[0], axis):
        return None
    count = facts.shape(node.inputs[0])[axis]
    if at_least(-start, 1) or start == -symbol(TOKENS):
        start += count
    return Ramp(ramp.first + start * ramp.step, ramp.step) if at_least(start, 0) else None


def _runs_along(facts: Facts, value: ir.Value | None, axis: int) -> bool:
    shape = facts[value].shape or ()
    return -len(shape) <= axis < len(shape) and shape[axis] != 1


def _keeps_steps(facts: Facts, node: ir.Node, inputs: list[Ramp | None]) -> bool:
    """Whether no input that rises or falls may be broadcast, which would repeat its one element."""
    sizes = set(facts.shape(node.outputs[0])) - {1}
    rising = [value for value, ramp in zip(node.inputs, inputs, strict=False) if ramp and ramp.step]
    return all(set(facts.shape(each)) - {1} == sizes for each in rising)
