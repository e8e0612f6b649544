"""An encoder's last steps, which make one vector of each sequence, and which the host does after the device:

rows -> [Mul(mask) | Where(mask)] -> a reduction over the tokens, or one token's length -> anything

A device has no kernel for them, and they are too little work to deserve one.
"""

import onnx_ir as ir

from edgeattn.graph.lowering.host import HostGraph
from edgeattn.graph.lowering.walk import Walk
from edgeattn.graph.nodes import FLOATS, kind, made_by
from edgeattn.graph.sizes import Size, product

_OVER_TOKENS = ("ReduceSum", "ReduceMean", "ReduceMax")
_LENGTHS = ("ReduceL2", "LpNormalization")


def cut_off(
    walk: Walk, outputs: dict[str, ir.Value], batch: Size
) -> tuple[dict[str, ir.Value], HostGraph | None]:
    """The outputs, with the rows to pool in place of the pooled ones, and the graph that pools them."""
    facts = walk.facts

    def per_sequence(value: ir.Value | None) -> bool:
        shape = facts[value].shape
        return (
            shape is not None and all(isinstance(n, int) for n in shape[1:]) and product(shape[:-1]) == batch
        )

    def starts(node: ir.Node) -> bool:
        pools = kind(node) in _LENGTHS or (kind(node) in _OVER_TOKENS and not per_sequence(node.inputs[0]))
        return pools and walk.on_device(node.inputs[0]) and per_sequence(node.outputs[0])

    pooled: set[ir.Value] = set()
    for node in walk.order:
        if starts(node) or not pooled.isdisjoint(node.inputs):
            pooled.update(node.outputs)
    ends = {name: value for name, value in outputs.items() if value in pooled and per_sequence(value)}
    if not ends:
        return outputs, None

    tail, rest = HostGraph(facts), {name: value for name, value in outputs.items() if name not in ends}
    pending, seen = list(ends.values()), set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value in pooled or facts[value].dtype not in FLOATS or _masks(walk, value):
            pending += filter(walk.on_device, value.producer().inputs)  # type: ignore[arg-type, union-attr]
        else:
            rest[name := f"edgeattn.pooled.{len(rest)}"] = value
            tail.input(value, name)
    for name, value in ends.items():
        tail.output(value, name)
    return rest, tail


def _masks(walk: Walk, value: ir.Value) -> bool:
    """The device could do this, but would have to be sent the mask, as wide as the rows."""
    node = made_by(value, "Mul", "Where")
    return node is not None and not all(walk.on_device(x) or walk.tensors.is_constant(x) for x in node.inputs)
