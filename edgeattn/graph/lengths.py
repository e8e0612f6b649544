"""How a decoder's RoPE depends on the length of the sequence, which a slice of a prompt does not show.

    If(mask's width > N, long tables, short tables)           longrope, from genai's builder
    positions + N * (max(positions) >= N), in one table       the same, for providers that have no If
    Where(max(positions) + 1 > N, long, short frequencies)    longrope, from torch
    frequencies(Max(length, N))                               dynamic NTK

The first three switch once. The last turns every token by new angles at each length above N, so no cached key
would stay right, and the context ends at N.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from edgeattn.errors import Unsupported
from edgeattn.graph import tidy
from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import INTEGERS, PAST, Facts
from edgeattn.graph.nodes import RESHAPES, attribute, behind, kind, label, optional
from edgeattn.graph.ports import TOKENS
from edgeattn.graph.sizes import Poly, Size, symbol, symbols_of
from edgeattn.program import manifest as names

# Whether each is true when its first input is the larger, and when both are equal.
_ORDERINGS = {
    "Greater": (True, False),
    "GreaterOrEqual": (True, True),
    "Less": (False, False),
    "LessOrEqual": (False, True),
}
# The inputs of each op that are angles, or tables of them with the rows to take.
_ANGLES = {
    "Cos": slice(0, 1),
    "Sin": slice(0, 1),
    "RotaryEmbedding": slice(1, 4),
    "ms.RotaryEmbedding": slice(1, 4),
    "ms.GroupQueryAttention": slice(7, 10),
    f"{names.DOMAIN}.{names.OP}": slice(6, 8),
}
_COPIES = ("Cast", "CastLike", "Expand", "Identity", *RESHAPES)


class LengthLimits(NamedTuple):
    switch: int | None
    """A longer sequence has other angles."""
    limit: int | None
    """A longer sequence has other angles again, which a cache cannot follow."""


class _Switch(NamedTuple):
    length: int
    true_above: bool


def feed_length(builder: Builder) -> LengthLimits:
    """Make the graph compare the input LENGTH, so that it picks the same RoPE for every slice of a prompt."""
    tidy.remove_dead(builder.graph)
    nodes = builder.graph.all_nodes()
    angles = [value for node in nodes for value in node.inputs[_ANGLES.get(kind(node), slice(0))]]
    before = _nodes_before(builder.facts, angles)
    switches = {node.outputs[0]: found for node in before if (found := _feed_comparison(builder, node))}
    lengths = sorted({each.length for each in switches.values()})
    limits = [*lengths[1:], *_limits(builder.facts, angles, switches)]
    tidy.remove_dead(builder.graph)
    return LengthLimits(min(lengths, default=None), min(limits, default=None))


def _nodes_before(facts: Facts, angles: list[ir.Value | None]) -> list[ir.Node]:
    made: dict[ir.Value, ir.Node] = {}
    pending = list(angles)
    while pending:
        value = pending.pop()
        if value is not None and value not in made and (node := value.producer()):
            made[value] = node
            pending += [source for source, _ in _sources(facts, value, node, {})]
    return list(made.values())


def _feed_comparison(builder: Builder, node: ir.Node) -> _Switch | None:
    facts = builder.facts
    if kind(node) not in _ORDERINGS:
        return None
    for index, value in enumerate(node.inputs):
        excess, bound = _excess(facts, value), facts.number(node.inputs[1 - index])
        if excess is None or bound is None or not 1 < bound - excess < math.inf:
            continue
        true_if_first_is_larger, true_if_equal = _ORDERINGS[kind(node)]
        true_above = true_if_first_is_larger == (index == 0)
        last = math.ceil(bound - excess) - 1 if true_if_equal == true_above else math.floor(bound - excess)
        length = builder.input(names.LENGTH, ())
        if excess:
            length = builder.op("Add", length, builder.constant(excess))
        length = builder.cast(builder.reshape(length, facts.shape(value)), facts[value].dtype)
        node.replace_input_with(index, length)
        return _Switch(last, true_above)
    return None


def _excess(facts: Facts, value: ir.Value | None) -> int | None:
    """What is added to the sequence's length to give `value`, if it is one number that is made so."""
    if not _is_single(facts, value):
        return None
    largest = _largest(facts, value)
    excess = None if largest is None else largest - _length(facts)
    return excess if isinstance(excess, int) else None


