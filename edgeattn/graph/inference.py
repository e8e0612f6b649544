"""Learn the facts of a node's outputs from those of its inputs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from edgeattn.errors import BadInput
from edgeattn.graph import contents
from edgeattn.graph.facts import Fact, Facts, at_most_small, is_named
from edgeattn.graph.nodes import COMPARISONS, RESHAPES, WRONG_GRAPH, attribute, kind, label, subgraphs
from edgeattn.graph.shapes import RULES, Sizes

MAX_ELEMENTS = 2**31
_MAX_RANK = 32
_TYPES = {
    **dict.fromkeys([*COMPARISONS, "IsInf", "IsNaN"], ir.DataType.BOOL),
    "Shape": ir.DataType.INT64,
    "MatMulInteger": ir.DataType.INT32,
    "ms.MatMulIntegerToFloat": ir.DataType.FLOAT,
}
_TYPE_OF_INPUT = {
    **dict.fromkeys(["CastLike", "Where", "ms.DequantizeLinear"], 1),
    **dict.fromkeys(["ms.EmbedLayerNormalization", "ms.GatherBlockQuantized", "ms.QAttention"], 2),
    "ms.QuantizeLinear": 2,
    "LayerNormalization": 1,
    "RMSNormalization": 1,
    "SimplifiedLayerNormalization": 1,
}
_KEEP_SCORES = {"Add", "Cast", "Div", "Max", "Mul", "Sub", "Tanh", "Where", *RESHAPES}


def learn(facts: Facts, node: ir.Node) -> None:
    """What cannot be worked out stays unknown: onnxruntime is the judge of whether a node is valid."""
    op = kind(node)
    if op == "Constant":
        return
    outputs: Sequence[tuple[ir.DataType | None, Sizes | None]] = []
    if op in RULES:
        with suppress(*WRONG_GRAPH):
            outputs = [(_type(facts, node), None)]
            outputs = [(outputs[0][0], shape) for shape in RULES[op](facts, node)]
    if op == "If":
        outputs = _common_to_branches(facts, node)
    elif not node.domain and not subgraphs(node) and (not outputs or outputs[0][1] is None):
        with suppress(*WRONG_GRAPH, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            outputs = _ask_onnx(facts, node)

    for index, value in enumerate(node.outputs):
        dtype, sizes = outputs[index] if index < len(outputs) else (None, None)
        if op == "ms.EmbedLayerNormalization" and index == 1:
            dtype = ir.DataType.INT32
        if sizes is None:
            sizes = facts.declared(value)
        if sizes is None or len(sizes) > _MAX_RANK:
            facts.known[value] = Fact(dtype or value.dtype)
            continue
        shape = facts.filled(value, sizes)
        fact = Fact(dtype or value.dtype, shape)
        if op in ("ConstantOfShape", "Expand", "Range", "Tile") or len(node.inputs) > 1:
            _refuse_if_huge(facts, node, fact)
        if len(node.outputs) == 1 and at_most_small(shape):
            with suppress(*WRONG_GRAPH):
                fact = replace(fact, contents=contents.evaluate(facts, node, fact))
        facts.known[value] = fact

    if op in ("MatMul", "MatMulInteger", "ms.FusedMatMul"):
        if all(len(facts[each].shape or ()) > 2 for each in node.inputs[:2]) and _feeds_softmax(node, 12):
            facts.scores.update(node.outputs)
    elif op in _KEEP_SCORES and not facts.scores.isdisjoint(node.inputs):
        facts.scores.update(node.outputs)


def _feeds_softmax(node: ir.Node, steps: int) -> bool:
    for _ in range(steps):
        readers = [each for each in node.outputs[0].consumers() if kind(each) in (*_KEEP_SCORES, "Softmax")]
        if not readers or kind(readers[0]) == "Softmax":
            return bool(readers)
        node = readers[0]
    return False


def _refuse_if_huge(facts: Facts, node: ir.Node, fact: Fact) -> None:
    count = math.prod(size for size in fact.shape or () if isinstance(size, int))
    if count > MAX_ELEMENTS:
        raise BadInput(
            f"{facts.source.name} would build a tensor of {count} elements at {label(node)!r}, "
            f"and the limit is {MAX_ELEMENTS}: export it again"
        )


def _type(facts: Facts, node: ir.Node) -> ir.DataType | None:
    op = kind(node)
    if op == "Cast":
        return ir.DataType(attribute(node, "to"))
    if op == "ConstantOfShape":
        return attribute(node, "value").dtype if "value" in node.attributes else ir.DataType.FLOAT
    return _TYPES.get(op) or facts[node.inputs[_TYPE_OF_INPUT.get(op, 0)]].dtype


def _common_to_branches(facts: Facts, node: ir.Node) -> list[tuple[ir.DataType | None, Sizes | None]]:
    """A symbol from inside a branch means nothing outside it."""
    branches = subgraphs(node)
    if (taken := facts.number(node.inputs[0])) is not None:
        branches = [attribute(node, "then_branch" if taken else "else_branch")]
    outputs: list[tuple[ir.DataType | None, Sizes | None]] = []
    for values in zip(*(branch.outputs for branch in branches), strict=False):
        a, b = facts[values[0]].shape, facts[values[-1]].shape
        sizes = None
        if a is not None and b is not None and len(a) == len(b):
            sizes = [m if m == n and is_named(m) else None for m, n in zip(a, b, strict=True)]
        outputs.append((facts[values[0]].dtype, sizes))
    return outputs


def _ask_onnx(facts: Facts, node: ir.Node) -> list[tuple[ir.DataType | None, Sizes | None]]:
    """The onnx package carries a size through by its name, though it cannot compute with one."""
    types, data, named = {}, {}, {}
    names = ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)]
    for name, value in zip(names, node.inputs, strict=True):
        if name:
            fact = facts[value]
            named.update({str(size): size for size in fact.shape or ()})
            sizes = None if fact.shape is None else [n if isinstance(n, int) else str(n) for n in fact.shape]
            types[name] = onnx.helper.make_tensor_type_proto(fact.dtype.value, sizes)  # type: ignore[union-attr]
            if fact.contents is not None and (array := facts.array(value)) is not None:
                data[name] = onnx.numpy_helper.from_array(np.asarray(array, fact.dtype.numpy()))  # type: ignore[union-attr]
    proto = onnx.helper.make_node(node.op_type, names, [f"out{n}" for n in range(len(node.outputs))])
    proto.attribute.extend(ir.serde.serialize_attribute(each) for each in node.attributes.values())
    if not onnx.defs.has(node.op_type, facts.opset):
        return []
    schema = onnx.defs.get_schema(node.op_type, facts.opset)
    opsets = [onnx.helper.make_opsetid("", facts.opset)]
    found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)

    outputs: list[tuple[ir.DataType | None, Sizes | None]] = []
    for name in proto.output:
        tensor = found.get(name, onnx.TypeProto()).tensor_type
        dims = [d.dim_value if d.HasField("dim_value") else named.get(d.dim_param) for d in tensor.shape.dim]
        dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
        outputs.append((dtype, dims if tensor.HasField("shape") else None))
    return outputs
