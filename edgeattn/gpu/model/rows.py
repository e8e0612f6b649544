"""Where a routine's activations lie: in a few slots, each of which passes from op to op as lifetimes end.

A slot is one buffer, or where that would be too large one for each band of rows.
"""

from collections.abc import Mapping
from typing import NamedTuple

from edgeattn.errors import BadInput
from edgeattn.gpu.device import MAX_GROUPS
from edgeattn.op.program import Gather, Input, Routine, operands


class Extent(NamedTuple):
    """Of an op's result, in one run."""

    rows: int
    band: int

    def bands(self) -> list[range]:
        return [range(first, min(first + self.band, self.rows)) for first in range(0, self.rows, self.band)]


def slots(routine: Routine, widths: Mapping[str, int]) -> dict[str, int]:
    """An op takes over the slot of its `onto` if it can, and adds to it in place."""
    last_reader = {each: name for name, op in routine.ops.items() for each in operands(op)}
    last_reader |= dict.fromkeys((each.source for each in routine.outputs.values()), "")
    # What the host gives is all there before the first op runs.
    found = {
        name: slot for slot, name in enumerate(x for x, op in routine.ops.items() if isinstance(op, Input))
    }
    widest = [widths[name] for name in found]
    free: list[int] = []
    for name, op in routine.ops.items():
        reads = operands(op)
        ending = [each for each in dict.fromkeys(reads) if last_reader[each] == name]
        if (onto := getattr(op, "onto", None)) in ending and reads.count(onto) == 1:
            ending.remove(onto)
            found[name] = found[onto]
        elif name not in found:
            if not free:
                free.append(len(widest))
                widest.append(0)
            # The narrowest that is wide enough, or else the widest.
            slot = min(free, key=lambda each: (widest[each] < widths[name], abs(widest[each] - widths[name])))
            free.remove(slot)
            found[name], widest[slot] = slot, max(widest[slot], widths[name])
        free += [found[each] for each in ending]
    return found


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
