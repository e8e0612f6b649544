"""Allocators for tests. Pass one as `allocator=`, and call `verify` at the end."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from edgeattn.errors import OutOfMemory
from edgeattn.plugin import Block, HostAllocator, Place
from edgeattn.testing.compare import require

GUARD_BYTES = 1024
_SPARSE_FROM = 32 * 2**20  # only what is touched of a block this large becomes resident

# Both read as NaN in every float type. They differ, so that copying past the end of a block shows too.
_POISON = 0xFF
_GUARD = np.tile(np.array([0xFF, 0x7F], np.uint8), GUARD_BYTES // 2)


class Guarded:
    """`data`: aligned bytes between two guards."""

    def __init__(self, nbytes: int) -> None:
        size = nbytes + 2 * GUARD_BYTES
        if size < _SPARSE_FROM:
            self._whole = HostAllocator().allocate(size, "host").data
        else:
            self._whole = np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
        self._whole[:GUARD_BYTES] = self._whole[-GUARD_BYTES:] = _GUARD
        self.data = self._whole[GUARD_BYTES:-GUARD_BYTES]

    def damage(self) -> str | None:
        if len(after := np.flatnonzero(self._whole[-GUARD_BYTES:] != _GUARD)):
            return f"a write past the end of {len(self.data)} bytes, at byte {len(self.data) + after[0]}"
        if len(before := np.flatnonzero(self._whole[:GUARD_BYTES] != _GUARD)):
            return f"a write before the start of {len(self.data)} bytes, at byte {before[-1] - GUARD_BYTES}"
        return None


class GuardedAllocator:
    """Keeps a ledger. Host blocks lie between guard bytes, and hold NaN when new and again when freed."""

    def __init__(self) -> None:
        self.allocations = 0
        """How many were granted."""
        self.peak = 0
        self._live: dict[Block, Guarded | None] = {}
        self._problems: list[str] = []

    @property
    def held(self) -> int:
        """Bytes, on the host and on devices."""
        return sum(block.nbytes for block in self._live.copy())

    def allocate(self, nbytes: int, place: Place) -> Block:
        memory = Guarded(nbytes) if place == "host" else None
        block = Block(nbytes, place, np.empty(0, np.uint8) if memory is None else memory.data)
        block.data[:] = _POISON
        self.allocations += 1
        self.peak = max(self.peak, self.held + nbytes)
        self._live[block] = memory
        return block

    def free(self, block: Block) -> None:
        """Never raises, since finalizers call it: `verify` tells."""
        if block not in self._live:
            self._problems.append(f"a block of {block.nbytes} bytes was freed twice, or is not ours")
            return
        self._inspect(self._live.pop(block))
        block.data[:] = _POISON

    def verify(self, *, leaks: bool = True) -> None:
        """Raise Failure if a guard was overwritten, a block freed twice, or anything is still held."""
        for memory in self._live.copy().values():
            self._inspect(memory)
        require(not self._problems, "; ".join(dict.fromkeys(self._problems)))
        require(not (leaks and self._live), f"{self.held} bytes leaked, in {len(self._live)} blocks")

    def _inspect(self, memory: Guarded | None) -> None:
        if memory is not None and (damage := memory.damage()):
            self._problems.append(f"the guard of a block shows {damage}")


class FailingAllocator(GuardedAllocator):
    """A GuardedAllocator that runs out of memory when told to."""

    def __init__(self) -> None:
        super().__init__()
        self.faults = 0
        """How many allocations were refused."""
        self._grants: int | None = None
        self._once = False

    @contextmanager
    def failing(self, *, after: int = 0, once: bool = False) -> Iterator[None]:
        """Inside the block, grant `after` allocations. Then refuse all the rest, or just one."""
        self._grants, self._once = after, once
        try:
            yield
        finally:
            self._grants = None

    def allocate(self, nbytes: int, place: Place) -> Block:
        if self._grants == 0:
            self.faults += 1
            self._grants = None if self._once else 0
            raise OutOfMemory(f"an injected fault refused {nbytes} bytes on the {place}")
        if self._grants is not None:
            self._grants -= 1
        return super().allocate(nbytes, place)
