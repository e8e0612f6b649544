"""Evaluate a host graph on terms, for any number of tokens at once.

A value with an element for each token holds those of one token, and remembers which axis counts the tokens.
No op may cut, join or sum along that axis, so what holds for this token holds for each. An op that is not
listed here, or is used in another way, raises one of UNPROVEN.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from edgeattn.graph.feeds import terms
from edgeattn.graph.messages import DTYPES, Node
from edgeattn.op import Array
from edgeattn.program.weights import Files, TensorRef

UNPROVEN = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_MOST_ELEMENTS = 4096  # of what an op makes. Only a table is larger.
_WHOLE_AXIS = 2**31 - 1  # a Slice's end


@dataclass(frozen=True, eq=False)
class Value:
    elements: Array
    """Of `dtype` if all are numbers. Otherwise objects: terms, or in a shape the name of a count."""
    dtype: str
    axis: int | None = None
    """The axis of tokens, counted from the end. It has size 1 in `elements`."""
    count: str | None = None
    """What that axis counts: tokens, or rows of logits."""
    stored: TensorRef | None = None
    """Where a table of floats lies."""

    @property
    def is_constant(self) -> bool:
        return self.axis is None and self.elements.dtype != object


def evaluate(nodes: Sequence[Node], inputs: dict[str, Value], files: Files, offset: int) -> dict[str, Value]:
    """Every value, by name. The graph lies at `offset` in the program's constants."""
    values = dict(inputs)
    for node in nodes:
        (output,) = node.outputs
        if node.op == "Constant":
            values[output] = _constant(node, files, offset)
            continue
        with np.errstate(all="ignore"):
            result = _RULES[node.op](node, *(values[name] if name else None for name in node.inputs))
        elements = result.elements
        if elements.dtype == object and all(isinstance(each, int | float) for each in elements.flat):
            result = replace(result, elements=elements.astype(result.dtype))
        values[output] = result
    return values


def _constant(node: Node, files: Files, offset: int) -> Value:
    tensor = node.attributes["value"]
    place = tensor.place(offset) if tensor.dtype in ("float16", "float32") else None
    stored = TensorRef(place[0], place[1], tensor.dtype, tensor.shape) if place else None
    return Value(tensor.array(files), tensor.dtype, stored=stored)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("it cannot be followed for any number of tokens")


def _require_small(*shape: int) -> None:
    _require(math.prod(max(size, 1) for size in shape) <= _MOST_ELEMENTS)


def _ints(node: Node, name: str, value: Value | None) -> Any:
    """What later opsets give as an input, and earlier ones as the attribute `name`."""
    if value is None:
        return node.attributes.get(name)
    _require(value.axis is None)
    _require_small(value.elements.size)
    return value.elements.ravel().tolist()


def _from_end(axis: int, rank: int) -> int:
    return range(-rank, 0)[axis]


def _shared_axis(values: Sequence[Value]) -> tuple[int | None, str | None]:
    found = {(each.axis, each.count) for each in values if each.axis is not None}
    _require(len(found) <= 1)
    return found.pop() if found else (None, None)


# Arithmetic


def _each(dtype: str, on_numbers: Callable[..., Any], on_terms: Callable[..., Any], *values: Value) -> Value:
    arrays, (axis, count) = [each.elements for each in values], _shared_axis(values)
    shape = np.broadcast_shapes(*(each.shape for each in arrays))
    _require_small(*shape)
    _require(axis is None or shape[axis] == 1)
    if any(each.dtype == object for each in arrays):
        return Value(np.array(np.frompyfunc(on_terms, len(arrays), 1)(*arrays), object), dtype, axis, count)
    return Value(np.asarray(on_numbers(*arrays)).astype(dtype), dtype, axis, count)


def _arithmetic(
    on_numbers: Callable[..., Any], on_terms: Callable[..., Any] = lambda *_: None, operands: int = 2
) -> Callable[..., Value]:
    def rule(node: Node, *values: Value) -> Value:
        _require(len(values) == operands)
        return _each(values[0].dtype, on_numbers, on_terms, *values)

    return rule


def _mul(node: Node, a: Value, b: Value) -> Value:
    return _each(a.dtype, np.multiply, partial(terms.multiply, dtype=a.dtype), a, b)


def _div(node: Node, a: Value, b: Value) -> Value:
    """Integers are rounded toward zero by the cast."""
    return _each(a.dtype, np.divide, partial(terms.divide, dtype=a.dtype), a, b)


