"""Lower a fused graph to a program, or say which of its nodes is in the way.

From the outputs backward, each node becomes the plainest op that computes it (`rules`). Then neighbours are
folded together (`folding`). The graph is left as it was.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from edgeattn.errors import BadInput
from edgeattn.graph import tidy
from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Facts
from edgeattn.graph.lowering import pooling, recurrent
from edgeattn.graph.lowering.folding import fold
from edgeattn.graph.lowering.host import HostGraph
from edgeattn.graph.lowering.last_rows import gather_early
from edgeattn.graph.lowering.rules import RULES
from edgeattn.graph.lowering.walk import Walk
from edgeattn.graph.nodes import (
    CONVOLUTIONS,
    FLOATS,
    LINEAR_ATTENTIONS,
    RESHAPES,
    WRONG_GRAPH,
    NoMatch,
    attribute,
    kind,
    made_by,
    required,
)
from edgeattn.program.fused import Lowered
from edgeattn.program.manifest import OP, ROWS, Attention, Cache, Recurrence
from edgeattn.program.ops import Convolve, DeltaRule, Gather, Op, Output, Program, Routine, operands, widths
from edgeattn.program.weights import Constants, TensorRef

_OUTPUT_TYPES = {ir.DataType.FLOAT: "float32", ir.DataType.FLOAT16: "float16"}


def lower(
    facts: Facts,
    attentions: Sequence[Attention],
    caches: Sequence[Cache],
    states: Sequence[Recurrence],
    *,
    generating: bool,
) -> Lowered | str:
    graph, origins, constants = facts.source.model.graph, dict(facts.origins), Constants()
    try:
        routines = []
        for when, branch, outputs in _branches(graph):
            walk = Walk(Builder(facts, branch), HostGraph(facts), constants, attentions, states, RULES)
            routines.append(_routine(walk, outputs, caches, when, generating))
        return Lowered.of(Program(tuple(routines)), bytes(constants.data))
    except NoMatch as obstacle:
        return str(obstacle)
    except (*WRONG_GRAPH, AssertionError, BadInput, RuntimeError):
        return "its nodes do not fit together as a transformer's do"
    finally:
        facts.origins = origins
        tidy.remove_dead(graph)


def _branches(graph: ir.Graph) -> Iterator[tuple[tuple[str, bool] | None, ir.Graph, dict[str, ir.Value]]]:
    """A merged decoder is an If on an input, and each branch is a whole model."""
    choice = made_by(graph.outputs[0], "If")
    switch = choice and choice.inputs[0]
    fed = [each for each in graph.inputs if not each.is_initializer()]
    if not choice or not switch or switch not in fed or {*graph.outputs} - {*choice.outputs}:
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
    for node in list(builder.graph):  # in their order, so that the recursion goes no deeper than a layer
        if recurrent.is_channels_first(node):
            recurrent.transposed(walk, node.outputs[0])
        elif node.op_type == OP or kind(node) in (*CONVOLUTIONS, *LINEAR_ATTENTIONS):
            walk.rows(node.outputs[0])
    steps = {(walk.attentions[attribute(x, "index")].cache, facts.shape(x.outputs[0])[:2]) for x in fused}
    if len(steps) != 1:
        raise NoMatch(
            "its attentions differ in their tokens or their caches" if steps else "it has no attention"
        )
    cache, sizes = steps.pop()

    _require_states(walk.ops.values(), walk.states)
    values = {name: x for name, x in values.items() if all(name != each.present for each in walk.states)}
    values, tail = (values, None) if generating else pooling.cut_off(walk, values, sizes[0])
    outputs = {}
    for name, value in values.items():
        if walk.on_device(value):
            outputs[name] = _output(walk, name, value, generating)
        else:
            host.output(value, name)

    ops = fold(walk.ops, walk.widths, walk.constants, [each.source for each in outputs.values()])
    _require_states(ops.values(), walk.states)
    if rows := next((each for each in builder.graph.inputs if each.name == ROWS), None):
        ops = gather_early(ops, host.output(rows), [each.source for each in outputs.values()])
    moves_rows = any(isinstance(op, Gather) and operands(op) for op in ops.values())
    if caches[cache].lengths and moves_rows:  # padding is taken out before such a program runs
        raise NoMatch("it moves rows between tokens, and its cache leaves out padding")

    def stored(part: HostGraph) -> TensorRef:
        return walk.constants.add(np.frombuffer(part.serialize(), np.uint8))

    named = None if generating else host.output(builder.sizes(sizes))
    routine = Routine(ops, outputs, stored(host), named, when, stored(tail) if tail else None)
    widths(routine, [each.spec("float32") for each in walk.attentions])  # a device would refuse it as damaged
    return routine


def _require_states(ops: Iterable[Op], states: Sequence[Recurrence]) -> None:
    """Each must be kept by one op."""
    kept = [(op.state, op.state_shape) for op in ops if isinstance(op, Convolve | DeltaRule)]
    for index, state in enumerate(states):
        if [shape for at, shape in kept if at == index] != [state.shape]:
            raise NoMatch(f"there is no kernel for the way in which it updates {state.past!r}")


def _output(walk: Walk, name: str, value: ir.Value, generating: bool) -> Output:
    facts, rows = walk.facts, value
    # The host shapes the result, so its last axis need not be a row: a span's start has one score a token.
    while not generating and (node := made_by(rows, "Identity", "Cast", *RESHAPES)):
        if facts[rows].dtype not in FLOATS:
            break
        rows = required(node, 0)
    source = walk.rows(rows)
    if (dtype := facts[value].dtype) not in _OUTPUT_TYPES:
        raise NoMatch(f"its output {name!r} is neither float32 nor float16")
    try:
        shape = None if generating else walk.host.output(walk.builder.sizes(facts.shape(value)))
    except NoMatch:
        raise NoMatch(f"the shape of its output {name!r} does not follow from its inputs' shapes") from None
    return Output(source, _OUTPUT_TYPES[dtype], shape)  # type: ignore[arg-type]
