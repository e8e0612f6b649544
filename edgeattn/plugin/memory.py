"""The one seam through which edgeattn and its backends take memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol, TypeAlias

import numpy as np

from edgeattn.errors import OutOfMemory
from edgeattn.op import Array
from edgeattn.plugin.mapping import Mapper

Place: TypeAlias = Literal["host", "device"]

ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Block:
    """Host memory, or leave to take that much on a device."""

    nbytes: int
    place: Place
    data: Array
    """On the host, uint8 (nbytes,), aligned to ALIGNMENT, holding anything. For a device, empty."""


class Allocator(Protocol):
    def allocate(self, nbytes: int, place: Place) -> Block:
        """Raises OutOfMemory."""

    def free(self, block: Block) -> None: ...


class HostAllocator:
    """The default. Large blocks are mapped, so that freeing one lowers resident memory."""

    _MAP_FROM = 64 * 1024

    @cached_property
    def _mapper(self) -> Mapper:
        return Mapper()

    def allocate(self, nbytes: int, place: Place) -> Block:
        try:
            return Block(nbytes, place, self._bytes(nbytes) if place == "host" else np.empty(0, np.uint8))
        except (MemoryError, OSError, OverflowError) as error:
            raise OutOfMemory(f"the system refused {format_bytes(nbytes)} more of memory") from error

    def free(self, block: Block) -> None:
        """The memory goes with the last reference to the block, so no view of it can dangle."""

    def _bytes(self, nbytes: int) -> Array:
        if nbytes >= self._MAP_FROM:
            return self._mapper.map(nbytes)
        spare = np.empty(nbytes + ALIGNMENT, np.uint8)
        start = -spare.ctypes.data % ALIGNMENT
        return spare[start : start + nbytes]


class Chunks(Sequence[Block]):
    """Equal blocks of host memory. Growing adds blocks, so nothing moves."""

    def __init__(self, allocator: Allocator, nbytes: int) -> None:
        self._allocator = allocator
        self._nbytes = nbytes
        self._blocks: list[Block] = []

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: int) -> Block:  # type: ignore[override]
        return self._blocks[index]

    def resize(self, count: int) -> None:
        """All or nothing."""
        before = len(self._blocks)
        try:
            while len(self._blocks) < count:
                self._blocks.append(self._allocator.allocate(self._nbytes, "host"))
        except BaseException:
            self.resize(before)
            raise
        while len(self._blocks) > count:
            self._allocator.free(self._blocks.pop())


def format_bytes(nbytes: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 2**power:
            return f"{nbytes / 2**power:.1f} {unit}"
    return f"{nbytes} bytes"
