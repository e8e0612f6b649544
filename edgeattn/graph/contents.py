"""The contents of a node's output, where it is small and its inputs are known: a graph's shape arithmetic."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeattn.graph.facts import INTEGERS, Fact, Facts
from edgeattn.graph.nodes import COMPARISONS, RESHAPES, attribute, kind
from edgeattn.graph.shapes import cuts, permutation
from edgeattn.graph.sizes import Size, at_least, divide, product
from edgeattn.op import Array


def _quotient(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return divide(a, b)


def _less(a: Size, b: Size) -> bool | None:
    return True if at_least(b, a + 1) else False if at_least(a, b) else None


def _equal(a: Size, b: Size) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _quotient,
    "Abs": lambda a: a if at_least(a, 0) else -a if at_least(0, a) else None,
    "Max": lambda a, b: a if at_least(a, b) else b if at_least(b, a) else None,
    "Min": lambda a, b: b if at_least(a, b) else a if at_least(b, a) else None,
    "Mod": lambda a, b: a % b if isinstance(a, int) and isinstance(b, int) and min(a, b) >= 0 else None,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
}
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Max": lambda *numbers: functools.reduce(np.maximum, numbers),
    "Min": lambda *numbers: functools.reduce(np.minimum, numbers),
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
}


def evaluate(facts: Facts, node: ir.Node, output: Fact) -> Array | None:
    """`output` has the type and the shape, which is small. May raise what NumPy raises on a wrong graph."""
    if output.dtype is None or output.shape is None:
        return None
    with np.errstate(all="ignore"):
        result = _compute(facts, node, output.shape)
        if result is None:
            return None
        result = np.asarray(result).reshape(output.shape)
        if output.dtype in INTEGERS and result.dtype == object:
            return None if any(isinstance(each, int) and abs(each) >> 63 for each in result.flat) else result
        if result.dtype == object and not all(isinstance(each, int) for each in result.flat):
            return result if kind(node) in COMPARISONS else None  # for a Where, which keeps the gaps
        result = result.astype(output.dtype.numpy())
        return result.astype(object) if output.dtype in INTEGERS else result


def _compute(facts: Facts, node: ir.Node, shape: Any) -> Any:
    op = kind(node)
    if op == "Shape":
        return np.array(
            facts.shape(node.inputs[0])[attribute(node, "start") : attribute(node, "end")], object
        )
    if op == "Size":
        return np.array(product(facts.shape(node.inputs[0])), object)
    if op == "ConstantOfShape":
        fill = attribute(node, "value")
        return np.full(shape, 0 if fill is None else fill.numpy().item())
    if op == "Range" and facts[node.inputs[0]].dtype in INTEGERS:
        return (
            np.array([facts.sizes(node.inputs[0])[0] + n for n in range(shape[0])], object)
            if facts.number(node.inputs[2]) == 1
            else None
        )

    inputs = [_with_gaps(facts[each]) for each in node.inputs]
    if not inputs or inputs[0] is None:
        return None
    first = inputs[0]
    if op in RESHAPES or op in ("Identity", "Cast", "CastLike"):
        return first
    if op == "Expand":
        return np.broadcast_to(first, shape)
    if op == "Transpose":
        return first.transpose(permutation(node, first.ndim))
    if op == "Slice":
        for axis, cut in cuts(facts, node).items():
            first = first.take([cut.start + n * cut.step for n in range(shape[axis])], axis)
        return first
    if any(each is None for each in inputs):
        return None
    arrays: list[Any] = inputs
    if op == "Gather":
        return np.array(first.take(arrays[1].astype(np.int64), attribute(node, "axis", 0)), first.dtype)
    if op == "Concat":
        return np.concatenate(arrays, attribute(node, "axis"))
    if op == "Where":
        unknown = np.equal(first, None)  # type: ignore[call-overload]
        return np.where(unknown, None, np.where(*arrays)) if unknown.any() else np.where(*arrays)
    if first.dtype != object:
        return ON_NUMBERS[op](*arrays) if op in ON_NUMBERS else None
    if op in ON_SIZES:
        function = np.frompyfunc(
            lambda *sizes: None if None in sizes else ON_SIZES[op](*sizes), len(arrays), 1
        )
        return np.array(function(*arrays), object)
    return None


def _with_gaps(fact: Fact) -> Array | None:
    """One size that is not known must not hide the others of a shape."""
    if fact.contents is None and fact.dtype in INTEGERS and fact.shape in ((), (1,)):
        return np.full(fact.shape, None)
    return fact.contents
