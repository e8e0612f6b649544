"""The slots that hold recurrent state. Like a page, a slot is in use if some sequence lists it.

A step reads a sequence's slot and writes a free one, so forks share a slot for as long as they like.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import count, filterfalse, islice

import numpy as np

from edgeattn.op import Array
from edgeattn.plugin.states import NO_SLOT, StatePool


class Slots:
    def __init__(
        self, pool: StatePool, shapes: Sequence[tuple[int, ...]], listed: Callable[[], Iterable[int]]
    ) -> None:
        """`shapes` are those of a slot's states. `listed` gives the slot of every sequence that lives."""
        self.pool, self.shapes, self._listed = pool, shapes, listed
        self.size = 0
        """Slots in the pool."""

    def take(self, wanted: int) -> list[int]:
        """Slots that no sequence lists, the lowest first. The pool grows if it must."""
        free = list(islice(filterfalse(set(self._listed()).__contains__, count()), wanted))
        if free and free[-1] >= self.size:
            self.resize(free[-1] + 1)
        return free

    def resize(self, slots: int) -> None:
        if slots != self.size:
            # Whenever an interrupt strikes, `size` is no more than the pool holds.
            self.size = min(self.size, slots)
            self.pool.resize(slots)
            self.size = slots

    def read(self, state: int, slot: int) -> Array:
        shape = self.shapes[state]
        return np.zeros(shape, np.float32) if slot == NO_SLOT else self.pool.read(state, slot).reshape(shape)

    def pack(self) -> tuple[int, dict[int, int]]:
        """Copy the slots in use to the pool's front. Returns their count, and where some have moved."""
        used = set(self._listed()) - {NO_SLOT}
        beyond = sorted(slot for slot in used if slot >= len(used))
        moved = dict(zip(beyond, self.take(len(beyond)), strict=True))
        for source, target in moved.items():
            self.pool.copy(source, target)
        return len(used), moved
