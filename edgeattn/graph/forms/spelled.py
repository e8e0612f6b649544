"""Attention written out in plain ops, matched from its Softmax outward.

    q --+
        MatMul -> scale -> [/ cap, Tanh, * cap] -> + masks -> Softmax -> [NaN to 0] -> MatMul -> out
    k --+                                                                     v -------+

Casts and Reshapes may stand anywhere between, scales and masks in any number and order, and the heads may
be folded into the batch. A mask may also be a Where that puts a very low number in place of a score.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgeattn.graph import layout, operands
from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Facts, Shape
from edgeattn.graph.layout import BATCH, CHANNEL, HEAD, TOKEN, Factor, Layout, View
from edgeattn.graph.masks import HIDES
from edgeattn.graph.nodes import FLOATS, RESHAPES, NoMatch, attribute, behind, kind, only_reader, required
from edgeattn.graph.site import Scope, Site
from edgeattn.graph.sizes import Poly, Size, divide, product, terms_of

_KEY = "k"
_MATMULS = ("MatMul", "ms.FusedMatMul")
_QUANTIZED = ("MatMulInteger", "QLinearMatMul", "ms.MatMulIntegerToFloat")
_REPLACES = -1e4  # a score that is set this low is hidden, and so is one that has this added
_NEARBY = 12  # nodes


def match(scope: Scope, softmax: ir.Node) -> Site | None:
    facts = scope.builder.facts
    before = _matmul_near(facts, softmax, lambda node: node.predecessors())
    if before is None:
        return None
    try:
        return _match(scope, softmax, _steps(facts, softmax, before))
    except NoMatch:
        if _matmul_near(facts, softmax, lambda node: node.successors()) is None:
            return None  # a table of similarities, say, that weighs nothing
        raise


def _match(scope: Scope, softmax: ir.Node, steps: list[tuple[ir.Node, ir.Value]]) -> Site:
    builder, facts = scope.builder, scope.builder.facts
    first = steps[0][1].producer()
    assert first is not None
    q, k, scores = _factors(facts, first)
    scale, softcap, capped = attribute(first, "alpha", 1.0), None, False
    masks: list[tuple[ir.Value, float]] = []
    for node, source in steps:
        op, result = kind(node), node.outputs[0]
        if scaled := layout.scaling(facts, node):
            if masks and scaled[1] < 0:
                raise NoMatch("its masked scores change sign")
            masks = [(mask, factor * scaled[1]) for mask, factor in masks]
            scale, softcap = scale * scaled[1], softcap * scaled[1] if capped and softcap else softcap
        elif op == "Tanh":
            if capped or masks:
                raise NoMatch("its scores are capped after the mask")
            softcap, capped = 1.0, True
        elif op in ("Add", "Sub", "Where"):
            masks.append((_mask(builder, node, source, scores), -1.0 if op == "Sub" else 1.0))
        elif op == "Softmax":
            axis = attribute(node, "axis", -1 if facts.opset >= 13 else 1) % len(scores.layout)
            if axis != len(scores.layout) - 1 or scores.layout[axis] != _axis(_KEY, k.size(TOKEN)):
                raise NoMatch("its softmax is not over the keys")
        elif op in RESHAPES and (moved := layout.after(facts, scores, node)) is None:
            raise NoMatch("its scores are reshaped across their axes")
        scores = moved if op in RESHAPES and moved else replace(scores, value=result)

    second, weights = _weighing(facts, scores)
    v, out = _values(facts, second, weights, k)
    added = [mask if by == 1 else _times(builder, mask, by) for mask, by in masks]
    found = operands.Operands(softmax, "spelled out", q, k, v, out, scale, softcap, added)
    return operands.site(scope, found)


def _matmul_near(
    facts: Facts, start: ir.Node, neighbours: Callable[[ir.Node], Iterable[ir.Node]]
) -> ir.Node | None:
    """The nearest matmul of two activations, with no matmul by weights on the way."""
    front, seen = [start], {start}
    for _ in range(_NEARBY):
        front = [each for node in front for each in neighbours(node) if each not in seen][:_NEARBY]
        seen.update(front)
        for node in front:
            is_matmul = kind(node) in (*_MATMULS, *_QUANTIZED, "Einsum") and len(node.inputs) > 1
            if is_matmul and not any(_is_weight(facts, each) for each in node.inputs[:2]):
                return node
        front = [
            node for node in front if "MatMul" not in node.op_type and node.op_type not in ("Gemm", "Shape")
        ]
    return None


def _is_weight(facts: Facts, value: ir.Value | None) -> bool:
    source = behind(value, "Cast", "DequantizeLinear", "Identity", "Transpose", *RESHAPES)
    return facts.tensor(source) is not None


def _steps(facts: Facts, softmax: ir.Node, first: ir.Node) -> list[tuple[ir.Node, ir.Value]]:
    """Each node after the matmul up to the Softmax, with the input by which it takes the scores."""
    if kind(first) in _QUANTIZED:
        raise NoMatch("its queries and keys are multiplied as quantized integers")
    if kind(first) not in _MATMULS:
        raise NoMatch(f"its scores come from {first.op_type}")
    steps: list[tuple[ir.Node, ir.Value]] = []
    value = first.outputs[0]
    while not steps or steps[-1][0] is not softmax:
        if (node := only_reader(value)) is None:
            raise NoMatch("its scores are also used elsewhere")
        op, others = kind(node), [each for each in node.inputs if each is not value]
        allowed = {
            "Add": len(others) == 1,
            "Sub": len(others) == 1 and node.inputs[0] is value,
            "Where": len(others) == 2 and _is_below(facts, others[-1], _REPLACES),
            "Max": len(others) == 1 and _is_below(facts, others[0], HIDES),
            "Cast": facts[node.outputs[0]].dtype in FLOATS,
            **dict.fromkeys(("Identity", "Tanh", *RESHAPES), True),
        }
        if (
            not (node is softmax or allowed.get(op) or layout.scaling(facts, node))
            or len(steps) > 2 * _NEARBY
        ):
            raise NoMatch(f"its scores pass through {node.op_type}")
        steps.append((node, value))
        value = node.outputs[0]
    return steps


def _is_below(facts: Facts, value: ir.Value | None, limit: float) -> bool:
    number = facts.number(value)
    return number is not None and number <= limit


def _axis(label: str, size: Size) -> tuple[Factor, ...]:
    return () if size == 1 else (Factor(label, size),)


def _factors(facts: Facts, node: ir.Node) -> tuple[View, View, View]:
    """Queries, keys and scores."""
    if any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB")):
        raise NoMatch("its queries are transposed inside their matmul")
    q, k = required(node, 0), required(node, 1)
    *lead, queries, dim = facts.shape(q)
    keys = facts.shape(k)[-2 if attribute(node, "transB") else -1]
    if isinstance(dim, Poly):
        dim = facts.shape(k)[-1 if attribute(node, "transB") else -2]
    outer, last = _outer_axes(tuple(lead)), (_axis(CHANNEL, dim), _axis(TOKEN, keys))
    k_layout = (
        *_shared_axes(outer, facts.shape(k)[:-2]),
        *(last[::-1] if attribute(node, "transB") else last),
    )
    scores = View(node.outputs[0], (*outer, _axis(TOKEN, queries), _axis(_KEY, keys)))
    return View(q, (*outer, _axis(TOKEN, queries), _axis(CHANNEL, dim))), View(k, k_layout), scores


def _outer_axes(sizes: Shape) -> Layout:
    """The heads are the fixed sizes at the end. Any other cut between batch and heads would be as right."""
    cut = max((axis + 1 for axis, size in enumerate(sizes) if isinstance(size, Poly)), default=len(sizes) > 1)
    heads = product(sizes[cut:])
    if cut == len(sizes) > 0:
        heads = math.gcd(*terms_of(sizes[-1]).values())
    whole = (_axis(BATCH, divide(product(sizes), heads) or 0), _axis(HEAD, heads))
    if (axes := layout.regroup(whole, sizes)) is None:
        raise NoMatch("its batch is empty")
    return axes


def _shared_axes(outer: Layout, sizes: Shape) -> Layout:
    """The outer axes of keys or values, which a matmul broadcasts to those of the queries."""
    if len(sizes) > len(outer):
        raise NoMatch("its queries are shared across the batch")
    axes = []
    for axis, size in zip(outer[len(outer) - len(sizes) :], sizes, strict=True):
        if size == 1 or size == product(factor.size for factor in axis):
            axes.append(() if size == 1 else axis)
        elif isinstance(size, Poly) and len(axis) == 1 and axis[0].label == BATCH:
            axes.append((axis[0]._replace(size=size),))  # the bridge checks that they are equal
        else:
            raise NoMatch("its queries are shared across the batch or the heads")
    return tuple(axes)


def _mask(builder: Builder, node: ir.Node, source: ir.Value, scores: View) -> ir.Value:
    """What `node` adds to the scores, as (batch, heads, queries, keys). Any size may be 1."""
    facts = builder.facts
    mask, *rest = (each for each in node.inputs if each is not source and each is not None)
    if kind(node) == "Where":
        fills = (builder.constant(number, np.float32) for number in (0, facts.number(rest[0])))
        mask = builder.op("Where", mask, *list(fills)[:: 1 if node.inputs[1] is source else -1])
    shape = facts.shape(mask)
    if len(shape) > len(scores.layout):
        raise NoMatch("its mask has more axes than its scores")
    sizes = dict.fromkeys((BATCH, HEAD, TOKEN, _KEY), product(()))
    for axis, size, full in zip(scores.layout[::-1], shape[::-1], scores.shape[::-1], strict=False):
        if (
            size != 1
            and size != full
            and (len(axis) != 1 or (isinstance(size, int) and isinstance(full, int)))
        ):
            raise NoMatch("its mask is larger than its scores")
        for factor in axis if size != 1 else ():
            sizes[factor.label] *= factor.size if size == full else size
    if sizes[HEAD] not in (1, scores.size(HEAD)) and isinstance(sizes[HEAD], int):
        raise NoMatch("its mask is shared by some of the heads only")
    batch_axes = sum(BATCH in labels for labels in scores.axis_labels())
    if batch_axes > 1 and sizes[BATCH] not in (1, scores.size(BATCH)):
        raise NoMatch("its mask is shared by a part of the batch")
    return builder.reshape(mask, tuple(sizes.values()))


def _times(builder: Builder, mask: ir.Value, factor: float) -> ir.Value:
    return builder.op("Mul", builder.cast(mask, ir.DataType.FLOAT), builder.constant(factor, np.float32))


def _weighing(facts: Facts, weights: View) -> tuple[ir.Node, View]:
    """The matmul of the probabilities with the values."""
    while True:
        if guard := _nan_guard(facts, weights.value):
            weights = replace(weights, value=guard)
        if (node := only_reader(weights.value)) is None:
            raise NoMatch("its probabilities are also used elsewhere")
        if kind(node) in _MATMULS and node.inputs[0] is weights.value is not node.inputs[1]:
            return node, weights
        if kind(node) == "Transpose" or (moved := layout.after(facts, weights, node)) is None:
            raise NoMatch(f"its probabilities pass through {node.op_type}")
        weights = moved


def _nan_guard(facts: Facts, value: ir.Value) -> ir.Value | None:
    """Where(IsNaN(p), 0, p): a query that sees no key gives zeros, as it does in the fused op."""
    readers = {kind(each): each for each in value.consumers()}
    if value.is_graph_output() or len(value.uses()) != 2 or set(readers) != {"IsNaN", "Where"}:
        return None
    test, zero, kept = readers["Where"].inputs
    guards = test is readers["IsNaN"].outputs[0] and kept is value and facts.number(zero) == 0
    return readers["Where"].outputs[0] if guards else None


def _values(facts: Facts, node: ir.Node, weights: View, k: View) -> tuple[View, View]:
    """Values and the result."""
    if any(attribute(node, name) for name in ("transA", "transB", "transBatchA", "transBatchB")):
        raise NoMatch("its values are transposed inside their matmul")
    *outer, rows, keys = weights.layout
    if attribute(node, "alpha", 1) != 1 or keys != _axis(_KEY, k.size(TOKEN)):
        raise NoMatch("its probabilities are scaled or regrouped")
    v = required(node, 1)
    *lead, count, dim = facts.shape(v)
    v_layout = (*_shared_axes(tuple(outer), tuple(lead)), _axis(TOKEN, count), _axis(CHANNEL, dim))
    if any(factor.label == TOKEN for axis in v_layout[:-2] for factor in axis):
        raise NoMatch("each query has values of its own")
    return View(v, v_layout), View(node.outputs[0], (*outer, rows, _axis(CHANNEL, dim)))
