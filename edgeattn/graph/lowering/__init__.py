"""Lower a fused graph to a program, or say which of its nodes is in the way.

From the outputs backward, each node becomes the plainest op that computes it (`rules`). Then neighbours are
folded together (`folding`). The graph is left as it was.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from edgeattn.graph import tidy
from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Facts
from edgeattn.graph.lowering.folding import fold
from edgeattn.graph.lowering.host import Host
from edgeattn.graph.lowering.rules import RULES
from edgeattn.graph.lowering.walk import Walk
from edgeattn.graph.manifest import OP, Attention, Cache, Lowered
from edgeattn.graph.nodes import WRONG_GRAPH, NoMatch, attribute, made_by
from edgeattn.op.program import Gather, Output, Program, Routine, operands
from edgeattn.op.weights import Constants

_OUTPUT_TYPES = {ir.DataType.FLOAT: "float32", ir.DataType.FLOAT16: "float16"}


def lower(
    facts: Facts, attentions: Sequence[Attention], caches: Sequence[Cache], *, generating: bool
) -> Lowered | str:
    graph, origins, constants = facts.source.model.graph, dict(facts.origins), Constants()
    try:
        routines = []
        for when, branch, outputs in _branches(graph):
            walk = Walk(Builder(facts, branch), Host(facts), constants, attentions, RULES)
            routines.append(_routine(walk, outputs, caches, when, generating))
        return Lowered.of(Program(tuple(routines)), bytes(constants.data))
    except NoMatch as obstacle:
        return str(obstacle)
    except (*WRONG_GRAPH, RecursionError):
        return "its nodes do not fit together as a transformer's do"
    finally:
        facts.origins = origins
        tidy.remove_dead(graph)


def _branches(graph: ir.Graph) -> Iterator[tuple[tuple[str, bool] | None, ir.Graph, dict[str, ir.Value]]]:
    """A merged decoder is an If on an input, and each branch is a whole model."""
    choice = made_by(graph.outputs[0], "If")
    switch = choice and choice.inputs[0]
    if not choice or not switch or switch not in graph.inputs or {*graph.outputs} - {*choice.outputs}:
        yield None, graph, {str(each.name): each for each in graph.outputs}
        return
    for taken in (True, False):
        branch = attribute(choice, "then_branch" if taken else "else_branch")
        outputs = {str(each.name): branch.outputs[each.index()] for each in graph.outputs}
        yield (str(switch.name), taken), branch, outputs


def _routine(
    walk: Walk,
    values: dict[str, ir.Value],
    caches: Sequence[Cache],
    when: tuple[str, bool] | None,
    generating: bool,
) -> Routine:
    """A Decoder knows its own sizes, so with `generating` the host does not compute them."""
    facts, builder, host = walk.facts, walk.builder, walk.host
    fused = [node for node in builder.graph if node.op_type == OP]
    for node in fused:  # in their order, so that the recursion goes no deeper than a layer
        walk.rows(node.outputs[0])
    outputs = {}
    for name, value in values.items():
        if not walk.on_device(value):
            host.output(value, name)
            continue
        source = walk.rows(value)
        if (dtype := facts[value].dtype) not in _OUTPUT_TYPES:
            raise NoMatch(f"its output {name!r} is neither float32 nor float16")
        shape = None if generating else host.output(builder.sizes(facts.shape(value)))
        outputs[name] = Output(source, _OUTPUT_TYPES[dtype], shape)  # type: ignore[arg-type]

    steps = {(walk.attentions[attribute(x, "index")].cache, facts.shape(x.outputs[0])[:2]) for x in fused}
    if len(steps) != 1:
        raise NoMatch(
            "its attentions differ in their tokens or their caches" if steps else "it has no attention"
        )
    cache, sizes = steps.pop()
    ops = fold(walk.ops, walk.widths, walk.constants, [each.source for each in outputs.values()])
    moves_rows = any(isinstance(op, Gather) and operands(op) for op in ops.values())
    if caches[cache].lengths and moves_rows:  # padding is taken out before such a program runs
        raise NoMatch("it moves rows between tokens, and its cache leaves out padding")
    named = None if generating else host.output(builder.sizes(sizes))
    return Routine(ops, outputs, walk.constants.add(np.frombuffer(host.serialize(), np.uint8)), named, when)