def _length(facts: Facts) -> Size:
    return symbol(TOKENS) + (symbol(PAST) if PAST in facts.origins else 0)


def _largest(facts: Facts, value: ir.Value | None) -> Size | None:
    """The largest element of a size, of positions, or of a sum of these."""
    value = behind(value, "ReduceMax", *_COPIES)
    contents, node = facts[value].contents, value.producer() if value else None
    if contents is not None and contents.size == 1 and isinstance(contents.item(), Poly):
        return contents.item()  # type: ignore[no-any-return]
    if (number := facts.number(value)) is not None:
        return int(number) if number.is_integer() else None
    if node is None:
        return _length(facts) - 1 if value and value.name in (names.POSITION_IDS, names.POSITIONS) else None
    if kind(node) == "Range" and facts.number(node.inputs[2]) == 1:
        end = _largest(facts, node.inputs[1])
        return None if end is None else end - 1
    if kind(node) in ("ReduceSum", "CumSum") and (mask := behind(node.inputs[0], "Cast")):
        return _length(facts) if mask.name == names.ATTENTION_MASK else None
    if kind(node) in ("Add", "Sub") and _is_single(facts, node.inputs[1]):
        a, b = (_largest(facts, each) for each in node.inputs)
        return None if a is None or b is None else a + b if kind(node) == "Add" else a - b
    return None


def _limits(facts: Facts, angles: list[ir.Value | None], switches: dict[ir.Value, _Switch]) -> Iterator[int]:
    """For each way in which the length itself enters the angles, the longest sequence that it leaves alone.

    Whole numbers that are added to positions only say where a slice starts. So the length counts once it has
    passed through a single float or a comparison, which `counts` notes.
    """
    pending: list[tuple[ir.Value | None, int | None, bool]] = [(each, None, False) for each in angles]
    seen = set()
    while pending:
        value, limit, counts = state = pending.pop()
        if state in seen or value is None or value in switches or (node := value.producer()) is None:
            continue
        seen.add(state)
        if not _measures_sequence(facts, value, node):
            counts |= _is_single(facts, value) and facts[value].dtype not in INTEGERS
            for source, idle in _sources(facts, value, node, switches):
                pending.append((source, max(limit or 0, idle or 0) or None, counts))
        elif counts and limit is None:
            raise Unsupported(
                f"the angles of RoPE in {facts.source.name} change with the sequence's length at "
                f"{label(node)!r}, so no cached key would stay right: export it with fixed angles"
            )
        elif counts and limit:
            yield limit


def _measures_sequence(facts: Facts, value: ir.Value, node: ir.Node) -> bool:
    if not _is_single(facts, value):
        return False
    if kind(node).startswith("Reduce"):
        sizes = facts[node.inputs[0]].shape or ()
    else:
        sizes = tuple(facts.sizes(value)) if facts[value].contents is not None else ()
    return any(TOKENS in symbols_of(size) for size in sizes if size is not None)


def _sources(
    facts: Facts, value: ir.Value, node: ir.Node, switches: dict[ir.Value, _Switch]
) -> list[tuple[ir.Value | None, int | None]]:
    """What `value` takes its elements from, each with the length up to which it is known to play no part."""
    op = kind(node)
    if op in ("ConstantOfShape", "Equal", "Range", "Shape"):
        return []
    if op in ("Slice", "Tile", *_COPIES):
        return [(node.inputs[0], None)]
    if op in ("If", "Where"):
        choices = node.inputs[1:] or [
            attribute(node, name).outputs[value.index()] for name in ("then_branch", "else_branch")
        ]
        if switch := switches.get(behind(node.inputs[0], *_COPIES)):  # type: ignore[arg-type]
            long, short = choices[:: 1 if switch.true_above else -1]
            return [(long, switch.length), (short, None)]
        return [(each, None) for each in (node.inputs[0], *choices)]
    if op in ("Clip", "Max") and not any(node.inputs[2:]):
        for length, floor in ((0, 1), (1, 0)):
            excess, least = _excess(facts, optional(node, length)), facts.number(optional(node, floor))
            if excess is not None and least is not None and 1 < least - excess < math.inf:
                return [(node.inputs[length], math.floor(least - excess))]
    return [(each, None) for each in node.inputs]


def _is_single(facts: Facts, value: ir.Value | None) -> bool:
    shape = facts[value].shape
    return shape is not None and set(shape) <= {1}
