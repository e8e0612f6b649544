"""Move RoPE into the fused node, where queries and keys are both turned by the same angles just before it.

    RotaryEmbedding(x, ...)                       of onnx or of onnxruntime, or
    x * cos + Concat(-x[half:], x[:half]) * sin   where the two halves of cos, and of sin, are equal

The second may cover only the first channels, with a Concat to put the others back.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Facts
from edgeattn.graph.layout import BATCH, CHANNEL, HEAD, TOKEN, View, scaling
from edgeattn.graph.nodes import FLOATS, RESHAPES, attribute, kind, made_by, optional, subgraphs
from edgeattn.graph.schemas import is_on, unknown_part
from edgeattn.graph.shapes import cuts, permutation
from edgeattn.graph.sizes import Size


@dataclass(frozen=True)
class RopeMatch:
    x: ir.Value
    dim: int
    interleaved: bool
    cos: ir.Value
    sin: ir.Value
    positions: ir.Value | None = None
    """With these, `cos` and `sin` are tables to look up."""


def shared(builder: Builder, q: View, k: View) -> tuple[View, View, RopeMatch] | None:
    """q and k before RoPE, and the turn, whose angles are then (batch, tokens, dim / 2)."""
    facts = builder.facts
    of_q, of_k = _turn(facts, q), _turn(facts, k)
    if of_q is None or of_k is None or (of_q.dim, of_q.interleaved) != (of_k.dim, of_k.interleaved):
        return None
    pairs = ((of_q.cos, of_k.cos), (of_q.sin, of_k.sin), (of_q.positions, of_k.positions))
    if q.size(TOKEN) != k.size(TOKEN) or not all(_same(facts, a, b, 4) for a, b in pairs):
        return None

    def rows(angles: ir.Value) -> ir.Value:
        if of_q.positions is not None:
            angles = table_rows(builder, angles, of_q.positions)
        while node := made_by(angles, "Unsqueeze"):
            if facts.shape(node.inputs[0])[-1:] != facts.shape(angles)[-1:]:
                break
            angles = node.inputs[0]  # type: ignore[assignment]
        *lead, width = facts.shape(angles)
        if width != of_q.dim // 2:
            angles = builder.slice(angles, -1, 0, of_q.dim // 2)
        lead = [size for size in lead if size != 1]
        wanted = (q.size(BATCH), q.size(TOKEN), of_q.dim // 2)
        if lead == [size for size in wanted[:2] if size != 1]:
            return angles
        shape = (lead[0] if len(lead) > (wanted[1] != 1) else 1, *wanted[1:])
        return builder.op("Expand", builder.reshape(angles, shape), builder.sizes(wanted))

    turn = replace(of_q, cos=rows(of_q.cos), sin=rows(of_q.sin), positions=None)
    return replace(q, value=of_q.x), replace(k, value=of_k.x), turn


def table_rows(builder: Builder, table: ir.Value, positions: ir.Value) -> ir.Value:
    """Long-context models choose their table with an If, which would copy all of it at every step."""
    if choice := made_by(table, "If"):
        tensors = [builder.facts.tensor(branch.outputs[table.index() or 0]) for branch in subgraphs(choice)]
        if found := [each for each in tensors if each is not None and None not in tensors]:
            longest, rows = max(each.shape.numpy()[0] for each in found), {}
            for name, tensor in zip(choice.attributes, found, strict=True):
                last = tensor.shape.numpy()[0] - 1
                within = (
                    positions if last + 1 == longest else builder.op("Min", positions, builder.constant(last))
                )
                rows[name] = builder.op("Gather", builder.tensor(tensor), within)
            return builder.op("Where", choice.inputs[0], rows["then_branch"], rows["else_branch"])
    return builder.op("Gather", table, positions)


def switches(facts: Facts, angles: ir.Value) -> bool:
    """Whether a choice between tables or frequencies lies shortly before these angles."""
    front = {angles.producer()}
    for _ in range(16):
        nodes = [node for node in front if node is not None and kind(node) != "Shape"]
        if any(kind(node) in ("If", "Where") and facts[node.outputs[0]].dtype in FLOATS for node in nodes):
            return True
        front = {each for node in nodes for each in node.predecessors()}
    return False


def _turn(facts: Facts, view: View) -> RopeMatch | None:
    cast = made_by(view.value, "Cast")  # a graph of float16 may turn in float32
    if node := made_by(cast.inputs[0] if cast else view.value, "RotaryEmbedding", "ms.RotaryEmbedding"):
        return None if unknown_part(node) else _of_op(facts, node, view)
    if view.axis_labels()[-1] != CHANNEL:
        return None
    turned, rest = view.value, None
    if (join := made_by(turned, "Concat")) and len(join.inputs) == 2 and _is_last(facts, join):
        turned, rest = join.inputs  # type: ignore[assignment]
    turn = _spelled_out(facts, turned)
    if turn is None or not all(_is_per_token(facts, each, view, turn.dim) for each in (turn.cos, turn.sin)):
        return None
    if rest is None:
        return turn
    whole, *span = _channels(facts, turn.x)
    together = span == [0, turn.dim] and _channels(facts, rest) == (whole, turn.dim, view.size(CHANNEL))
    return replace(turn, x=whole) if together and facts.shape(whole) == facts.shape(view.value) else None


def _of_op(facts: Facts, node: ir.Node, view: View) -> RopeMatch | None:
    x, *others = (optional(node, index) for index in range(4))
    cos, sin, positions = others if kind(node) == "RotaryEmbedding" else (*others[1:], others[0])
    dim, pairs = view.size(CHANNEL), facts.shape(cos)[-1]
    if x is None or cos is None or sin is None or not isinstance(pairs, int):
        return None
    if view.has_axes("bhtc"):
        head_dim: Size = dim
    elif view.has_axes(("b", "t", "hc")):
        heads = attribute(node, "num_heads")
        head_dim = 2 * pairs if not heads else dim if heads == view.size(HEAD) else 0
    else:
        return None
    rows = facts.shape(positions) if positions is not None else facts.shape(cos)[:-1]
    plain = attribute(node, "scale", 1) == 1 and not attribute(node, "is_packed_batching")
    if not plain or head_dim != dim or len(rows) != 2 or rows[1] != view.size(TOKEN):
        return None
    if (attribute(node, "rotary_embedding_dim") or dim) != 2 * pairs:
        return None
    return RopeMatch(x, 2 * pairs, is_on(node, "interleaved"), cos, sin, positions)


def _spelled_out(facts: Facts, value: ir.Value) -> RopeMatch | None:
    total = made_by(value, "Add")
    terms = [made_by(each, "Mul") for each in total.inputs] if total else []
    orders = [term.inputs[::step] for term in terms if term for step in (1, -1)]
    for x, cos in orders:
        for swapped, sin in orders:
            join, dim = made_by(swapped, "Concat"), (facts[x].shape or (None,))[-1]
            if not (join and x and cos and sin and isinstance(dim, int) and dim % 2 == 0):
                continue
            negated = made_by(join.inputs[0], "Neg")
            if negated is None or len(join.inputs) != 2 or not _is_last(facts, join):
                continue
            halves = [_channels(facts, each) for each in (negated.inputs[0], join.inputs[1])]
            uses_both = {frozenset((x, cos)), frozenset((swapped, sin))} == {
                frozenset(each) for each in orders
            }
            if (
                uses_both
                and halves == [(x, dim // 2, dim), (x, 0, dim // 2)]
                and facts.shape(x) == facts.shape(value)
            ):
                doubled = _has_equal_halves(facts, cos) and _has_equal_halves(facts, sin)
                return RopeMatch(x, dim, False, cos, sin) if doubled else None
    return None


def _is_last(facts: Facts, node: ir.Node) -> bool:
    return attribute(node, "axis", 0) in (-1, len(facts.shape(node.inputs[0])) - 1)


def _channels(facts: Facts, value: ir.Value | None) -> tuple[ir.Value, Size, Size]:
    """The tensor that `value` is a run of channels of, and where that starts and ends."""
    assert value is not None
    shape = facts.shape(value)
    if node := made_by(value, "Slice"):
        taken = cuts(facts, node)
        if (
            [*taken] == [len(shape) - 1]
            and (cut := taken[len(shape) - 1]).step == 1
            and cut.length is not None
        ):
            return node.inputs[0], cut.start, cut.start + cut.length  # type: ignore[return-value]
    if (node := made_by(value, "Split")) and _is_last(facts, node):
        start = sum(facts.shape(each)[-1] for each in node.outputs[: value.index()])
        return node.inputs[0], start, start + shape[-1]  # type: ignore[return-value]
    return value, 0, shape[-1]


def _has_equal_halves(facts: Facts, value: ir.Value | None) -> bool:
    while (table := facts.array(value)) is None:
        node = value.producer() if value is not None else None
        if node is None or (width := facts.shape(value)[-1:]) == ():
            return False
        rank = len(facts.shape(value))
        axis = rank - 1
        if kind(node) == "Transpose" and (join := made_by(node.inputs[0], "Concat")):
            node, axis = join, permutation(node, rank)[-1]  # onnxruntime's optimiser swaps the two
        if kind(node) == "Concat":
            doubles = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
            return doubles and bool(attribute(node, "axis") % rank == axis)
        value = scaled[0] if (scaled := scaling(facts, node)) else optional(node, 0)
        keeps: dict[str, Callable[[ir.Node], bool]] = {
            "Slice": lambda node: len(facts.shape(node.inputs[0])) - 1 not in cuts(facts, node),
            "Gather": lambda node: not _is_last(facts, node),
        }
        harmless = kind(node) in ("Cast", "Cos", "Sin", "Expand", *RESHAPES) or scaled is not None
        if facts.shape(value)[-1:] != width or not (
            harmless or (kind(node) in keeps and keeps[kind(node)](node))
        ):
            return False
    return table.ndim > 0 and np.array_equal(table, np.roll(table, table.shape[-1] // 2, axis=-1))


def _is_per_token(facts: Facts, angles: ir.Value, view: View, dim: int) -> bool:
    """Whether there is one row for each token, which all heads share."""
    shape, labels = facts.shape(angles), view.axis_labels()
    if len(shape) > len(labels) or shape[-1] != dim:
        return False
    columns = zip(labels[::-1], shape[::-1], view.shape[::-1], strict=False)
    varying = [(label, size == full) for label, size, full in columns if size != 1][:0:-1]
    tokens = [(TOKEN, True)] * (view.size(TOKEN) != 1)
    return varying in (tokens, [(BATCH, True), *tokens], [(BATCH, False), *tokens])


def _same(facts: Facts, a: ir.Value | None, b: ir.Value | None, depth: int) -> bool:
    """Exporters often compute the same angles once for queries and once for keys."""
    if a is b or a is None or b is None:
        return a is b
    if facts[a].contents is not None and facts[b].contents is not None:
        return facts[a].dtype == facts[b].dtype and np.array_equal(facts[a].contents, facts[b].contents)  # type: ignore[arg-type]
    first, second = a.producer(), b.producer()
    if (
        not depth
        or first is None
        or second is None
        or kind(first) != kind(second)
        or kind(first) == "Constant"
    ):
        return False
    settings = [{name: each.value for name, each in node.attributes.items()} for node in (first, second)]
    if settings[0] != settings[1] or a.index() != b.index() or len(first.inputs) != len(second.inputs):
        return False
    return all(_same(facts, *pair, depth - 1) for pair in zip(first.inputs, second.inputs, strict=True))
