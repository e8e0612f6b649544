"""Remove what a graph computes for nothing: dead nodes, idle ones, and shape arithmetic that is settled."""

from collections.abc import Iterable

import onnx_ir as ir

from edgeattn.graph.builder import Builder, target
from edgeattn.graph.facts import INTEGERS, Facts
from edgeattn.graph.nodes import attribute, kind, optional, subgraphs
from edgeattn.graph.sizes import symbols_of


def simplify(builder: Builder, node: ir.Node) -> None:
    """Give `node` the plainest inputs that are known to equal its own. What made them is then dead.

    Afterwards only the model's inputs are asked for their shapes, so a tensor's readers are its real users.
    """
    facts = builder.facts
    if not node.outputs or _is_settled(facts, node.outputs[0]):
        return
    for index, value in enumerate(node.inputs):
        if value is None or facts.tensor(value) is not None:
            continue
        if kind(node) == "Reshape" and index == 1 and _has_settled_shape(facts, node):
            node.attributes.pop("allowzero", None)
            plain = builder.sizes(target(facts[node.inputs[0]].shape, facts.shape(node.outputs[0])))
        elif _is_settled(facts, value):
            plain = _rebuilt(builder, value)
        else:
            plain = _before_idle_nodes(facts, value)
        node.replace_input_with(index, plain)


def remove_dead(graph: ir.Graph) -> None:
    """Sorts the graph too."""
    graph.sort()
    _sweep(graph)


def remove_if_dead(nodes: Iterable[ir.Node | None]) -> None:
    """These nodes, and then those that only they read from."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node.graph is not None and _is_dead(node) and not subgraphs(node):
            pending += [value.producer() for value in node.inputs if value is not None]
            _remove(node)


def _sweep(graph: ir.Graph) -> None:
    for node in reversed(graph):
        dead = _is_dead(node)
        for inner in subgraphs(node):
            if dead:
                inner.outputs.clear()
            _sweep(inner)
        if dead:
            _remove(node)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del graph.initializers[name]


def _is_dead(node: ir.Node) -> bool:
    return not any(value.uses() or value.is_graph_output() for value in node.outputs)


def _remove(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    node.graph.remove(node)  # type: ignore[union-attr]


def _is_settled(facts: Facts, value: ir.Value) -> bool:
    contents = facts[value].contents
    return contents is not None and (contents.dtype != object or None not in list(contents.flat))


def _has_settled_shape(facts: Facts, reshape: ir.Node) -> bool:
    shape = facts[reshape.outputs[0]].shape
    if shape is None or 0 in shape:
        return False
    return all(
        facts.origins[name][0] is not reshape.outputs[0] for size in shape for name in symbols_of(size)
    )


def _rebuilt(builder: Builder, value: ir.Value) -> ir.Value:
    fact = builder.facts[value]
    assert fact.contents is not None and fact.dtype is not None
    if fact.dtype not in INTEGERS or builder.facts.array(value) is not None:
        return builder.constant(fact.contents, fact.dtype.numpy())
    return builder.cast(
        builder.reshape(builder.sizes(list(fact.contents.flat)), fact.contents.shape), fact.dtype
    )


def _before_idle_nodes(facts: Facts, value: ir.Value) -> ir.Value:
    """The nodes before this one are simplified already, so one step back is enough."""
    node = value.producer()
    if node is None or not node.inputs or (source := node.inputs[0]) is None:
        return value
    before, after = facts[source], facts[value]
    same_shape = before.shape is not None and before.shape == after.shape
    idle = {
        "Identity": True,
        "Dropout": value.index() == 0 and (optional(node, 2) is None or facts.number(node.inputs[2]) == 0),
        "Cast": before.dtype is not None and before.dtype == attribute(node, "to"),
        "CastLike": before.dtype is not None and before.dtype == after.dtype,
        "Expand": same_shape,
        "Reshape": same_shape,
        "Slice": same_shape and (optional(node, 4) is None or facts.number(node.inputs[4]) == 1),
        "Concat": same_shape,
        "Mul": same_shape and facts.number(node.inputs[-1]) == 1,
    }
    return source if idle.get(kind(node)) else value
