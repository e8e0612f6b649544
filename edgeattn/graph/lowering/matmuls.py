"""Matmuls with weights, and lookups in them."""

import numpy as np
import onnx_ir as ir

from edgeattn.graph.lowering import norms
from edgeattn.graph.lowering.walk import Walk
from edgeattn.graph.nodes import NoMatch, attribute, kind, optional, required
from edgeattn.program.ops import Activation, Elementwise, Gather, MatMul
from edgeattn.program.weights import Matrix

_INT8_ACTIVATIONS = 4


def of_floats(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """MatMul, Gemm, and onnxruntime's fused forms of both."""
    if any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB")):
        raise NoMatch("it transposes its activations")
    if not walk.tensors.is_constant(weights := required(node, 1)) or len(walk.facts.shape(weights)) != 2:
        raise NoMatch("its second factor is not a constant matrix")
    if (function := attribute(node, "activation")) not in (None, "Relu", "Sigmoid", "Tanh"):
        raise NoMatch(f"there is no kernel for its {function}")
    matrix = walk.tensors.floats(weights, transposed=not attribute(node, "transB"))
    y = walk.emit(MatMul(_factor(walk, node, matrix), (matrix,)))
    if (alpha := attribute(node, "alpha", 1)) != 1:
        y = walk.emit(Elementwise(y, Activation(after=alpha)))
    if bias := walk.vector(optional(node, 2), matrix.outputs, times=attribute(node, "beta", 1)):
        y = walk.emit(Elementwise(y, bias=bias))
    return walk.emit(Elementwise(y, Activation(function.lower()))) if function else y


def of_blocks(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """MatMulNBits. Kernels take whole zero points. A fraction of one multiplies its block's sum of inputs."""
    matrix = walk.tensors.blocks(node)
    x, rest = _factor(walk, node, matrix), None
    if (fractions := walk.tensors.fractions(node)) is not None:
        in_block = np.arange(matrix.inputs) // matrix.format.block == np.arange(fractions.inputs)[:, None]
        sums = walk.emit(MatMul(x, (walk.tensors.matrix(in_block.astype(np.float16)),)))
        rest = walk.emit(MatMul(sums, (fractions,)))
    bias = walk.vector(optional(node, 5), matrix.outputs)
    quantizes = attribute(node, "accuracy_level") == _INT8_ACTIVATIONS
    y = walk.emit(MatMul(x, (matrix,), bias=bias, quantizes_activations=quantizes))
    return walk.emit(Elementwise(y, residual=rest)) if rest else y


def lookup(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """A Gather of a table's rows, or a GatherBlockQuantized."""
    if kind(node) == "Gather":
        return _rows_of(walk, required(node, 0), required(node, 1))
    walk.facts.shape(node.inputs[0], 2)
    if attribute(node, "gather_axis", 0) or attribute(node, "quantize_axis", 1) not in (1, -1):
        raise NoMatch("its blocks do not lie along the rows that it gathers")
    return walk.emit(Gather((walk.tensors.blocks(node),), walk.host.output(required(node, 1))))


def embedding(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    """EmbedLayerNormalization's outputs: the norm of a sum of three lookups, the lengths, and that sum."""
    builder = walk.builder
    ids, types, words, places, segments, gain, bias, mask, positions = (optional(node, n) for n in range(9))
    shape = walk.facts.shape(ids, 2)
    positions = builder.op("Expand", positions or builder.positions(shape[1]), builder.sizes(shape))
    total = _rows_of(walk, words, ids)
    for table, indices in [(places, positions), *([(segments, types)] if types else [])]:
        total = walk.emit(Elementwise(_rows_of(walk, table, indices), residual=total))
    if mask and len(node.outputs) > 1:
        real = builder.cast(builder.op("Equal", mask, builder.constant(1, np.int32)), ir.DataType.INT32)
        if walk.facts.opset < 13:
            lengths = builder.op("ReduceSum", real, axes=[1], keepdims=0)
        else:
            lengths = builder.op("ReduceSum", real, builder.constant([1]), keepdims=0)
        walk.host.substitute(node.outputs[1], lengths)
    return total if value.index() else norms.emit(walk, node, total, gain, bias)


def _factor(walk: Walk, node: ir.Node, matrix: Matrix) -> str:
    if walk.widths[x := walk.whole_rows(node.inputs[0])] != matrix.inputs:
        raise NoMatch("its factors do not fit each other")
    return x


def _rows_of(walk: Walk, table: ir.Value | None, indices: ir.Value | None) -> str:
    if table is None or indices is None:
        raise NoMatch("it lacks a table or its indices")
    walk.facts.shape(table, 2)
    return walk.emit(Gather((walk.tensors.floats(table),), walk.host.output(indices)))
