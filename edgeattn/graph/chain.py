"""Join a decoder's layers into one node, where they hold nothing but our own ops.

    Chain(ticket, all else that the links read) -> the last link's result
        links      for each: its op, its `index`, and the numbers of its eight inputs, with -1 for none
        epsilons   for each: its `epsilon`

Values are numbered: the node's inputs, then the result of each link. runtime/chain.c runs the links.

A small model's decode step is 150 nodes of 20 µs, and onnxruntime takes a fifth as long again to pass between
them. As with Linear, the node is also a call of a function, which holds the nodes that it replaced.
"""

import onnx_ir as ir

from edgeattn.graph import linear
from edgeattn.graph import manifest as names
from edgeattn.graph.facts import Facts
from edgeattn.graph.nodes import MICROSOFT, attribute, kind

DOMAIN, OP = "edgeattn.chain", "Chain"

_ATTENTION, _LINEAR, _ROWS = range(3)
_LINK_INPUTS = 8


def chain_layers(facts: Facts) -> None:
    """The chain ends at the last Linear node, and takes in each of ours that only its links read from."""
    model = facts.source.model
    ops: dict[ir.Node, int] = {}
    for node in reversed(model.graph):
        op = _op(facts, node)
        if op is not None and (_serves_only(node.outputs[0], ops) if ops else op == _LINEAR):
            ops[node] = op
    if _ATTENTION not in ops.values():
        return

    links = list(reversed(ops))
    read = (value for node in links for value in node.inputs if value is not None)
    outside = dict.fromkeys(value for value in read if value.producer() not in ops)
    inputs = sorted(outside, key=lambda value: value.name != names.TICKET)
    numbers: dict[ir.Value | None, int] = {None: -1}
    numbers |= {value: number for number, value in enumerate([*inputs, *(each.outputs[0] for each in links)])}
    table = []
    for node in links:
        padded = [*node.inputs, *[None] * (_LINK_INPUTS - len(node.inputs))]
        table += [ops[node], attribute(node, "index", -1), *(numbers[value] for value in padded)]
    attributes = {"links": table, "epsilons": [attribute(node, "epsilon", 0.0) for node in links]}

    call = ir.node(OP, inputs, attributes, domain=DOMAIN, name=f"edgeattn/{OP}")
    result, last = call.outputs[0], links[-1].outputs[0]
    result.name, result.dtype = last.name, ir.DataType.FLOAT
    model.functions[call.op_identifier()] = _function(inputs, links, facts.opset)
    model.opset_imports[DOMAIN] = 1
    model.graph.insert_after(links[-1], call)
    last.replace_all_uses_with(result, replace_graph_outputs=True)
    model.graph.remove(links, safe=True)


def _op(facts: Facts, node: ir.Node) -> int | None:
    if node.domain in (names.DOMAIN, linear.DOMAIN):
        return _ATTENTION if node.domain == names.DOMAIN else _LINEAR
    match node.inputs if kind(node) == "Gather" and attribute(node, "axis") == 1 else ():
        case (x, ir.Value(name=names.ROWS)) if facts[x].dtype == ir.DataType.FLOAT:
            return _ROWS if len(facts[x].shape or ()) == 3 else None
    return None


def _serves_only(value: ir.Value, links: dict[ir.Node, int]) -> bool:
    return not value.is_graph_output() and all(reader in links for reader in value.consumers())


def _function(inputs: list[ir.Value], links: list[ir.Node], opset: int) -> ir.Function:
    formal = [ir.val(f"x{number}") for number in range(len(inputs))]
    inner: dict[ir.Value | None, ir.Value] = dict(zip(inputs, formal, strict=True))
    nodes: list[ir.Node] = []
    for link in links:
        operands = [inner.get(value) for value in link.inputs]
        nodes.append(ir.node(link.op_type, operands, dict(link.attributes), domain=link.domain))
        inner[link.outputs[0]] = nodes[-1].outputs[0]
    imports = {"": opset, MICROSOFT: 1, names.DOMAIN: 1, linear.DOMAIN: 1}
    body = ir.Graph(formal, nodes[-1].outputs, nodes=nodes, opset_imports=imports)
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in ("links", "epsilons")]
    return ir.Function(DOMAIN, OP, graph=body, attributes=declared)
