"""Put Linear nodes where a decoder multiplies by quantised weights.

    [Normed][Gated]Linear[Add](x, codes, scales, norm?, gate_codes?, gate_scales?, addend?) -> out
        attributes: epsilon, and MatMulNBits' K, N and bits

    x -> RMS norm -+-> MatMulNBits ---------> Mul -> Add -> out
                   +-> MatMulNBits -> SiLU ---^       ^-- a bias, or the residual stream

Each node is also a call of a function that spells it in onnxruntime's ops. The bridge registers its kernel
only on processors that it has one for, so the same graph runs anywhere.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from edgeattn.graph import tidy
from edgeattn.graph.facts import Facts
from edgeattn.graph.nodes import MICROSOFT, attribute, kind, made_by, only_reader, optional, used_output

DOMAIN = "edgeattn.linear"

_BLOCK, _INT8_ACTIVATIONS = 32, 4
_MOST_AXES = 4
_OLDEST_OPSET, _AXES_AS_INPUT = 13, 18
_FIRST_WITH_FUNCTIONS = 8  # IR version


@dataclass(frozen=True)
class _Linear:
    """The value `out`, as one node could compute it."""

    out: ir.Value
    x: ir.Value
    weights: tuple[ir.Value, ir.Value]
    norm: ir.Value | None = None
    epsilon: float = 0.0
    gate: tuple[ir.Value, ir.Value] | None = None
    addend: ir.Value | None = None

    @property
    def op_type(self) -> str:
        """A name for each function, since onnxruntime 1.23 confuses overloads."""
        normed, gated, adds = (each is not None for each in (self.norm, self.gate, self.addend))
        return f"{'Normed' * normed}{'Gated' * gated}Linear{'Add' * adds}"

    @property
    def inputs(self) -> list[ir.Value | None]:
        return [self.x, *self.weights, self.norm, *(self.gate or (None, None)), self.addend]


def fuse_linears(facts: Facts) -> None:
    if facts.opset < _OLDEST_OPSET:
        return
    model = facts.source.model
    graph, found = model.graph, dict[ir.Value | None, _Linear]()
    for node in list(graph):
        _split_skip_norm(facts, node)
    for node in graph:
        if linear := _product(facts, node) or _gated(facts, node, found) or _added(facts, node, found):
            found[linear.out] = linear
    # Each is put in, and those that a later one took in are then dead.
    results: dict[ir.Value | None, ir.Value] = {}
    for linear in found.values():
        call = _call(facts, linear, [results.get(each, each) for each in linear.inputs])
        results[linear.out] = _substitute(facts, linear.out, call)
    tidy.remove_dead(graph)
    called = {node.op_identifier() for node in graph}
    for key in model.functions.keys() - called:
        del model.functions[key]
    if found:
        model.opset_imports[DOMAIN] = 1
        model.ir_version = max(model.ir_version, _FIRST_WITH_FUNCTIONS)


def _substitute(facts: Facts, old: ir.Value, node: ir.Node) -> ir.Value:
    """`node` goes before the maker of `old`, and its output takes over."""
    maker, new = old.producer(), node.outputs[0]
    assert maker is not None and maker.graph is not None
    node.name = f"edgeattn/{node.op_type}_{next(facts.numbers)}"
    new.name, new.dtype, old.name = old.name, ir.DataType.FLOAT, f"{node.name}/before"
    facts.known[new] = facts[old]
    maker.graph.insert_before(maker, node)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    return new


def _split_skip_norm(facts: Facts, node: ir.Node) -> None:
    """Where the sum can join the product before it, and the norm those after it."""
    if kind(node) != "ms.SkipSimplifiedLayerNormalization" or optional(node, 3) is not None:
        return
    first, second, weight = node.inputs[:3]
    normed = node.outputs[0]
    if used_output(node, 1) or used_output(node, 2) or facts[first].shape != facts[second].shape:
        return
    if not all(_product(facts, each) for each in normed.consumers()):
        return
    if len(node.outputs) < 4:
        node.resize_outputs(4)
    facts.known[node.outputs[3]] = facts[first]
    node.outputs[3].name = node.outputs[3].name or f"edgeattn/sum_{next(facts.numbers)}"
    total = _substitute(facts, node.outputs[3], ir.node("Add", [first, second]))
    attributes = {"epsilon": attribute(node, "epsilon", 1e-12), "axis": -1}
    _substitute(facts, normed, ir.node("SimplifiedLayerNormalization", [total, weight], attributes))
    tidy.remove_if_dead([node])


def _product(facts: Facts, node: ir.Node) -> _Linear | None:
    """Only one that already rounds its activations to int8, in the blocks that the kernels do."""
    if kind(node) != "ms.MatMulNBits" or any(each is not None for each in node.inputs[3:5]):
        return None
    x, codes, scales = (optional(node, index) for index in range(3))
    bits, inputs, outputs = attribute(node, "bits", 4), attribute(node, "K", 0), attribute(node, "N", 0)
    if x is None or codes is None or scales is None or bits not in (4, 8) or not inputs * outputs:
        return None
    if (attribute(node, "block_size"), attribute(node, "accuracy_level")) != (_BLOCK, _INT8_ACTIVATIONS):
        return None
    shape, blocks, bias = facts[x].shape or (), inputs // _BLOCK, optional(node, 5)
    if not (
        len(shape) <= _MOST_AXES
        and shape[-1:] == (blocks * _BLOCK,) == (inputs,)
        and _constant_shape(facts, codes, ir.DataType.UINT8) == (outputs, blocks, _BLOCK * bits // 8)
        and math.prod(_constant_shape(facts, scales)) == outputs * blocks
        and (bias is None or facts[bias].shape == (outputs,))
    ):
        return None
    linear = _Linear(node.outputs[0], x, (codes, scales), addend=bias)
    norm = made_by(x, "SimplifiedLayerNormalization", "RMSNormalization")
    if norm is None or x.index() or attribute(norm, "axis", -1) not in (-1, len(shape) - 1):
        return linear
    before, weight = optional(norm, 0), optional(norm, 1)
    if (
        before is None
        or facts[before].dtype != ir.DataType.FLOAT
        or _constant_shape(facts, weight) != (inputs,)
    ):
        return linear
    return replace(linear, x=before, norm=weight, epsilon=attribute(norm, "epsilon", 1e-5))


def _gated(facts: Facts, node: ir.Node, found: dict[ir.Value | None, _Linear]) -> _Linear | None:
    for active, other in _both_ways(node, "Mul"):
        gate, up = found.get(_before_silu(active)), found.get(other)
        if gate is None or up is None or not (only_reader(up.out) and only_reader(active)):
            continue
        alike = replace(gate, out=up.out, weights=up.weights) == up and not (up.gate or up.addend)
        if alike and facts[gate.weights[0]].shape == facts[up.weights[0]].shape:
            return replace(up, out=node.outputs[0], gate=gate.weights)
    return None


def _added(facts: Facts, node: ir.Node, found: dict[ir.Value | None, _Linear]) -> _Linear | None:
    for product, addend in _both_ways(node, "Add"):
        linear, shape = found.get(product), facts[product].shape
        if linear is None or linear.addend or not shape or product is addend or not only_reader(product):
            continue
        if facts[addend].shape in (shape, shape[-1:]):
            return replace(linear, out=node.outputs[0], addend=addend)
    return None


def _before_silu(value: ir.Value) -> ir.Value | None:
    if (node := made_by(value, "ms.QuickGelu", "Swish")) is not None:
        return node.inputs[0] if attribute(node, "alpha", 1.0 if kind(node) == "Swish" else 0) == 1 else None
    for x, other in _both_ways(value.producer(), "Mul"):
        if (sigmoid := made_by(other, "Sigmoid")) is not None and sigmoid.inputs[0] is x:
            return x
    return None


def _both_ways(node: ir.Node | None, op: str) -> list[tuple[ir.Value, ir.Value]]:
    match node.inputs if node is not None and kind(node) == op else ():
        case (ir.Value() as a, ir.Value() as b):
            return [(a, b), (b, a)]
    return []


def _constant_shape(
    facts: Facts, value: ir.Value | None, dtype: ir.DataType = ir.DataType.FLOAT
) -> tuple[int, ...]:
    """(0,) unless it is a constant of this type that no feed can replace."""
    tensor = None if value is None or value.is_graph_input() else facts.tensor(value)
    return (0,) if tensor is None or tensor.dtype != dtype else tuple(tensor.shape.numpy())


def _call(facts: Facts, linear: _Linear, inputs: list[ir.Value | None]) -> ir.Node:
    outputs, blocks, block_bytes = _constant_shape(facts, linear.weights[0], ir.DataType.UINT8)
    sizes = {"K": blocks * _BLOCK, "N": outputs, "bits": block_bytes * 8 // _BLOCK}
    node = ir.node(linear.op_type, inputs, {**sizes, "epsilon": linear.epsilon}, domain=DOMAIN)
    functions = facts.source.model.functions
    if node.op_identifier() not in functions:
        functions[node.op_identifier()] = _function(linear, facts.opset)
    return node


def _function(linear: _Linear, opset: int) -> ir.Function:
    names = ("x", "codes", "scales", "norm", "gate_codes", "gate_scales", "addend")
    x, codes, scales, norm, gate_codes, gate_scales, addend = inputs = [ir.val(name) for name in names]
    sizes = {name: ir.RefAttr(name, name, ir.AttributeType.INT) for name in ("K", "N", "bits")}
    nodes: list[ir.Node] = []

    def op(op_type: str, *operands: ir.Value, domain: str = "", **attributes: Any) -> ir.Value:
        nodes.append(ir.node(op_type, operands, attributes, domain=domain))
        return nodes[-1].outputs[0]

    def product(*operands: ir.Value) -> ir.Value:
        rounding = {"block_size": _BLOCK, "accuracy_level": _INT8_ACTIVATIONS}
        return op("MatMulNBits", *operands, domain=MICROSOFT, **sizes, **rounding)

    if linear.norm is not None:
        # SimplifiedLayerNormalization in a function crashes onnxruntime, which fuses these into one itself.
        squares = op("Pow", x, op("Constant", value_float=2.0))
        if opset < _AXES_AS_INPUT:
            mean = op("ReduceMean", squares, axes=[-1])
        else:
            mean = op("ReduceMean", squares, op("Constant", value_ints=[-1]))
        epsilon = op("Constant", value_float=ir.RefAttr("value_float", "epsilon", ir.AttributeType.FLOAT))
        x = op("Mul", op("Div", x, op("Sqrt", op("Add", mean, epsilon))), norm)
    out = product(x, codes, scales)
    if linear.gate is not None:
        gate = product(x, gate_codes, gate_scales)
        out = op("Mul", op("Mul", gate, op("Sigmoid", gate)), out)
    if linear.addend is not None:
        out = op("Add", out, addend)

    body = ir.Graph(inputs, [out], nodes=nodes, opset_imports={"": opset, MICROSOFT: 1})
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in (*sizes, "epsilon")]
    return ir.Function(DOMAIN, linear.op_type, graph=body, attributes=declared)
