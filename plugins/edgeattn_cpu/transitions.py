"""Check a step's transitions and encode them, since the recurrent kernels trust what they are given."""

import math
import struct
from array import array

from edgeattn.errors import BadInput
from edgeattn.plugin import native
from edgeattn.plugin.states import NO_SLOT, HostStates, Recurring
from edgeattn.program.ops import Recurrent

_TRANSITION = struct.Struct("qqPP")  # cpu_transition


def state_at(pool: HostStates, name: str, op: Recurrent) -> int:
    """Where the op's state begins in a slot, in floats."""
    bounds = [*pool.offsets, pool.slot_nbytes][op.state : op.state + 2]
    if op.state < 0 or len(bounds) < 2 or bounds[0] + 4 * math.prod(op.state_shape) > bounds[1]:
        raise BadInput(f"the state of the model's {name!r} does not fit its cache: prepare the model again")
    return bounds[0] // 4


def encoded(recurring: Recurring, rows: set[int]) -> "array[int]":
    """`rows` has those of each recurrent op."""
    pool, transitions = recurring.pool, recurring.transitions
    assert isinstance(pool, HostStates)
    slots, taken = pool.slots, {each.source for each in transitions}
    packed, row = array("B"), 0
    for tokens, source, target in transitions:
        if tokens < 1 or target in taken or not (NO_SLOT <= source < len(slots) > target >= 0):
            raise BadInput(
                f"{tokens} tokens cannot take a state from slot {source} to slot {target}: there must be "
                f"at least one, and the target must be a slot of its own among the pool's {len(slots)}"
            )
        taken.add(target)
        before = 0 if source == NO_SLOT else native.address(slots[source].data)
        packed.frombytes(_TRANSITION.pack(row, tokens, before, native.address(slots[target].data)))
        row += tokens
    for count in rows - {row}:
        raise BadInput(f"the inputs do not fit the model: {count} rows meet {row} tokens")
    return packed
