"""Find what a decoder keeps from step to step beside keys and values: inputs that come back as outputs."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from edgeattn.graph.facts import Facts
from edgeattn.graph.nodes import (
    CONVOLUTIONS,
    FLOATS,
    LINEAR_ATTENTIONS,
    attribute,
    kind,
    optional,
    used_output,
)
from edgeattn.graph.ports import input_behind, output_ahead
from edgeattn.program.manifest import Recurrence

_PAST, _PRESENT = 3, 1  # the input and the output of both ops


def find_states(facts: Facts, taken: Collection[str]) -> tuple[Recurrence, ...]:
    """`taken` are the pasts of attentions. A state is known by its op, or else by its name."""
    graph = facts.source.model.graph
    found = {past: (present, False) for past, present in _named(graph) if past.name not in taken}
    for node in graph:
        if ports := ports_of(facts, node):
            found[ports[0]] = (ports[1], kind(node) in CONVOLUTIONS and not attribute(node, "channels_last"))
    states = []
    for past, (present, transposed) in found.items():
        batch, *sizes = facts[past].shape or (None,)
        shape = [size for size in sizes if isinstance(size, int) and size > 0]
        if batch == 1 and shape == sizes and len(shape) > transposed and facts[past].dtype in FLOATS:
            if transposed:
                shape[-2:] = shape[-1], shape[-2]
            states.append(Recurrence(str(past.name), str(present.name), tuple(shape), transposed))
    return tuple(states)


def ports_of(facts: Facts, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The model's input and output for the state of a convolution or a linear attention."""
    if kind(node) not in (*CONVOLUTIONS, *LINEAR_ATTENTIONS):
        return None
    past, updated = input_behind(facts, optional(node, _PAST)), used_output(node, _PRESENT)
    present = updated and output_ahead(updated)
    return (past, present) if past and present else None


def _named(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value]]:
    """As in past_conv.0 and present_conv.0."""
    outputs = {each.name: each for each in graph.outputs}
    for past in graph.inputs:
        name = str(past.name)
        if name.startswith("past") and not name.endswith(("key", "value")):
            renamed = (name.replace(prefix, "present", 1) for prefix in ("past_key_values", "past"))
            if present := next((outputs[each] for each in renamed if each != name and each in outputs), None):
                yield past, present
