"""Optional for a backend, and provisional: keep the recurrent state of the programs that it compiles.

A slot holds all the states of one sequence at one length. Like a page, a slot that a sequence holds is never
written again: a step reads one slot and writes another, so a step that fails has nothing to undo.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from edgeattn.op import Array
from edgeattn.op.rounding import round_up
from edgeattn.plugin.interface import Target
from edgeattn.plugin.memory import ALIGNMENT, Allocator, Chunks

NO_SLOT = -1


class StatePool(Protocol):
    """One thread calls it at a time."""

    @property
    def slot_nbytes(self) -> int:
        """What one slot takes."""

    def resize(self, slots: int) -> None:
        """Hold this many slots, keeping those that remain. All or nothing. New ones may hold anything."""

    def read(self, state: int, slot: int) -> Array:
        """A copy, as flat float32."""

    def write(self, state: int, slot: int, values: Array) -> None:
        """The inverse of `read`."""

    def copy(self, source: int, target: int) -> None:
        """Copy a slot."""

    def close(self) -> None:
        """Free everything, at once."""


@runtime_checkable
class KeepsStates(Protocol):
    def states(self, sizes: Sequence[int], allocator: Allocator, target: Target) -> StatePool:
        """An empty pool for states of these many floats, which takes its memory through `allocator`."""


class Transition(NamedTuple):
    """One sequence's part in a step."""

    tokens: int
    """Its rows, at least one."""
    source: int
    """The slot with its states before the step, or NO_SLOT for zeros. Sequences may share one."""
    target: int
    """The slot for its states after the step, which is no sequence's source."""


@dataclass(frozen=True, eq=False)
class Recurring:
    """What a step's recurrent ops need. Their rows are those of the sequences, end to end."""

    pool: StatePool
    transitions: tuple[Transition, ...]


class HostStates:
    """A StatePool in the host's memory. Each slot is a block of its own, so nothing moves as it grows."""

    def __init__(self, sizes: Sequence[int], allocator: Allocator) -> None:
        self._sizes = sizes
        *self.offsets, self.slot_nbytes = accumulate((round_up(4 * x, ALIGNMENT) for x in sizes), initial=0)
        """Where each state begins in a slot, in bytes."""
        self.slots = Chunks(allocator, self.slot_nbytes)

    def resize(self, slots: int) -> None:
        self.slots.resize(slots)

    def read(self, state: int, slot: int) -> Array:
        return self._view(state, slot).copy()

    def write(self, state: int, slot: int, values: Array) -> None:
        self._view(state, slot)[:] = values

    def copy(self, source: int, target: int) -> None:
        self.slots[target].data[:] = self.slots[source].data

    def close(self) -> None:
        self.resize(0)

    def _view(self, state: int, slot: int) -> Array:
        return self.slots[slot].data[self.offsets[state] :].view(np.float32)[: self._sizes[state]]
