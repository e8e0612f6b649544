"""Work on each head that an exporter puts after the move of the heads to the front, as Gemma 3's norms are:

Transpose(order) -> norms and arithmetic with vectors -> Transpose(back)

What lies between does the same to every head of every token, so it can do without both moves.
"""

import onnx_ir as ir

from edgeattn.graph.lowering.walk import Walk
from edgeattn.graph.nodes import NORMS, kind
from edgeattn.graph.shapes import permutation

# Their rules take a ReduceMean or a norm only along the last axis.
_ALONG_A_HEAD = {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Cast", "ReduceMean", *NORMS}


def unmoved(walk: Walk, back: ir.Node) -> str | None:
    moves: set[ir.Node] = set()
    pending, seen = [back.inputs[0]], set()
    while pending:
        if (value := pending.pop()) is None or value in seen or walk.is_vector(value):
            continue
        seen.add(value)
        node = value.producer()
        if node is None or kind(node) not in (*_ALONG_A_HEAD, "Transpose"):
            return None
        if kind(node) == "Transpose":
            moves.add(node)
        else:
            pending += node.inputs
    if len(moves) != 1:
        return None
    there, rank = moves.pop(), len(walk.facts.shape(back.inputs[0]))
    order = permutation(there, rank)
    if order[-1:] != [rank - 1] or [order[axis] for axis in permutation(back, rank)] != [*range(rank)]:
        return None
    with walk.supposing(there.outputs[0], walk.rows(there.inputs[0])):
        return walk.rows(back.inputs[0])
