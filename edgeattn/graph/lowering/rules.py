"""The ops for each kind of node."""

import itertools

import numpy as np
import onnx_ir as ir

from edgeattn.graph.lowering import activations, norms, patches
from edgeattn.graph.lowering.walk import Rule, Walk
from edgeattn.graph.manifest import DOMAIN, OP
from edgeattn.graph.nodes import NORMS, RESHAPES, SKIP_NORMS, NoMatch, attribute, kind, optional, required
from edgeattn.op.program import Activation, Attend, Elementwise, Gather, Join, Product


def _same(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """Devices compute in float32 whatever the graph's type is, and a reshape moves nothing."""
    if walk.widths[x := walk.rows(node.inputs[0])] % walk.columns(value):
        raise NoMatch("it joins the rows of several tokens")
    return x


def _product(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    if any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB")):
        raise NoMatch("it transposes its activations")
    if attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        raise NoMatch("it has an alpha or a beta")
    if kind(node) == "ms.MatMulNBits":
        matrix, bias = walk.tensors.blocks(node), optional(node, 5)
    elif walk.tensors.is_constant(weights := required(node, 1)) and len(walk.facts.shape(weights)) == 2:
        matrix, bias = (
            walk.tensors.floats(weights, transposed=not attribute(node, "transB")),
            optional(node, 2),
        )
    else:
        raise NoMatch("its second factor is not a constant matrix")
    if walk.widths[x := walk.whole_rows(node.inputs[0])] != matrix.inputs:
        raise NoMatch("its factors do not fit each other")
    return walk.emit(Product(x, (matrix,), bias=walk.vector(bias, matrix.outputs)))


def _arithmetic(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    op = kind(node)
    if name := (op in ("Mul", "Div") and norms.spelled(walk, node)) or activations.spelled(walk, value):
        return name
    if op not in ("Add", "Sub", "Mul", "Div"):
        raise NoMatch("it is not part of a norm or an activation that has a kernel")
    shape, (a, b) = walk.facts.shape(value), node.inputs
    if op in ("Add", "Mul") and not walk.on_device(a):
        a, b = b, a
    x = walk.broadcast(a, shape)
    if walk.is_vector(b) and (vector := walk.vector(b, walk.widths[x])):
        if op in ("Sub", "Div"):
            with np.errstate(divide="ignore"):
                undone = np.negative if op == "Sub" else np.reciprocal
                vector = walk.constants.add(undone(walk.constants.get(vector)))
        return walk.emit(Elementwise(x, bias=vector) if op in ("Add", "Sub") else Elementwise(x, gain=vector))
    if op == "Div":
        raise NoMatch("it divides by an activation, outside a norm")
    if walk.widths[y := walk.broadcast(b, shape)] != walk.widths[x]:
        raise NoMatch("only one of its inputs is cut into heads")
    if op == "Sub":
        return walk.emit(Elementwise(y, Activation(after=-1.0), onto=x))
    return walk.emit(Elementwise(x, onto=y) if op == "Add" else Elementwise(x, times=y))


def _activation(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    x = walk.rows(node.inputs[0])
    if bias := walk.vector(optional(node, 1), walk.widths[x]):
        x = walk.emit(Elementwise(x, bias=bias))
    return walk.emit(Elementwise(x, activations.named(node)))


def _attention(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    facts, index = walk.facts, attribute(node, "index")
    attention = walk.attentions[index]
    _, q, k, v, mask, bias, cos, sin = (optional(node, each) for each in range(8))
    if not attention.packed and (k is None or facts.shape(q)[:2] != facts.shape(k)[:2]):
        raise NoMatch("it attends to other tokens than its queries'")
    sizes = [attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim]
    sizes.append(attention.kv_heads * attention.value_dim)
    parts = [walk.rows(each) for each in ((q,) if attention.packed else (q, k, v))]
    if [walk.widths[each] for each in parts] != ([sum(sizes)] if attention.packed else sizes):
        raise NoMatch("its heads do not lie side by side")
    x = parts[0] if attention.packed else walk.emit(Join(tuple((x, 0, walk.widths[x]) for x in parts)))
    named = [None if each is None else walk.host.output(each) for each in (mask or bias, cos, sin)]
    angles = (named[1], named[2]) if named[1] and named[2] else None
    return walk.emit(Attend(x, index, named[0], angles), attention.heads * attention.value_dim)


def _table(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    if kind(node) == "Gather":
        if attribute(node, "axis", 0) or not walk.tensors.is_constant(table := required(node, 0)):
            return _move(walk, node, value)
        walk.facts.shape(table, 2)
        matrix = walk.tensors.floats(table)
    else:
        walk.facts.shape(node.inputs[0], 2)
        if attribute(node, "gather_axis", 0) or attribute(node, "quantize_axis", 1) not in (1, -1):
            raise NoMatch("its blocks do not lie along the rows that it gathers")
        matrix = walk.tensors.blocks(node)
    return walk.emit(Gather((matrix,), walk.host.output(required(node, 1))))


def _move(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """Gather, Concat, Slice, Split and Transpose: of whole rows, or of columns."""
    facts, op = walk.facts, kind(node)
    if op == "Transpose" and (name := patches.embedding(walk, node)):
        return name
    data = node.inputs[: None if op == "Concat" else 1]
    rank = len(facts.shape(data[0]))
    if op == "Slice":
        axes = facts.ints(node, 3, "axes") or list(range(len(facts.sizes(node.inputs[1]))))
    elif op == "Transpose":
        axes = [axis for axis, old in enumerate(attribute(node, "perm", range(rank)[::-1])) if axis != old]
    else:
        axes = [attribute(node, "axis", 0)]
    if rank - 1 in (axis % rank for axis in axes):
        if len(axes) > 1 or op in ("Gather", "Transpose"):
            raise NoMatch("it reorders the last axis")
        return walk.emit(Join(_columns(walk, node, value)))
    if op == "Split":
        raise NoMatch("it splits the tokens")
    attributes, others = (
        {name: each.value for name, each in node.attributes.items()},
        node.inputs[len(data) :],
    )

    def move(numbers: list[ir.Value]) -> ir.Value:
        twin = walk.builder.op(op, *numbers, *others, **attributes)
        walk.measure_by(value, twin, {axis: axis for axis in range(len(facts.shape(value)) - 1)})
        return twin

    return walk.moved(data, move)


def _columns(walk: Walk, node: ir.Node, value: ir.Value) -> tuple[tuple[str, int, int], ...]:
    if kind(node) == "Concat":
        return tuple((walk.whole_rows(each), 0, walk.columns(each)) for each in node.inputs)
    x = walk.whole_rows(node.inputs[0])
    if kind(node) == "Split":
        first = sum(map(walk.columns, itertools.takewhile(lambda each: each is not value, node.outputs)))
    elif (walk.facts.ints(node, 4, "steps") or [1]) == [1]:
        first = slice((walk.facts.ints(node, 1, "starts") or [0])[0], None).indices(walk.widths[x])[0]
    else:
        raise NoMatch("it takes columns in steps")
    return ((x, first, first + walk.columns(value)),)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Cast", "Identity", *RESHAPES], _same),
    **dict.fromkeys(["MatMul", "Gemm", "ms.FusedMatMul", "ms.MatMulNBits"], _product),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Sigmoid", "Reciprocal"], _arithmetic),
    **dict.fromkeys(
        ["Relu", "Gelu", "Swish", "ms.Gelu", "ms.BiasGelu", "ms.FastGelu", "ms.QuickGelu"], _activation
    ),
    **dict.fromkeys(["Gather", "ms.GatherBlockQuantized"], _table),
    **dict.fromkeys(["Concat", "Slice", "Split", "Transpose"], _move),
    **dict.fromkeys(NORMS, norms.whole),
    **dict.fromkeys(SKIP_NORMS, norms.with_skip),
    "Expand": lambda walk, node, value: walk.broadcast(node.inputs[0], walk.facts.shape(value)),
    f"{DOMAIN}.{OP}": _attention,
}
