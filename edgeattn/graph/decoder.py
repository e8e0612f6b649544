"""Fuse a decoder for generation: one row of tokens with no padding, and logits only where they are wanted."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from edgeattn.errors import Unsupported
from edgeattn.graph import source, text_inputs, tidy, tokens
from edgeattn.graph.context import weight_nbytes
from edgeattn.graph.embedding import gather_first
from edgeattn.graph.facts import PAST
from edgeattn.graph.feeds import derive_feeds
from edgeattn.graph.lengths import feed_length
from edgeattn.graph.nodes import attribute, made_by
from edgeattn.graph.ports import TOKENS
from edgeattn.graph.positions import feed_positions
from edgeattn.graph.rewrite import Rewrite
from edgeattn.graph.sizes import symbol
from edgeattn.graph.states import find_states
from edgeattn.program import manifest as names
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Generation, Unfused

_PER_TOKEN = {names.INPUT_IDS, names.POSITION_IDS, names.POSITIONS, names.ROWS, names.TICKET}
_PER_SEQUENCE = {names.ATTENTION_MASK, names.LENGTH}
_NO_DECODER = "so it is no text decoder: use edgeattn.InferenceSession"


def fuse(path: Path) -> Fused:
    loaded = source.load(path)
    _take_cache_branch(loaded.model.graph)
    rewrite = Rewrite(loaded, generating=True)
    facts, graph = rewrite.facts, rewrite.graph
    ids = rewrite.ports.inputs.get(names.INPUT_IDS)
    if ids is None:
        raise Unsupported(f"{path} has no input {names.INPUT_IDS}, {_NO_DECODER}")
    if encoded := [name for name in rewrite.ports.inputs if "encoder" in name]:
        raise Unsupported(f"{path} needs the input {encoded[0]!r}, {_NO_DECODER}")
    if facts[ids].shape != (1, symbol(TOKENS)):
        raise Unsupported(f"{path} fixes the shape of {ids.name} at {ids.shape}: export it with dynamic axes")
    text_inputs.settle(rewrite.builder, rewrite.ports)
    rewrite.analyse()
    logits = next((each for each in graph.outputs if each.name == "logits"), graph.outputs[0])
    shape = facts[logits].shape or ()
    if shape[:2] != (1, symbol(TOKENS)) or len(shape) != 3 or not isinstance(shape[2], int):
        raise Unsupported(f"{path} does not give logits for each token, {_NO_DECODER}")
    rewrite.fuse()

    taken = {name for each in rewrite.attentions for name in each.past or ()}
    states = find_states(facts, taken)
    unfused = _unfused_layers(rewrite, taken | {each.past for each in states})
    if states and not (unfused or rewrite.left or rewrite.attentions):
        raise Unsupported(
            f"{path} has recurrent layers and no attention, and a decoder needs at least one attention: "
            "use edgeattn.InferenceSession"
        )
    if not unfused and (rewrite.left or not rewrite.attentions):
        why = f"{rewrite.left[0].node!r} ({rewrite.left[0].reason})" if rewrite.left else "any attention"
        raise Unsupported(f"{path} can keep no cache for {why}, {_NO_DECODER}")
    presents = {name for each in unfused for name in each.present} | {each.present for each in states}
    graph.outputs[:] = [logits, *(each for each in graph.outputs if each.name in presents)]
    lengths = feed_length(rewrite.builder)
    cacheless = PAST not in facts.origins
    if not unfused:
        feed_positions(rewrite.builder)
    apart = not any(tokens.tokens_meet(facts, node) for node in graph)
    tokens.gather_rows(rewrite.builder, logits)
    _forget_shapes(graph)

    fused = rewrite.finish(lowers=True, states=states)
    inputs = {str(each.name) for each in graph.inputs if not each.is_initializer()}
    pasts = {name for each in unfused for name in each.past} | {each.past for each in states}
    for name in sorted(inputs - _PER_TOKEN - _PER_SEQUENCE - pasts):
        if not name.startswith(names.SHAPE_OF):
            raise Unsupported(f"{path} needs the input {name!r}, {_NO_DECODER}")
    mixes = apart and inputs <= _PER_TOKEN and all(each.mask == "none" for each in rewrite.attentions)
    if cacheless and not mixes:
        raise Unsupported(f"{path} has no past, and none can be added: export it with one")
    # Activations that are quantized by the range of the whole row would tie each sequence to its neighbours.
    mixes &= not any(node.op_type.startswith("DynamicQuantize") for node in graph)
    generation = Generation(
        str(graph.outputs[0].name),
        shape[2],
        mixes,
        unfused,
        weight_nbytes(facts),
        lengths.switch,
        states=states,
    )
    context = min(filter(None, (fused.manifest.context_length, lengths.limit)), default=None)
    manifest = replace(fused.manifest, generation=generation, context_length=context)
    if fused.lowered is not None:
        feeds = derive_feeds(fused.lowered, manifest)
        manifest = replace(manifest, generation=replace(generation, feeds=feeds))
    gather_first(rewrite.builder)  # for onnxruntime alone, so after all that reads the graph
    return replace(fused, graph=loaded.serialize(), manifest=manifest)


def _take_cache_branch(graph: ir.Graph) -> None:
    """A merged decoder is an If on an input. Its branch with a past also takes an empty one."""
    choice = made_by(graph.outputs[0], "If")
    if choice is None or choice.inputs[0] not in graph.inputs:
        return
    branch = attribute(choice, "then_branch")
    results, nodes, weights = list(branch.outputs), list(branch), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    graph.extend(nodes)
    for weight in weights:
        graph.register_initializer(weight)
    for old, result in zip(choice.outputs, results, strict=True):
        result.name, old.name = old.name, f"edgeattn/unused/{old.name}"
        old.replace_all_uses_with(result, replace_graph_outputs=True)
    tidy.remove_dead(graph)


def _unfused_layers(rewrite: Rewrite, taken: set[str]) -> tuple[Unfused, ...]:
    """The pasts that are not `taken`, each with the present of the same name."""
    facts = rewrite.facts
    pasts = [
        each for name, each in rewrite.ports.inputs.items() if name.startswith("past") and name not in taken
    ]
    outputs = {str(each.name).partition(".")[2]: str(each.name) for each in rewrite.graph.outputs}
    layers = []
    by_layer: dict[str, list[ir.Value]] = {}
    for each in pasts:  # some exporters list all keys first
        by_layer.setdefault(str(each.name).rpartition(".")[0], []).append(each)
    pasts = [each for layer in by_layer.values() for each in layer]
    for key, value in zip(pasts[::2], pasts[1::2], strict=False):
        past = (str(key.name), str(value.name))
        present = [outputs.get(name.partition(".")[2]) for name in past]
        match facts[key].shape, facts[value].shape, present:
            case (_, int(heads), _, int(dim)), (_, _, _, int(value_dim)), [str(keys), str(values)]:
                layers.append(Unfused(past, (keys, values), heads, dim, value_dim))
    return tuple(layers)


def _forget_shapes(graph: ir.Graph) -> None:
    """Declared sizes name a batch and count every token. onnxruntime would plan its buffers by them."""
    for value in graph.inputs:
        if value.name in (names.INPUT_IDS, names.POSITION_IDS, names.POSITIONS):
            value.shape = ir.Shape([1, TOKENS])
    for node in graph.all_nodes():
        for value in node.outputs:
            width = value.shape[2] if node.domain == names.DOMAIN and value.shape else None
            value.shape = None if width is None else ir.Shape([1, TOKENS, width])
