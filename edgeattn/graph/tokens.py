"""Which nodes of a decoder treat each token on its own, so that tokens may be dropped or mixed."""

from collections.abc import Iterable

import onnx_ir as ir

from edgeattn.graph import tidy
from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Fact, Facts
from edgeattn.graph.inference import learn
from edgeattn.graph.nodes import (
    BROADCASTING,
    CONVOLUTIONS,
    LINEAR_ATTENTIONS,
    NORMS,
    SKIP_NORMS,
    UNARY,
    attribute,
    kind,
)
from edgeattn.graph.ports import TOKENS
from edgeattn.graph.sizes import Poly, symbol, symbols_of
from edgeattn.program.manifest import ROWS

_MATMULS = {"MatMul", "Gemm", "MatMulInteger", "ms.MatMulNBits", "ms.FusedMatMul"}
_MATMULS |= {"ms.DynamicQuantizeMatMul", "ms.MatMulIntegerToFloat"}
_ALONG_AN_AXIS = {*NORMS, *SKIP_NORMS, "Concat", "Split", "ReduceMean", "Slice", "ms.GatedRMSNorm"}
_ALONG_TOKENS = {*CONVOLUTIONS, *LINEAR_ATTENTIONS, "Conv", "CumSum", "Trilu"}


def gather_rows(builder: Builder, logits: ir.Value) -> None:
    """Compute `logits` only for the tokens in ROWS, and drop the others as early as the graph allows.

    That is right after the last attention: what follows it in the last layer serves only the logits.
    """
    facts, graph = builder.facts, builder.graph
    tidy.remove_dead(graph)
    tail: dict[ir.Node, None] = {}
    for node in reversed(graph):
        wanted = all(value is logits or not value.is_graph_output() for value in node.outputs)
        readers = [reader for value in node.outputs for reader in value.consumers()]
        if wanted and all(reader in tail for reader in readers) and _is_tokenwise(facts, node):
            tail[node] = None

    rows = builder.input(ROWS, (symbol(ROWS),))
    for node in tail:
        for index, value in enumerate(node.inputs):
            if (
                value is not None
                and value.producer() not in tail
                and (axis := _axis(facts[value])) is not None
            ):
                node.replace_input_with(index, builder.op("Gather", value, rows, axis=axis))
    for node in reversed(tail):
        learn(facts, node)
    if logits.producer() not in tail:
        gathered = builder.op("Gather", logits, rows, axis=1)
        gathered.name, logits.name, gathered.type = logits.name, gathered.name, logits.type
        graph.outputs[graph.outputs.index(logits)] = gathered


def tokens_meet(facts: Facts, node: ir.Node) -> bool:
    """Whether this node lets a token's result depend on its place in the row, or on the other tokens.

    A graph that is right with a cache cannot do much of the kind: a token's result is the same however its
    sequence is cut into steps. What is left is counting positions, and reducing over them.
    """

    def per_token(values: Iterable[ir.Value | None]) -> bool:
        shapes = (facts[each].shape or () for each in values)
        return any(TOKENS in symbols_of(size) for shape in shapes for size in shape)

    if kind(node) in ("Shape", "Expand", "ConstantOfShape"):
        return False
    return kind(node) in _ALONG_TOKENS or per_token(node.inputs) != per_token(node.outputs)


def _axis(fact: Fact) -> int | None:
    """The axis of tokens, if it is the first that is not 1 and every other size is fixed."""
    shape = fact.shape or ()
    axes = [axis for axis, size in enumerate(shape) if isinstance(size, Poly)]
    plain = len(axes) == 1 and shape[axes[0]] == symbol(TOKENS) and set(shape[: axes[0]]) <= {1}
    return axes[0] if plain else None


def _is_fixed(facts: Facts, value: ir.Value | None) -> bool:
    fact = facts[value]
    varying = [*(fact.shape or ()), *(() if fact.contents is None else fact.contents.flat)]
    return value is None or (fact.shape is not None and not any(isinstance(each, Poly) for each in varying))


def _is_tokenwise(facts: Facts, node: ir.Node) -> bool:
    op = kind(node)
    values = [*node.inputs, *(each for each in node.outputs if each.uses() or each.is_graph_output())]
    if not all(_is_fixed(facts, each) or _axis(facts[each]) is not None for each in values):
        return False
    if op in UNARY or op in BROADCASTING:
        return True
    axis = _axis(facts[node.inputs[0]]) if node.inputs else None
    if axis is None or _axis(facts[node.outputs[0]]) is None or axis == len(facts.shape(node.inputs[0])) - 1:
        return False
    if op in _MATMULS:
        return not attribute(node, "transA") and all(_is_fixed(facts, each) for each in node.inputs[1:])
    if op in NORMS:
        return bool(attribute(node, "axis", -1) % len(facts.shape(node.inputs[0])) > axis)
    return op in _ALONG_AN_AXIS or op in ("Reshape", "DynamicQuantizeLinear")