def _outer_product(node: Node, a: Value, b: Value) -> Value:
    """A column times a row."""
    _require(a.elements.ndim > 1 and a.elements.shape[-1] == b.elements.shape[-2] == 1)
    _require(a.axis != -1 and b.axis != -2)
    return _mul(node, a, b)


def _ordering(node: Node, a: Value, b: Value) -> Value:
    or_equal, operands = node.op.endswith("OrEqual"), (a, b) if node.op.startswith("Less") else (b, a)
    on_terms = partial(terms.less, or_equal=or_equal)
    return _each("bool", np.less_equal if or_equal else np.less, on_terms, *operands)


def _where(node: Node, condition: Value, a: Value, b: Value) -> Value:
    def pick(chosen: Any, first: Any, second: Any) -> Any:
        return None if chosen is None else first if chosen else second

    is_single = condition.is_constant and condition.elements.shape in ((), (1,), (1, 1))
    if is_single and a.is_constant and b.is_constant and a.elements.ndim == b.elements.ndim == 2:
        _require(a.elements.shape == b.elements.shape)
        return a if condition.elements.item() else b  # a choice between tables
    return _each(a.dtype, np.where, pick, condition, a, b)


def _cast(node: Node, x: Value, like: Value | None = None) -> Value:
    dtype = DTYPES[node.attributes["to"]] if like is None else like.dtype
    return x if dtype == x.dtype else _each(dtype, np.asarray, partial(terms.cast, dtype=dtype), x)


def _range(node: Node, *values: Value) -> Value:
    _require(all(each.is_constant for each in values))
    start, end, step = (each.elements.item() for each in values)
    _require_small(math.ceil((end - start) / step))
    return Value(np.arange(start, end, step).astype(values[0].dtype), values[0].dtype)


def _reduce_max(node: Node, x: Value, axes: Value | None = None) -> Value:
    _require(not _ints(node, "axes", axes) and not node.attributes.get("noop_with_empty_axes"))
    shape = x.elements.shape if node.attributes.get("keepdims", 1) else ()
    return Value(np.full(shape, terms.largest(x.elements.item()), object), x.dtype)


# Shapes


def _sizes(x: Value) -> list[Any]:
    """With the name of its count for the axis of tokens."""
    sizes: list[Any] = list(x.elements.shape)
    if x.axis is not None:
        sizes[x.axis] = x.count
    return sizes


def _split(sizes: Sequence[Any]) -> tuple[list[int], int | None, str | None]:
    """The opposite of `_sizes`: the shape for one token, the axis of tokens, and what it counts."""
    counts = [(axis - len(sizes), size) for axis, size in enumerate(sizes) if isinstance(size, str)]
    _require(len(counts) <= 1)
    axis, count = counts[0] if counts else (None, None)
    return [1 if isinstance(size, str) else size for size in sizes], axis, count


def _shape(node: Node, x: Value) -> Value:
    return Value(
        np.array(_sizes(x)[node.attributes.get("start") : node.attributes.get("end")], object), "int64"
    )


def _reshaped(x: Value, sizes: Sequence[Any]) -> Value:
    shape, axis, count = _split(sizes)
    elements = x.elements.reshape(shape)
    _require(count == x.count)
    if axis is not None:
        _require(math.prod(elements.shape[:axis]) == math.prod(x.elements.shape[: x.axis]))
    return Value(elements, x.dtype, axis, count, x.stored and replace(x.stored, shape=elements.shape))


def _reshape(node: Node, x: Value, shape: Value) -> Value:
    sizes = [_sizes(x)[axis] if size == 0 else size for axis, size in enumerate(_ints(node, "shape", shape))]
    if x.count is not None and x.count not in sizes:
        _require(math.prod(sizes) == -x.elements.size)  # so that -1 stands for the tokens alone
        sizes[sizes.index(-1)] = x.count
    return _reshaped(x, sizes)


def _unsqueeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    sizes, added = _sizes(x), _ints(node, "axes", axes)
    for axis in sorted(each % (len(sizes) + len(added)) for each in added):
        sizes.insert(axis, 1)
    return _reshaped(x, sizes)


def _squeeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    dropped = {each % x.elements.ndim for each in _ints(node, "axes", axes)}
    return _reshaped(x, [size for axis, size in enumerate(_sizes(x)) if axis not in dropped])


