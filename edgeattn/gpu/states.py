"""The StatePool of every GPU backend. Each state has one buffer, so a kernel reaches any slot by number."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from edgeattn.errors import BadInput, OutOfMemory
from edgeattn.gpu.device import Buffer
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.memory import Memory
from edgeattn.gpu.scratch import Scratches
from edgeattn.gpu.slabs import TRANSFER_BYTES, Slabs
from edgeattn.op import Array
from edgeattn.op.rounding import round_up
from edgeattn.plugin import Allocator
from edgeattn.plugin.memory import ALIGNMENT
from edgeattn.plugin.states import NO_SLOT, Transition


class GpuStates:
    def __init__(self, gpu: Gpu, sizes: Sequence[int], allocator: Allocator) -> None:
        self._gpu, self._sizes = gpu, sizes
        self._memory = Memory(gpu, allocator)
        self._slabs = Slabs(self._memory, [round_up(4 * size, ALIGNMENT) for size in sizes])
        self.scratches = Scratches()
        self.slot_nbytes = sum(self._slabs.sizes)
        self.copy = self._slabs.copy

    def resize(self, slots: int) -> None:
        if slots > self._slabs.most:
            raise OutOfMemory(
                f"the largest buffer of {self._gpu.description.name} holds {self._slabs.most} recurrent "
                f"states, and this needs {slots}: close a conversation, or use another backend"
            )
        with self._gpu.in_use():
            self.scratches.resize(self._slabs, slots)

    def read(self, state: int, slot: int) -> Array:
        values = np.empty(self._sizes[state], np.float32)
        for part, where in self._parts(state, slot, values):
            with self._memory.mapped(*where, write=False) as view:
                part[...] = view.view(np.float32)
        return values

    def write(self, state: int, slot: int, values: Array) -> None:
        for part, where in self._parts(state, slot, values):
            with self._memory.mapped(*where, write=True) as view:
                view.view(np.float32)[...] = part

    def close(self) -> None:
        with self._gpu.closing():
            self.scratches.release()
            self._memory.close()

    def require(self, transitions: Sequence[Transition]) -> None:
        """So that no kernel reaches past a buffer, or writes what another group reads."""
        slots, targets = self._slabs.count, {each.target for each in transitions}
        if len(targets) < len(transitions) or not all(
            tokens > 0 and NO_SLOT <= source < slots and 0 <= target < slots and source not in targets
            for tokens, source, target in transitions
        ):
            raise BadInput(f"each sequence of a step needs tokens, and one of the {slots} slots to itself")

    def bound(self, state: int, shape: Sequence[int]) -> tuple[Buffer, int]:
        """A state's buffer, and the floats from one slot to the next. `shape` is what a kernel will reach."""
        if not 0 <= state < len(self._sizes) or self._sizes[state] != math.prod(shape):
            raise BadInput("the model's program does not fit its states: prepare the model again")
        return self._slabs.find(state, 0)[0], self._slabs.sizes[state] // 4

    def _parts(self, state: int, slot: int, values: Array) -> Iterator[tuple[Array, tuple[Buffer, int, int]]]:
        buffer, offset = self._slabs.find(state, slot)
        for first in range(0, self._sizes[state], TRANSFER_BYTES // 4):
            part = values[first : min(first + TRANSFER_BYTES // 4, self._sizes[state])]
            yield part, (buffer, offset + 4 * first, 4 * len(part))
