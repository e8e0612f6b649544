"""A routine's activations share a few regions of memory. Each is reused once its last reader has run."""

from collections.abc import Mapping

from edgeattn.program.ops import Input, Routine, operands


def assign_regions(routine: Routine, widths: Mapping[str, int]) -> dict[str, int]:
    """The region of each op's result. An op takes over its `residual`'s if it can, to add in place."""
    last_reader = {each: name for name, op in routine.ops.items() for each in operands(op)}
    last_reader |= dict.fromkeys((each.source for each in routine.outputs.values()), "")
    # What the host gives is all there before the first op runs.
    found = {
        name: region
        for region, name in enumerate(x for x, op in routine.ops.items() if isinstance(op, Input))
    }
    widest = [widths[name] for name in found]
    free: list[int] = []
    for name, op in routine.ops.items():
        reads = operands(op)
        ending = [each for each in dict.fromkeys(reads) if last_reader[each] == name]
        if (residual := getattr(op, "residual", None)) in ending and reads.count(residual) == 1:
            ending.remove(residual)
            found[name] = found[residual]
        elif name not in found:
            if not free:
                free.append(len(widest))
                widest.append(0)
            # The narrowest that is wide enough, or else the widest.
            region = min(
                free, key=lambda each: (widest[each] < widths[name], abs(widest[each] - widths[name]))
            )
            free.remove(region)
            found[name], widest[region] = region, max(widest[region], widths[name])
        free += [found[each] for each in ending]
    return found