def _transpose(node: Node, x: Value) -> Value:
    order = node.attributes.get("perm") or range(x.elements.ndim)[::-1]
    _, axis, count = _split([_sizes(x)[each] for each in order])
    return Value(x.elements.transpose(order), x.dtype, axis, count)


def _expand(node: Node, x: Value, sizes: Value) -> Value:
    shape, axis, count = _split(_ints(node, "shape", sizes))
    _require_small(*shape)
    filled = Value(np.zeros(shape, bool), "bool", axis, count)
    return _each(x.dtype, lambda a, b: np.broadcast_arrays(a, b)[0], lambda a, _: a, x, filled)


def _concat(node: Node, *values: Value) -> Value:
    ((axis, count),) = {(each.axis, each.count) for each in values}
    along = _from_end(node.attributes["axis"], values[0].elements.ndim)
    _require(along != axis)
    _require_small(sum(each.elements.size for each in values))
    return Value(np.concatenate([each.elements for each in values], along), values[0].dtype, axis, count)


def _slice(node: Node, x: Value, *bounds: Value | None) -> Value:
    given = zip(("starts", "ends", "axes", "steps"), (*bounds, None, None, None, None), strict=False)
    starts, ends, axes, steps = (_ints(node, *each) for each in given)
    cuts = [slice(None)] * x.elements.ndim
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = _from_end(axes[at] if axes else at, len(cuts)), steps[at] if steps else 1
        _require(step > 0 and None not in (start, end))
        if axis == x.axis:
            _require((start, step) == (0, 1) and (end == x.count or end >= _WHOLE_AXIS))
        else:
            cuts[axis] = slice(start, end, step)
    return Value(x.elements[tuple(cuts)], x.dtype, x.axis, x.count)


def _gather(node: Node, x: Value, indices: Value) -> Value:
    along = _from_end(node.attributes.get("axis", 0), x.elements.ndim)
    if indices.axis is not None:
        _require(x.is_constant and x.elements.ndim == 2 and along == -2)
        return _look_up(x, indices, indices.axis)
    _require(indices.is_constant and along != x.axis)
    _require_small(x.elements.size // x.elements.shape[along], indices.elements.size)
    sizes, at = _sizes(x), along % x.elements.ndim
    _, axis, count = _split([*sizes[:at], *indices.elements.shape, *sizes[at + 1 :]])
    return Value(np.array(x.elements.take(indices.elements, along), x.elements.dtype), x.dtype, axis, count)


def _look_up(table: Value, indices: Value, axis: int) -> Value:
    def cell(index: Any, column: int) -> terms.Cell | None:
        by_position = isinstance(index, terms.Index) and index.source == "positions" and index.offset >= 0
        by_position = by_position and index.divisor == 1
        return terms.Cell(table.elements, table.stored, index.offset, column) if by_position else None

    _require_small(indices.elements.size, width := table.elements.shape[1])
    cells = np.frompyfunc(cell, 2, 1)(indices.elements[..., None], np.arange(width))
    return Value(cells, table.dtype, axis - 1, indices.count)


_RULES: dict[str, Callable[..., Value]] = {
    "Add": _arithmetic(np.add, terms.add),
    "Sub": _arithmetic(np.subtract, lambda a, b: terms.add(a, -b) if isinstance(b, int) else None),
    "Mul": _mul,
    "Div": _div,
    "Pow": _arithmetic(np.power),
    "Min": _arithmetic(np.minimum, terms.minimum),
    "Max": _arithmetic(np.maximum, terms.maximum),
    "Reciprocal": _arithmetic(np.reciprocal, operands=1),
    "Cos": _arithmetic(np.cos, partial(terms.sinusoid, function="cos"), operands=1),
    "Sin": _arithmetic(np.sin, partial(terms.sinusoid, function="sin"), operands=1),
    **dict.fromkeys(["Greater", "GreaterOrEqual", "Less", "LessOrEqual"], _ordering),
    **dict.fromkeys(["Cast", "CastLike"], _cast),
    "MatMul": _outer_product,
    "Where": _where,
    "Range": _range,
    "ReduceMax": _reduce_max,
    "Identity": lambda node, x: x,
    "Shape": _shape,
    "Reshape": _reshape,
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Concat": _concat,
    "Slice": _slice,
    "Gather": _gather,
}
