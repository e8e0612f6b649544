"""Where a routine's rows lie, and how many there are.

Each Input and each Gather starts a count of rows, which the ops after it inherit. The buffers are, in order:

    what the host gives   one for each count: an Input's rows, or a Gather's indices
    the outputs           new arrays in each run, which the kernels fill directly
    the arena's regions     each passes from op to op as lifetimes end
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from edgeattn.errors import BadInput
from edgeattn.op.rounding import round_up
from edgeattn.plugin.memory import ALIGNMENT
from edgeattn.program.memory_planning import assign_regions
from edgeattn.program.ops import Gather, Input, Routine, operands
from edgeattn_cpu.encoding import CTensor


class ArenaPlan:
    def __init__(self, routine: Routine, widths: Mapping[str, int]) -> None:
        self.given = {name: op for name, op in routine.ops.items() if isinstance(op, Input | Gather)}
        counts = {name: count for count, name in enumerate(self.given)}
        buffers = {name: counts[name] for name, op in self.given.items() if isinstance(op, Input)}
        sources = dict.fromkeys(each.source for each in routine.outputs.values())
        self.outputs = [name for name in sources if name not in buffers]
        buffers |= {name: at for at, name in enumerate(self.outputs, len(self.given))}
        self.first_region = len(self.given) + len(self.outputs)

        self.tensors: dict[str, CTensor] = {}
        self._equal: set[tuple[int, int]] = set()
        """Counts that meet in an op."""
        self._widest: dict[int, dict[int, int]] = defaultdict(dict)
        """For each region, by count."""
        region_of = assign_regions(routine, widths)
        for name, op in routine.ops.items():
            if name not in counts:
                counts[name], *others = (counts[each] for each in operands(op))
                self._equal.update((counts[name], other) for other in others)
            if name not in buffers:
                buffers[name], widest = self.first_region + region_of[name], self._widest[region_of[name]]
                widest[counts[name]] = max(widest.get(counts[name], 0), widths[name])
            self.tensors[name] = CTensor(buffers[name], counts[name], widths[name])
        self.regions = max(self._widest, default=-1) + 1

    def offsets(self, counts: Sequence[int]) -> list[int]:
        """In bytes: where each region starts, and last where they end."""
        for a, b in self._equal:
            if counts[a] != counts[b]:
                rows = sorted((counts[a], counts[b]))
                raise BadInput(f"the inputs do not fit the model: one of its steps gets {rows} rows")
        offsets = [0]
        for region in range(self.regions):
            floats = max((counts[count] * width for count, width in self._widest[region].items()), default=0)
            offsets.append(offsets[-1] + round_up(4 * floats, ALIGNMENT))
        return offsets
