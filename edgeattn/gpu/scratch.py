"""Buffers that serve one step after another, and the submits that were last recorded over them."""

from collections.abc import Hashable, Mapping, Sequence

from edgeattn.gpu.device import Buffer
from edgeattn.gpu.gpu import Submit
from edgeattn.gpu.memory import Memory, StagedBuffer

_SPARE_BYTES = 2**18  # it may be this much more than four times what is needed, before it shrinks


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
