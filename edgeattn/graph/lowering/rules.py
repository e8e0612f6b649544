"""The ops for each kind of node."""

import numpy as np
import onnx_ir as ir

from edgeattn.graph.lowering import activations, columns, heads, matmuls, norms, patches, recurrent
from edgeattn.graph.lowering.walk import Rule, Walk
from edgeattn.graph.nodes import (
    CONVOLUTIONS,
    LINEAR_ATTENTIONS,
    NORMS,
    RESHAPES,
    SKIP_NORMS,
    NoMatch,
    attribute,
    kind,
    optional,
    required,
)
from edgeattn.graph.shapes import permutation
from edgeattn.graph.sizes import product
from edgeattn.program.manifest import DOMAIN, OP
from edgeattn.program.ops import Activation, Attend, Elementwise, Gather, Join


def _same(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """Devices compute in float32 whatever the graph's type is, and a reshape moves nothing."""
    if walk.widths[x := walk.rows(node.inputs[0])] % walk.columns(value):
        raise NoMatch("it joins the rows of several tokens")
    return x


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
        return walk.emit(Elementwise(y, Activation(after=-1.0), residual=x))
    return walk.emit(Elementwise(x, residual=y) if op == "Add" else Elementwise(x, times=y))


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
    sizes = [sum(sizes)] if attention.packed else sizes[:1] if attention.shared else sizes
    parts = [walk.rows(each) for each in (q, k, v)[: len(sizes)]]
    if [walk.widths[each] for each in parts] != sizes:
        raise NoMatch("its heads do not lie side by side")
    x = parts[0] if len(parts) == 1 else walk.emit(Join(tuple((x, 0, walk.widths[x]) for x in parts)))
    named = [None if each is None else walk.host.output(each) for each in (mask or bias, cos, sin)]
    angles = (named[1], named[2]) if named[1] and named[2] else None
    return walk.emit(
        Attend(x, index, named[0], angles, attention.shared), attention.heads * attention.value_dim
    )


def _gather(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    is_lookup = not attribute(node, "axis", 0) and walk.tensors.is_constant(node.inputs[0])
    return (matmuls.lookup if is_lookup else _move)(walk, node, value)


def _transpose(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    shape = walk.facts.shape(node.inputs[0])
    order = [axis for axis in permutation(node, len(shape)) if shape[axis] != 1]
    if name := patches.embedding(walk, node):
        return name
    if order == sorted(order):  # as with one head of keys
        return _same(walk, node, value)
    if permutation(node, len(shape)) == [0, 2, 1] and not isinstance(shape[2], int):
        return recurrent.transposed(walk, node.inputs[0])
    return heads.unmoved(walk, node) or _move(walk, node, value)


def _move(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """Gather, Concat, Slice, Split and Transpose: of whole rows, or of columns."""
    facts, op = walk.facts, kind(node)
    data = node.inputs[: None if op == "Concat" else 1]
    rank = len(facts.shape(data[0]))
    if op == "Slice":
        axes = facts.ints(node, 3, "axes") or list(range(len(facts.sizes(node.inputs[1]))))
    elif op == "Transpose":
        axes = [axis for axis, old in enumerate(permutation(node, rank)) if axis != old]
    else:
        axes = [attribute(node, "axis", 0)]
    shape, axes = facts.shape(data[0]), [axis % rank for axis in axes]
    if len(axes) == 1 and op != "Concat" and columns.are_cut(walk, data[0], axis := axes[0]):
        size, inner = int(shape[axis]), int(product(shape[axis + 1 :]))  # type: ignore[arg-type]
        return columns.taken(walk, node, value, walk.rows(data[0]), axis, size, inner)
    if rank - 1 in axes:
        if op != "Concat":
            raise NoMatch("it reorders the last axis")
        return walk.emit(Join(tuple((walk.whole_rows(each), 0, walk.columns(each)) for each in data)))
    if op == "Split":
        raise NoMatch("it splits the tokens")
    one_row = op == "Gather" and set(shape[: axes[0]]) <= {1} and not walk.tensors.is_constant(data[0])
    if one_row and walk.widths[x := walk.rows(data[0])] == product(shape[axes[0] + 1 :]):
        return walk.emit(Gather((x,), walk.host.output(required(node, 1))))
    attributes = {name: each.value for name, each in node.attributes.items()}

    def move(numbers: list[ir.Value]) -> ir.Value:
        twin = walk.builder.op(op, *numbers, *node.inputs[len(data) :], **attributes)
        walk.measure_by(value, twin, {axis: axis for axis in range(len(facts.shape(value)) - 1)})
        return twin

    return walk.moved(data, move)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Cast", "Identity", *RESHAPES], _same),
    **dict.fromkeys(["MatMul", "Gemm", "ms.FusedMatMul", "ms.FusedGemm"], matmuls.of_floats),
    "ms.MatMulNBits": matmuls.of_blocks,
    "ms.GatherBlockQuantized": matmuls.lookup,
    "ms.EmbedLayerNormalization": matmuls.embedding,
    "Gather": _gather,
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Sigmoid", "Reciprocal"], _arithmetic),
    **dict.fromkeys(
        ["Relu", "Gelu", "Swish", "ms.Gelu", "ms.BiasGelu", "ms.FastGelu", "ms.QuickGelu"], _activation
    ),
    **dict.fromkeys(["Concat", "Slice", "Split"], _move),
    "Transpose": _transpose,
    **dict.fromkeys(NORMS, norms.whole),
    **dict.fromkeys(SKIP_NORMS, norms.with_skip),
    "ms.GatedRMSNorm": norms.gated,
    "LpNormalization": norms.to_length_one,
    **dict.fromkeys(CONVOLUTIONS, recurrent.convolution),
    **dict.fromkeys(LINEAR_ATTENTIONS, recurrent.delta_rule),
    "Expand": lambda walk, node, value: walk.broadcast(node.inputs[0], walk.facts.shape(value)),
    f"{DOMAIN}.{OP}": _attention,
}
