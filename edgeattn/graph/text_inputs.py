"""Settle the inputs that are always the same for a row of text, so that a decoder need not feed them.

num_logits_to_keep, logits_to_keep    every token's logits; ROWS chooses among them later
cache_position                        the positions
position_ids (3, batch, tokens)       time, height and width, which for text are all the position

A graph that keeps only the last token's logits gets those of every token back in the same way.
"""

import onnx_ir as ir

from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Facts
from edgeattn.graph.nodes import NORMS, attribute, kind, made_by, only_reader, optional
from edgeattn.graph.ports import TOKENS, Ports
from edgeattn.graph.schemas import unknown_part
from edgeattn.graph.sizes import symbol
from edgeattn.program.manifest import LOGITS_TO_KEEP, POSITION_IDS, POSITIONS

_HEAD = {
    "Add",
    "Cast",
    "Div",
    "Identity",
    "MatMul",
    "Mul",
    "Tanh",
    "ms.FusedMatMul",
    "ms.MatMulNBits",
    *NORMS,
}
_TO_THE_END = 2**31 - 1


def settle(builder: Builder, ports: Ports) -> None:
    """Before the graph is analysed, so that shapes follow from what is settled."""
    facts, tokens = builder.facts, symbol(TOKENS)
    for name, value in ports.inputs.items():
        shape, dtype = facts[value].shape, facts[value].dtype
        if shape is None or dtype is None:
            continue
        if name in LOGITS_TO_KEEP:
            _keep_all_logits(builder, value)
        elif (name, len(shape)) in (("cache_position", 1), (POSITION_IDS, 3)):
            positions = builder.input(POSITIONS, (1, tokens))
            if name == POSITION_IDS:
                _turn_by_one_row(value, positions)
                same = builder.op("Expand", positions, builder.sizes((shape[0], 1, 1)))
            else:
                same = builder.reshape(positions, (tokens,))
            value.replace_all_uses_with(builder.cast(same, dtype))
    _restore_all_logits(builder)
    builder.graph.sort()


def _keep_all_logits(builder: Builder, value: ir.Value) -> None:
    """It lists the tokens to keep, or counts them from the end, where 0 means all."""
    facts = builder.facts
    for node, index in list(value.uses()):
        lists_tokens = (kind(node), index, attribute(node, "axis")) == ("Gather", 1, 1)
        if lists_tokens and len(facts.shape(value)) == 1:
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
    if facts.shape(value) in ((), (1,)):
        zero = builder.constant([0] if facts.shape(value) else 0)
        value.replace_all_uses_with(builder.cast(zero, facts[value].dtype))


def _restore_all_logits(builder: Builder) -> None:
    """Take hidden[:, -1:] out from before the head."""
    facts, graph = builder.facts, builder.graph
    reader = next((each.producer() for each in graph.outputs if each.name == "logits"), None)
    while reader and kind(reader) in _HEAD and (value := reader.inputs[0]) and only_reader(value):
        if hidden := _before_last_token(facts, value):
            reader.replace_input_with(0, hidden)
            return
        reader = value.producer()


def _before_last_token(facts: Facts, value: ir.Value) -> ir.Value | None:
    def numbers(node: ir.Node) -> list[float | None]:
        return [facts.number(each) for each in node.inputs[1:]]

    if node := made_by(value, "Slice"):
        match numbers(node):
            case [-1, float(end), 1] | [-1, float(end), 1, 1] if end >= _TO_THE_END:
                return node.inputs[0]
    if (outer := made_by(value, "Unsqueeze")) and (node := made_by(outer.inputs[0], "Gather")):
        is_last = (numbers(outer), numbers(node), attribute(node, "axis")) == ([1], [-1], 1)
        return node.inputs[0] if is_last else None
    return None


def _turn_by_one_row(rows: ir.Value, positions: ir.Value) -> None:
    """With three equal rows, MRotaryEmbedding is RotaryEmbedding."""
    for node in rows.consumers():
        plain = kind(node) == "ms.MRotaryEmbedding" and not unknown_part(node)
        if plain and optional(node, 1) is rows and attribute(node, "scale", 1) == 1:
            node.op_type = "RotaryEmbedding"
            node.replace_input_with(1, positions)
            for name in ("mrope_section", "mrope_layout"):
                node.attributes.pop(name, None)
