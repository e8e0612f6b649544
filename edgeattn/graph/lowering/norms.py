"""Norms, as one op or spelled out:

x -> [Sub(x, ReduceMean(x))] -> Pow(2) | Mul(itself) -> ReduceMean -> Add(epsilon) -> Sqrt -> spread
Div(x, spread) | Mul(x, Div(1, spread) | Reciprocal(spread))

With ReduceSum for the second ReduceMean, it scales x to length one.
"""

import numpy as np
import onnx_ir as ir

from edgeattn.graph.facts import Facts
from edgeattn.graph.lowering.walk import REALS, Walk
from edgeattn.graph.nodes import NoMatch, attribute, kind, made_by, optional
from edgeattn.graph.schemas import unknown_part
from edgeattn.program.ops import Activation, Elementwise, Norm

_KEEPS_ZEROS = 1e-30  # an epsilon that only keeps a row of zeros from being divided by zero


def whole(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    x = node.inputs[0]
    if value.index() or (attribute(node, "axis", -1) + 1) % len(walk.facts.shape(x)):
        raise NoMatch("only a norm over the last axis has a kernel, and only for its first output")
    return emit(walk, node, walk.rows(x), optional(node, 1), optional(node, 2))


def with_skip(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """Its output 3 is the sum that it normalises."""
    centered, shape = kind(node) == "ms.SkipLayerNormalization", walk.facts.shape(node.inputs[0])
    x, skip = (walk.broadcast(each, shape) for each in node.inputs[:2])
    if walk.widths[x] != walk.widths[skip]:
        raise NoMatch("only one of its inputs is cut into heads")
    if bias := walk.vector(optional(node, 3 + centered), walk.widths[x]):
        x = walk.emit(Elementwise(x, bias=bias))
    total = walk.emit(Elementwise(x, residual=skip))
    if value.index() not in (0, 3):
        raise NoMatch("its mean and variance have no kernel")
    gain, shift = node.inputs[2], optional(node, 3) if centered else None
    return total if value.index() else emit(walk, node, total, gain, shift)


def gated(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """GatedRMSNorm: the norm of each head, times an activation of the gate."""
    if part := unknown_part(node):
        raise NoMatch(f"edgeattn does not know its {part}")
    x, gain, gate = walk.rows(node.inputs[0]), node.inputs[1], walk.rows(node.inputs[2])
    width, function = walk.widths[x], attribute(node, "activation", "silu").replace("swish", "silu")
    norm = Norm(
        x, walk.columns(gain), width, attribute(node, "epsilon", 1e-5), False, walk.vector(gain, width)
    )
    return walk.emit(Elementwise(walk.emit(norm), times=walk.emit(Elementwise(gate, Activation(function)))))


def to_length_one(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """LpNormalization."""
    if attribute(node, "p", 2) != 2 or (attribute(node, "axis", -1) + 1) % len(walk.facts.shape(value)):
        raise NoMatch("only the Euclidean length of the last axis has a kernel")
    return _divided_by_length(walk, node.inputs[0], _KEEPS_ZEROS)


def spelled(walk: Walk, node: ir.Node) -> str | None:
    """For a Mul or a Div: the norm that it ends, if it does."""
    facts = walk.facts
    for x, other in (node.inputs, node.inputs[::-1])[: 1 + (kind(node) == "Mul")]:
        root = step(facts, other if kind(node) == "Div" else _inverted(facts, other), "Sqrt")
        added = root and step(facts, root.inputs[0], "Add")
        for variance, small in (added.inputs, added.inputs[::-1]) if added else ():
            if (epsilon := facts.number(small)) is None:
                continue
            if (summed := _squared(facts, _reduced(facts, variance, "ReduceSum"))) is uncast(facts, x):
                return _divided_by_length(walk, summed, epsilon)
            if (squared := _squared(facts, _reduced(facts, variance))) is None:
                continue
            whose = _centered(facts, squared)
            if squared is uncast(facts, x) or (whose is not None and whose is _centered(facts, x)):
                name = walk.rows(squared if whose is None else whose)
                return walk.emit(Norm(name, walk.columns(x), walk.widths[name], epsilon, whose is not None))
    return None


def emit(walk: Walk, node: ir.Node, x: str, gain: ir.Value | None, bias: ir.Value | None) -> str:
    """The norm that `node` is, or ends in."""
    width, size = walk.widths[x], walk.columns(node.outputs[0])
    epsilon = attribute(node, "epsilon", 1e-12 if node.domain else 1e-5)
    centered = node.op_type in ("LayerNormalization", "SkipLayerNormalization", "EmbedLayerNormalization")
    return walk.emit(
        Norm(x, size, width, epsilon, centered, walk.vector(gain, width), walk.vector(bias, width))
    )


def _divided_by_length(walk: Walk, value: ir.Value | None, epsilon: float) -> str:
    x, size = walk.rows(value), walk.columns(value)
    gain = walk.constants.add(np.full(walk.widths[x], size**-0.5, np.float32))
    return walk.emit(Norm(x, size, walk.widths[x], epsilon / size, False, gain))


def uncast(facts: Facts, value: ir.Value | None) -> ir.Value | None:
    while (node := made_by(value, "Cast")) and {facts[value].dtype, facts[node.inputs[0]].dtype} <= {*REALS}:
        value = node.inputs[0]
    return value


def step(facts: Facts, value: ir.Value | None, *kinds: str) -> ir.Node | None:
    return made_by(uncast(facts, value), *kinds)


def _inverted(facts: Facts, value: ir.Value | None) -> ir.Value | None:
    node = step(facts, value, "Div", "Reciprocal")
    return node.inputs[-1] if node and (kind(node) != "Div" or facts.number(node.inputs[0]) == 1) else None


def _reduced(facts: Facts, value: ir.Value | None, how: str = "ReduceMean") -> ir.Value | None:
    node = step(facts, value, how)
    if node is None or not attribute(node, "keepdims", 1):
        return None
    last = facts.ints(node, 1, "axes") in ([-1], [len(facts.shape(node.inputs[0])) - 1])
    return uncast(facts, node.inputs[0]) if last else None


def _squared(facts: Facts, value: ir.Value | None) -> ir.Value | None:
    if (node := step(facts, value, "Pow", "Mul")) is None:
        return None
    a, b = (uncast(facts, each) for each in node.inputs)
    return a if (a is b if kind(node) == "Mul" else facts.number(b) == 2) else None


def _centered(facts: Facts, value: ir.Value | None) -> ir.Value | None:
    node = step(facts, value, "Sub")
    x = node and uncast(facts, node.inputs[0])
    return x if node and x is _reduced(facts, node.inputs[1]) else None
