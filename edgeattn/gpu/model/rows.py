"""How many rows each op of a routine has, and how they are cut into bands that each fit in one buffer."""

from collections.abc import Mapping
from typing import NamedTuple

from edgeattn.errors import BadInput
from edgeattn.gpu.device import MAX_GROUPS
from edgeattn.program.ops import Attend, Gather, Input, Recurrent, Routine, operands


class Extent(NamedTuple):
    """Of an op's result, in one run."""

    rows: int
    band: int

    def bands(self) -> list[range]:
        return [range(first, min(first + self.band, self.rows)) for first in range(0, self.rows, self.band)]


def extents(
    routine: Routine, widths: Mapping[str, int], given: Mapping[str, int], buffer_bytes: int
) -> dict[str, Extent]:
    """`given` has the rows of each Input and Gather. Ops with equally many rows have the same bands."""
    rows: dict[str, int] = {}
    widest: dict[int, int] = {}
    for name, op in routine.ops.items():
        counts = {given[name]} if isinstance(op, Input | Gather) else {rows[each] for each in operands(op)}
        if len(counts) > 1:
            raise BadInput(f"the inputs do not fit the model: one of its steps gets {sorted(counts)} rows")
        rows[name] = count = counts.pop()
        widest[count] = max(widest.get(count, 0), widths[name])
    fitting = {count: min(max(buffer_bytes // (4 * width), 1), MAX_GROUPS) for count, width in widest.items()}
    return {name: Extent(count, 1 << fitting[count].bit_length() - 1) for name, count in rows.items()}


def needed(routine: Routine, sizes: Mapping[str, Extent]) -> set[str]:
    """The ops that lead to rows of an output or into the cache. A slice with no logits needs no last MLP."""
    found = {each.source for each in routine.outputs.values()}
    for name, op in reversed(routine.ops.items()):
        if not sizes[name].rows:
            found.discard(name)
        elif name in found or isinstance(op, Recurrent) or (isinstance(op, Attend) and not op.shared):
            found.update([name, *operands(op)])
    return found
