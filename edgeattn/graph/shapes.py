"""The shapes of a node's outputs, where its sizes must stay exact. None is a size that is not known."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from edgeattn.graph.facts import Facts, Shape, is_named, is_positive
from edgeattn.graph.nodes import (
    BROADCASTING,
    CONVOLUTIONS,
    LINEAR_ATTENTIONS,
    NORMS,
    SKIP_NORMS,
    UNARY,
    NoMatch,
    attribute,
    made_by,
    optional,
    required,
)
from edgeattn.graph.sizes import Poly, Size, at_least, divide, product

Sizes: TypeAlias = Sequence[Size | None]
Rule: TypeAlias = Callable[[Facts, ir.Node], Sequence[Sizes | None]]

RULES: dict[str, Rule] = {}
_END = 2**31 - 1  # exporters write "to the end" as the largest int32 or int64


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def broadcast(shapes: Sequence[Sizes], *, first_wins: bool = False) -> Sizes:
    """A size that could not be followed is taken to fit a named one. With `first_wins`, so is any."""
    result: list[Size | None] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1] or [1]
        fixed = [size for size in sizes if isinstance(size, int)]
        largest = [a for a in sizes if all(a == b or (_ordered(b, a) and is_positive(b or 0)) for b in sizes)]
        named = [size for size in dict.fromkeys(sizes) if is_named(size)]
        likeliest = sizes if first_wins else named if len(named) == 1 else largest
        result.append(next(iter(fixed or likeliest), None))
    return result


class Cut(NamedTuple):
    """What a Slice takes of one axis."""

    start: Any
    """A Size, or None if it is not known, as is `length`."""
    length: Any
    step: int


def cuts(facts: Facts, node: ir.Node) -> dict[int, Cut]:
    shape = facts.shape(node.inputs[0])
    starts, ends = facts.sizes(required(node, 1)), facts.sizes(required(node, 2))
    axes = facts.ints(node, 3, "axes") or range(len(starts))
    steps = facts.ints(node, 4, "steps") or [1] * len(starts)
    table = facts.tensor(node.inputs[0]) is not None or _is_cut_from_table(facts, node.inputs[0])
    result = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
            taken = range(size)[start:end:step]
            cut = Cut(taken.start, len(taken), step)
        elif step != 1:
            cut = Cut(None, None, step)
        elif table and isinstance(size, int) and isinstance(end, Poly) and _ordered(0, start, end):
            facts.limits[end] = min(size, facts.limits.get(end, size))
            cut = Cut(start, end - start, 1)
        else:
            start, end = _clamp(start, size), _clamp(end, size)
            cut = Cut(start, end - start if _ordered(start, end) else None, 1)
        result[axis % len(shape)] = cut
    return result


def _is_cut_from_table(facts: Facts, value: ir.Value | None) -> bool:
    node = made_by(value, "Slice", "Cast")
    return node is not None and facts.tensor(node.inputs[0]) is not None


def _ordered(*sizes: Any) -> bool:
    return None not in sizes and all(map(at_least, sizes[1:], sizes))


def _clamp(index: Any, size: Size) -> Any:
    if isinstance(index, Poly) and _ordered(index, 0) and is_positive(-index):
        index = size + index
    elif isinstance(index, int) and index < 0:
        index = 0 if index <= -_END else size + index
    if _ordered(size, index) or _ordered(_END, index):
        return size
    return index if _ordered(0, index, size) else None


def permutation(node: ir.Node, rank: int) -> list[int]:
    return list(attribute(node, "perm", range(rank)[::-1]))


@rule(*UNARY, *NORMS, "CumSum", "Dropout", "RotaryEmbedding", "ScatterND", "Softmax", "Trilu")
@rule("ms.RotaryEmbedding", "ms.DequantizeLinear", "ms.QuantizeLinear", "ms.MoE", "ms.QMoE", "ms.Trilu")
@rule(*CONVOLUTIONS, "LpNormalization", "ms.GatedRMSNorm", "ms.MRotaryEmbedding")
def _same(facts: Facts, node: ir.Node) -> list[Shape]:
    return [facts.shape(node.inputs[0])]


@rule(*SKIP_NORMS)
def _skip_norm(facts: Facts, node: ir.Node) -> list[Shape | None]:
    return [facts.shape(node.inputs[0]), None, None, facts.shape(node.inputs[0])]


@rule("ms.LinearAttentionGate")
def _gates(facts: Facts, node: ir.Node) -> list[Shape]:
    return [facts.shape(node.inputs[0])] * 2


@rule(*LINEAR_ATTENTIONS)
def _linear_attention(facts: Facts, node: ir.Node) -> list[Sizes]:
    *lead, width = facts.shape(node.inputs[2], 3)
    heads = attribute(node, "kv_num_heads")
    return [[*lead, divide(width * max(heads, attribute(node, "q_num_heads")), heads)]]


@rule(*BROADCASTING)
def _broadcast(facts: Facts, node: ir.Node) -> list[Sizes]:
    # A mask's sizes are often written otherwise than the scores'. The bridge checks that they agree.
    inputs = sorted(node.inputs, key=lambda value: value not in facts.scores)
    return [broadcast([facts.shape(each) for each in inputs], first_wins=inputs[0] in facts.scores)]


@rule("Shape")
def _shape(facts: Facts, node: ir.Node) -> list[Sizes]:
    return [[len(facts.shape(node.inputs[0])[attribute(node, "start") : attribute(node, "end")])]]


def _counts(facts: Facts, value: ir.Value | None) -> Sizes:
    return [size if _ordered(0, size) else None for size in facts.sizes(value)]


@rule("ConstantOfShape")
def _constant_of_shape(facts: Facts, node: ir.Node) -> list[Sizes]:
    return [_counts(facts, node.inputs[0])]


@rule("Expand")
def _expand(facts: Facts, node: ir.Node) -> list[Sizes]:
    return [broadcast([facts.shape(node.inputs[0]), _counts(facts, node.inputs[1])])]


@rule("Tile")
def _tile(facts: Facts, node: ir.Node) -> list[Sizes]:
    pairs = zip(facts.shape(node.inputs[0]), _counts(facts, node.inputs[1]), strict=True)
    return [[None if times is None else size * times for size, times in pairs]]


@rule("Range")
def _range(facts: Facts, node: ir.Node) -> list[Sizes]:
    if facts[node.inputs[0]].dtype != ir.DataType.INT64:
        return [[None]]
    start, end, step = (
        None if facts[each].contents is None else facts.sizes(each)[0] for each in node.inputs
    )
    return [[end - start if step == 1 and _ordered(start, end) else None]]  # type: ignore[operator]


@rule("Reshape")
def _reshape(facts: Facts, node: ir.Node) -> list[Sizes]:
    shape, target = facts[node.inputs[0]].shape, facts.sizes(node.inputs[1])
    sizes = list(_counts(facts, node.inputs[1]))
    if not attribute(node, "allowzero"):
        sizes = [size if size != 0 else shape[axis] if shape else None for axis, size in enumerate(sizes)]
    if shape is not None and -1 in target and sizes.count(None) == 1:
        sizes[target.index(-1)] = divide(product(shape), product(each for each in sizes if each is not None))
    return [sizes]


@rule("Flatten")
def _flatten(facts: Facts, node: ir.Node) -> list[Sizes]:
    shape, axis = facts.shape(node.inputs[0]), attribute(node, "axis", 1)
    return [[product(shape[:axis]), product(shape[axis:])]]


@rule("Unsqueeze")
def _unsqueeze(facts: Facts, node: ir.Node) -> list[Sizes]:
    sizes, axes = list(facts.shape(node.inputs[0])), facts.ints(node, 1, "axes") or []
    for axis in sorted(axis % (len(sizes) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return [sizes]


@rule("Squeeze")
def _squeeze(facts: Facts, node: ir.Node) -> list[Sizes]:
    shape, axes = facts.shape(node.inputs[0]), facts.ints(node, 1, "axes")
    if axes:
        return [[size for axis, size in enumerate(shape) if not {axis, axis - len(shape)} & {*axes}]]
    if any(isinstance(size, Poly) for size in shape):
        raise NoMatch("a Squeeze without axes depends on the sizes")
    return [[size for size in shape if size != 1]]


@rule("Transpose")
def _transpose(facts: Facts, node: ir.Node) -> list[Sizes]:
    shape = facts.shape(node.inputs[0])
    return [[shape[axis] for axis in permutation(node, len(shape))]]


@rule("Concat")
def _concat(facts: Facts, node: ir.Node) -> list[Sizes]:
    shapes, axis = [facts.shape(each) for each in node.inputs], attribute(node, "axis")
    sizes = [min(column, key=lambda size: isinstance(size, Poly)) for column in zip(*shapes, strict=True)]
    sizes[axis] = sum((shape[axis] for shape in shapes[1:]), shapes[0][axis])
    return [sizes]


@rule("Slice")
def _slice(facts: Facts, node: ir.Node) -> list[Sizes]:
    taken = cuts(facts, node)
    return [
        [taken[axis].length if axis in taken else n for axis, n in enumerate(facts.shape(node.inputs[0]))]
    ]


@rule("Split")
def _split(facts: Facts, node: ir.Node) -> list[Sizes]:
    shape = facts.shape(node.inputs[0])
    axis, count = attribute(node, "axis", 0) % len(shape), len(node.outputs)
    parts: Sizes = attribute(node, "split") or [divide(shape[axis], count)] * count
    if optional(node, 1) is not None:
        parts = _counts(facts, node.inputs[1])
    return [[*shape[:axis], part, *shape[axis + 1 :]] for part in parts]


@rule("Gather")
def _gather(facts: Facts, node: ir.Node) -> list[Sizes]:
    shape = facts.shape(node.inputs[0])
    axis = attribute(node, "axis", 0) % len(shape)
    return [[*shape[:axis], *facts.shape(node.inputs[1]), *shape[axis + 1 :]]]


@rule("ms.GatherBlockQuantized")
def _gather_quantized(facts: Facts, node: ir.Node) -> list[Sizes]:
    (_, width), packed = facts.shape(node.inputs[0], 2), facts[node.inputs[0]].dtype == ir.DataType.UINT8
    if attribute(node, "gather_axis", 0):
        raise NoMatch("only rows are looked up")
    return [[*facts.shape(node.inputs[1]), width * (8 // attribute(node, "bits", 4) if packed else 1)]]


@rule("MatMul", "MatMulInteger", "ms.DynamicQuantizeMatMul", "ms.MatMulIntegerToFloat", "ms.FusedMatMul")
@rule("ms.FusedGemm")
def _matmul(facts: Facts, node: ir.Node) -> list[Sizes]:
    (*a, rows, inner), (*b, across, columns) = facts.shape(node.inputs[0]), facts.shape(node.inputs[1])
    if attribute(node, "transBatchA") or attribute(node, "transBatchB"):
        raise NoMatch("a matmul transposes its batch")
    rows, columns = (
        inner if attribute(node, "transA") else rows,
        across if attribute(node, "transB") else columns,
    )
    return [[*broadcast([a, b]), rows, columns]]


@rule("ms.MatMulNBits", "ms.MatMulBnb4")
def _matmul_quantized(facts: Facts, node: ir.Node) -> list[Sizes]:
    return [[*facts.shape(node.inputs[0])[:-1], attribute(node, "N")]]


@rule("ms.EmbedLayerNormalization")
def _embed_norm(facts: Facts, node: ir.Node) -> list[Sizes]:
    ids, width = facts.shape(node.inputs[0], 2), facts.shape(node.inputs[2], 2)[1]
    return [[*ids, width], ids[:1], [*ids, width]]


@rule("ms.GroupQueryAttention", "ms.MultiHeadAttention", "ms.Attention", "ms.QAttention")
def _attention(facts: Facts, node: ir.Node) -> list[Sizes]:
    q, v, width = facts.shape(node.inputs[0]), facts[optional(node, 2)].shape or (), None
    if node.op_type == "MultiHeadAttention" and len(v) == 3:
        width = v[2]
    elif node.op_type == "GroupQueryAttention":
        heads = attribute(node, "num_heads")
        width = q[2] if v else divide(q[2] * heads, heads + 2 * attribute(node, "kv_num_heads"))
    return [[*q[:2], width]]
