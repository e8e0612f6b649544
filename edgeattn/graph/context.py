"""What a graph's constants tell: the positions and tokens that its tables have, and the bytes of the rest."""

import onnx_ir as ir

from edgeattn.graph.facts import PAST, Facts
from edgeattn.graph.nodes import RESHAPES, attribute, behind, kind, made_by, optional
from edgeattn.graph.ports import Ports
from edgeattn.graph.sizes import Size, symbol
from edgeattn.program.manifest import INPUT_IDS, POSITION_IDS, POSITIONS

# Where each op has its table and the positions.
_LOOKUPS = {"Gather": (0, 1), "RotaryEmbedding": (1, 3), "ms.RotaryEmbedding": (2, 1)}
_LOOKUPS["ms.MRotaryEmbedding"] = (2, 1)


def context_length(facts: Facts, ports: Ports) -> int | None:
    ids = facts[ports.ids].shape or ()
    ends: list[Size] = [ids[1], ids[1] + symbol(PAST)] if len(ids) > 1 else []
    limits = [limit for size, limit in facts.limits.items() if size in ends]
    for node in facts.source.model.graph.all_nodes():
        if kind(node) in _LOOKUPS and not attribute(node, "axis"):
            table, index = (optional(node, each) for each in _LOOKUPS[kind(node)])
            rows = (facts[table].shape or (None,))[0]
            if isinstance(rows, int) and (offset := _offset(facts, index, ends)) is not None:
                limits.append(rows - offset)
    return min(limits, default=None)


def vocabulary(facts: Facts) -> int | None:
    for node in facts.source.model.graph.all_nodes():
        if kind(node) in ("Gather", "ms.GatherBlockQuantized") and not attribute(node, "axis"):
            index = behind(optional(node, 1), "Cast", *RESHAPES)
            rows = (facts[optional(node, 0)].shape or (None,))[0]
            if index is not None and index.name == INPUT_IDS and isinstance(rows, int):
                return rows
    return None


def weight_nbytes(facts: Facts) -> int:
    """Of the constants that are read whole, which the tables are not."""
    whole = {
        value
        for node in facts.source.model.graph.all_nodes()
        if kind(node) not in (*_LOOKUPS, "ms.GatherBlockQuantized")
        for value in node.inputs
    }
    return sum(tensor.nbytes for value in whole if (tensor := facts.tensor(value)) is not None)


def _offset(facts: Facts, index: ir.Value | None, ends: list[Size]) -> int | None:
    """What is added to the positions to give `index`, if it is made of them."""
    offset = 0
    while node := made_by(index, "Add", "Cast", "Expand", "Tile", *RESHAPES):
        if kind(node) == "Add":
            if (added := facts.number(node.inputs[1])) is None:
                return None
            offset += int(added)
        index = node.inputs[0]
    if counter := made_by(index, "Range"):
        end = facts[counter.inputs[1]].contents
        return offset if end is not None and end.flat[0] in ends else None
    return offset if index is not None and index.name in (POSITION_IDS, POSITIONS) else None
