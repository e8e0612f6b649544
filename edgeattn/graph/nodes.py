"""Small questions about the nodes of a graph."""

from typing import Any

import onnx_ir as ir

MICROSOFT = "com.microsoft"
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

# Ops whose every output element depends on the same element of each input, after broadcasting.
UNARY = {
    *("Abs", "Cast", "Ceil", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish"),
    *("Identity", "IsInf", "IsNaN", "LeakyRelu", "Log", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round"),
    *("Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Swish", "Tanh", "Clip", "CastLike"),
    *("ms.BiasGelu", "ms.FastGelu", "ms.Gelu", "ms.QuickGelu"),
}
COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
BROADCASTING = {"Add", "And", "Div", "Max", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Where", "Xor"}
BROADCASTING |= COMPARISONS
# Ops that keep the elements, in their order, and give them another shape.
RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
NORMS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
SKIP_NORMS = {"ms.SkipLayerNormalization", "ms.SkipSimplifiedLayerNormalization"}
CONVOLUTIONS = {"CausalConvWithState", "ms.CausalConvWithState"}
LINEAR_ATTENTIONS = {"LinearAttention", "ms.LinearAttention"}


class NoMatch(Exception):
    """An attention cannot be fused, or a graph lowered. The message says why."""


WRONG_GRAPH = (NoMatch, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What following a graph raises where an axis, a type or an attribute is not as its op requires."""


def kind(node: ir.Node | None) -> str:
    """The op's name, after "ms." for onnxruntime's own ops. "" for no node."""
    if node is None:
        return ""
    if not node.domain:
        return node.op_type
    return f"{'ms' if node.domain == MICROSOFT else node.domain}.{node.op_type}"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, index: int) -> ir.Value:
    if (value := optional(node, index)) is None:
        raise NoMatch(f"{node.op_type} lacks its input {index}")
    return value


def used_output(node: ir.Node, index: int) -> ir.Value | None:
    value = node.outputs[index] if index < len(node.outputs) else None
    return value if value is not None and (value.uses() or value.is_graph_output()) else None


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if kind(node) in kinds else None


def behind(value: ir.Value | None, *kinds: str) -> ir.Value | None:
    """What a chain of such nodes, each by its first input, made `value` of."""
    while node := made_by(value, *kinds):
        value = optional(node, 0)
    return value


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads `value`, if nothing else does and it is in the same graph."""
    readers = value.consumers()
    alone = len(readers) == 1 and not value.is_graph_output() and readers[0].graph is value.graph
    return readers[0] if alone else None


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def label(node: ir.Node) -> str:
    return node.name or f"{node.op_type} of {node.outputs[0].name}"
