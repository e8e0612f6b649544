"""Device buffers, each asked of the allocator first, and the way to and from them."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgeattn import forks
from edgeattn.errors import OutOfMemory, Unsupported
from edgeattn.gpu.device import Buffer, Copy
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.optional import ReadsBack
from edgeattn.op import Array
from edgeattn.op.rounding import round_up
from edgeattn.plugin import Allocator, Block
from edgeattn.plugin.memory import format_bytes

_MOST_BYTES = 2**31  # kernels index with int


class Memory:
    """One owner's buffers. Whatever interrupts it, `close` frees all of them."""

    def __init__(self, gpu: Gpu, allocator: Allocator) -> None:
        self.gpu = gpu
        self.buffer_bytes = min(gpu.description.buffer_bytes, _MOST_BYTES)
        self._allocator = allocator
        self._held: dict[Buffer, Block] = {}
        forks.leak_in_children(self, self._held)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._held.values())

    def allocate(self, nbytes: int, *, mappable: bool = False, readback: bool = False) -> Buffer:
        """With unified memory every buffer is mappable. One for `readback` is, and is quick to read too."""
        description, nbytes = self.gpu.description, round_up(max(nbytes, 1), 16)
        if nbytes > self.buffer_bytes:
            raise Unsupported(
                f"this needs a buffer of {format_bytes(nbytes)}, and the largest on {description.name} is "
                f"{format_bytes(self.buffer_bytes)}: use fewer or smaller heads, or another backend"
            )
        block = self._allocator.allocate(nbytes, "device")
        try:
            with self.gpu.in_use():
                device = self.gpu.device
                if readback and isinstance(device, ReadsBack):
                    buffer = device.allocate_readback(nbytes)
                else:
                    buffer = device.allocate(nbytes, mappable=mappable or readback or description.unified)
                self._held[buffer] = block
        except BaseException:
            self._allocator.free(block)
            raise
        self.gpu.counts["allocations"] += 1
        return buffer

    def require(self, nbytes: int) -> None:
        """Refuse what the device could never hold. Some drivers would take it, and end the process later."""
        description = self.gpu.description
        if nbytes > description.memory_bytes:
            raise OutOfMemory(
                f"this needs {format_bytes(nbytes)}, and {description.name} has "
                f"{format_bytes(description.memory_bytes)}"
            )

    def free(self, buffer: Buffer) -> None:
        block = self._held.pop(buffer)
        try:
            self.gpu.free(buffer)
        finally:
            self._allocator.free(block)

    def close(self) -> None:
        for buffer in list(self._held):
            self.free(buffer)

    @contextmanager
    def mapped(self, buffer: Buffer, offset: int, nbytes: int, *, write: bool) -> Iterator[Array]:
        """`Buffer.mapped` for any buffer, through a staging buffer where it must be."""
        with self.gpu.in_use():
            if self.gpu.description.unified:
                with buffer.mapped(offset, nbytes, write=write) as view:
                    yield view
                return
            staging = self.allocate(nbytes, mappable=True, readback=not write)
            try:
                if not write:
                    self.gpu.run([Copy(buffer, offset, staging, 0, nbytes)])
                with staging.mapped(0, nbytes, write=write) as view:
                    yield view
                if write:
                    self.gpu.run([Copy(staging, 0, buffer, offset, nbytes)])
            finally:
                self.free(staging)


class StagedBuffer:
    """A buffer that crosses on every step. With unified memory its two sides are one."""

    def __init__(self, memory: Memory, nbytes: int, *, readback: bool) -> None:
        self.host = memory.allocate(nbytes, mappable=True, readback=readback)
        self.device = self.host if memory.gpu.description.unified else memory.allocate(nbytes)

    def upload(self, nbytes: int) -> list[Copy]:
        return [Copy(self.host, 0, self.device, 0, nbytes)] if self.host is not self.device else []

    def download(self, nbytes: int) -> list[Copy]:
        return [Copy(self.device, 0, self.host, 0, nbytes)] if self.host is not self.device else []
