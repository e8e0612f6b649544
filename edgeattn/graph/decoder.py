"""Fuse a decoder for generation: one row of tokens with no padding, and logits only where they are wanted."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from edgeattn.errors import Unsupported
from edgeattn.graph import source, tidy, tokens
from edgeattn.graph.facts import PAST
from edgeattn.graph.manifest import (
    ATTENTION_MASK,
    INPUT_IDS,
    LENGTH,
    POSITION_IDS,
    POSITIONS,
    ROWS,
    SHAPE_OF,
    TICKET,
    Fused,
    Generation,
)
from edgeattn.graph.nodes import COMPARISONS, kind
from edgeattn.graph.ports import TOKENS
from edgeattn.graph.rewrite import Rewrite
from edgeattn.graph.sizes import symbol

_PER_TOKEN = {INPUT_IDS, POSITION_IDS, POSITIONS, ROWS, TICKET}


def fuse(path: Path) -> Fused:
    rewrite = Rewrite(source.load(path), generating=True)
    facts, graph = rewrite.facts, rewrite.graph
    ids = rewrite.ports.inputs.get(INPUT_IDS)
    if ids is None:
        raise Unsupported(f"{path} has no input {INPUT_IDS}, so it is no text decoder: use InferenceSession")
    if facts[ids].shape != (1, symbol(TOKENS)):
        raise Unsupported(
            f"{path} fixes the shape of {INPUT_IDS} at {ids.shape}: export it with dynamic axes"
        )
    rewrite.analyse()
    logits = next((each for each in graph.outputs if each.name == "logits"), graph.outputs[0])
    _count_whole_prompt(rewrite)
    rewrite.fuse()

    shape = facts[logits].shape or ()
    if rewrite.left or not rewrite.attentions:
        why = f"{rewrite.left[0].node}: {rewrite.left[0].reason}" if rewrite.left else "it has none"
        raise Unsupported(f"{path} has no attention that edgeattn can generate with ({why})")
    if shape[:2] != (1, symbol(TOKENS)) or len(shape) != 3 or not isinstance(shape[2], int):
        raise Unsupported(f"{path} does not give logits for each token, so it is no text decoder")
    graph.outputs[:] = [logits]
    tidy.remove_dead(graph)
    apart = not any(tokens.tokens_meet(facts, node) for node in graph)
    tokens.gather_rows(rewrite.builder, logits)
    _forget_shapes(graph)

    fused = rewrite.finish()
    inputs = {str(each.name) for each in graph.inputs if not each.is_initializer()}
    for name in sorted(inputs - _PER_TOKEN - {ATTENTION_MASK, LENGTH}):
        if not name.startswith(SHAPE_OF):
            raise Unsupported(
                f"{path} needs the input {name!r}, which text does not give: use InferenceSession"
            )
    mixes = apart and inputs <= _PER_TOKEN and all(each.mask == "none" for each in rewrite.attentions)
    generation = Generation(str(graph.outputs[0].name), shape[2], mixes)
    return replace(fused, manifest=replace(fused.manifest, generation=generation))


def _count_whole_prompt(rewrite: Rewrite) -> None:
    """A graph that picks its RoPE by the sequence's length must pick the same for every slice of a prompt."""
    for node in list(rewrite.graph):
        if kind(node) in COMPARISONS and any(kind(each) == "If" for each in node.outputs[0].consumers()):
            for index, value in enumerate(node.inputs):
                contents = rewrite.facts[value].contents
                if contents is not None and contents.tolist() == symbol(PAST) + symbol(TOKENS):
                    node.replace_input_with(index, rewrite.builder.input(LENGTH, ()))


def _forget_shapes(graph: ir.Graph) -> None:
    """Declared sizes name a batch and count every token. onnxruntime would plan its buffers by them."""
    for value in graph.inputs:
        if value.name in (INPUT_IDS, POSITION_IDS, POSITIONS):
            value.shape = ir.Shape([1, TOKENS])
    for node in graph.all_nodes():
        for value in node.outputs:
            ours = node.domain == "edgeattn" and value.shape is not None
            value.shape = ir.Shape([1, TOKENS, value.shape[2]]) if ours else None  # type: ignore[index]
