"""Working memory that serves one step after another."""

from edgeattn.plugin import Allocator, Block, native


class Scratch:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.block: Block | None = None
        self.address = self.nbytes = 0

    def reserve(self, nbytes: int) -> None:
        """At least so many bytes, holding anything. If that fails, it holds none."""
        if nbytes > self.nbytes:
            self.release()
            self.block = self._allocator.allocate(nbytes, "host")
            self.address, self.nbytes = native.address(self.block.data), nbytes

    def release(self) -> None:
        block, self.block, self.address, self.nbytes = self.block, None, 0, 0
        if block is not None:
            self._allocator.free(block)
