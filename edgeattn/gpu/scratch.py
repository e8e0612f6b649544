"""Buffers that serve one step after another, and the submits that were last recorded over them."""

import weakref
from collections.abc import Hashable, Mapping, Sequence

from edgeattn.errors import OutOfMemory
from edgeattn.gpu.device import Buffer
from edgeattn.gpu.gpu import Submit
from edgeattn.gpu.memory import Memory, StagedBuffer
from edgeattn.gpu.slabs import Slabs

_SPARE_BYTES = 2**16  # it may be this much more than four times what is needed, before it shrinks
_FEW_TOKENS = 8  # for each sequence. A step with more reads a prompt, and is unlikely to be replayed


class GpuScratch:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._sizes: Sequence[int] = ()
        self._counts = (0, 0, 0)
        self.ports: list[StagedBuffer] = []
        """Those that the host writes, then those that it reads."""
        self.buffers: list[Buffer] = []
        self.keys: dict[int, Hashable] = {}
        """All that each layer's submits depend on."""
        self.submits: dict[int, list[Submit]] = {}
        self.tokens = 0.0
        """For each sequence of the last step, on average."""

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def reserve(self, sent: Sequence[int], read: Sequence[int], buffers: Sequence[int]) -> None:
        """Of at least these sizes."""
        sizes, counts = [*sent, *read, *buffers], (len(sent), len(read), len(buffers))
        alike = self._sizes and counts == self._counts
        if alike and sum(self._sizes) <= 4 * sum(sizes) + _SPARE_BYTES:
            if all(held >= size for held, size in zip(self._sizes, sizes, strict=True)):
                return
            sizes = [max(pair) for pair in zip(self._sizes, sizes, strict=True)]  # layers may differ
        self.release()
        ports = len(sent) + len(read)
        self.ports = [
            StagedBuffer(self._memory, size, readback=index >= len(sent))
            for index, size in enumerate(sizes[:ports])
        ]
        self.buffers = [self._memory.allocate(size) for size in sizes[ports:]]
        self._sizes, self._counts = sizes, counts

    def keep(self, layer: int, key: Hashable, submits: list[Submit]) -> None:
        self._forget(layer)
        self.submits[layer], self.keys[layer] = submits, key

    def rebind(self, moved: Mapping[Buffer, Buffer]) -> None:
        for submits in self.submits.values():
            for submit in submits:
                submit.rebind(moved)

    def release(self) -> None:
        self._sizes = ()
        for layer in list(self.submits):
            self._forget(layer)
        self._memory.close()

    def _forget(self, layer: int) -> None:
        self.keys.pop(layer, None)
        for submit in self.submits.pop(layer, ()):
            submit.free()


class Scratches(weakref.WeakSet[GpuScratch]):
    """Those whose submits name the buffers of some slabs, and so must follow when they are resized."""

    def resize(self, slabs: Slabs, count: int) -> None:
        """Unless it grows, this frees the scratches too."""
        if count > slabs.capacity:
            try:
                self._grow(slabs, count)
            except BaseException:
                self.release()
                raise
            return
        if count <= slabs.count:
            self.release()
        slabs.resize(count)

    def release(self) -> None:
        for scratch in self:
            scratch.release()

    def _grow(self, slabs: Slabs, count: int) -> None:
        """A decode keeps its recording, with new buffers in the place of the old, unless memory is short."""
        before = [list(segments) for segments in slabs.layers]
        for scratch in self:
            if scratch.tokens > _FEW_TOKENS:
                scratch.release()
        try:
            slabs.resize(count)
        except OutOfMemory:
            if not any(scratch.nbytes for scratch in self):
                raise
            self.release()
            slabs.resize(count)
        layers = list(zip(before, slabs.layers, strict=True))
        if any(len(old) != len(new) for old, new in layers):
            self.release()
            return
        moved = {old[-1].buffer: new[-1].buffer for old, new in layers}
        for scratch in self:
            scratch.rebind(moved)
