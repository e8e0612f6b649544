"""Recognise an activation, however it is spelled, by the curve that its nodes draw.

The ops below are analytic, and so is any curve that they make. Unlike a mask, such a curve cannot agree with
another over a range and then part from it, so here probing is sound. Relu is taken only by its name.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgeattn.graph.contents import ON_NUMBERS
from edgeattn.graph.lowering.walk import Walk
from edgeattn.graph.nodes import FLOATS, attribute, kind
from edgeattn.op import Array
from edgeattn.program.ops import FUNCTIONS, Activation, Elementwise, erf

_SMOOTH: dict[str, Callable[..., Array]] = {
    **{name: ON_NUMBERS[name] for name in ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal")},
    "Exp": np.exp,
    "Erf": erf,
    "Tanh": np.tanh,
    "Cast": np.asarray,
    "Sigmoid": FUNCTIONS["sigmoid"],
}
_SQUASHING = ("Sigmoid", "Tanh")
_MOST_NODES = 16
_PROBES = np.sinh(np.linspace(-5, 5, 100))  # from 0.05 to 74
# Constants in float16 move a curve by more than the two GELUs differ, so the nearest wins.
_TOLERANCE = {ir.DataType.FLOAT: 1e-6, ir.DataType.FLOAT16: 1e-3}
_EXACT = 1e-12  # no constant's rounding bends a line, or lifts it


def named(node: ir.Node) -> Activation:
    if node.op_type in ("Gelu", "BiasGelu", "FastGelu"):
        rough = node.op_type == "FastGelu" or attribute(node, "approximate") == "tanh"
        return Activation("gelu_tanh" if rough else "gelu")
    if node.op_type in ("QuickGelu", "Swish"):
        alpha = attribute(node, "alpha", 1.702 if node.domain else 1.0)
        return Activation("silu", alpha, 1 / alpha)
    return Activation(node.op_type.lower())


def spelled(walk: Walk, value: ir.Value) -> str | None:
    """The longest run of nodes that ends in `value`, starts from one other, and is a known activation."""
    nodes: list[ir.Node] = []
    starts, frontier = [], {value}
    while len(nodes) < _MOST_NODES and frontier and all(map(walk.on_device, frontier)):
        latest = max(frontier, key=lambda each: walk.order[each.producer()])  # type: ignore[index]
        node = latest.producer()
        if node is None or kind(node) not in _SMOOTH or walk.facts[latest].dtype not in FLOATS:
            break
        nodes.append(node)
        frontier = frontier - {latest} | {x for x in node.inputs if x and walk.facts.number(x) is None}
        if len(frontier) == 1:
            starts.append((next(iter(frontier)), nodes[::-1]))
    for start, run in reversed(starts):
        if walk.facts[start].dtype in FLOATS and (activation := _drawn(walk, start, run)):
            x = walk.rows(start)
            return x if activation == Activation() else walk.emit(Elementwise(x, activation))
    return None


def _drawn(walk: Walk, start: ir.Value, nodes: list[ir.Node]) -> Activation | None:
    facts, curves, slopes = walk.facts, {start: _PROBES}, [1.0]
    with np.errstate(all="ignore"):
        for node in nodes:
            inputs = [curves[x] if x in curves else facts.number(x) for x in node.inputs if x]
            curves[node.outputs[0]] = curve = _SMOOTH[kind(node)](*inputs)
            if kind(node) in _SQUASHING:
                slopes.append(float(np.ravel(inputs[0])[-1] / _PROBES[-1]))  # type: ignore[arg-type]
        tolerance = max(_TOLERANCE.get(facts[x].dtype, 0) for x in curves)  # type: ignore[arg-type]
        fits = []
        for function in [each for each in FUNCTIONS if each != "relu"]:
            for slope in slopes[: 1 if function == "identity" else None]:
                shape = Activation(function, slope)
                known = shape(_PROBES)
                after = float(curve @ known / (known @ known))
                error = np.max(np.abs(curve - after * known) / np.abs(after * (1 + np.abs(known))))
                if error < (_EXACT if function == "identity" else tolerance):
                    fits.append((error, replace(shape, after=float(np.float32(after)))))
    return min(fits, key=lambda fit: fit[0])[1] if fits else None
