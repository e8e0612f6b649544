"""How fast a device's memory is."""

from contextlib import closing

from edgeattn.gpu.device import Copy
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.memory import Memory
from edgeattn.gpu.trial import least_seconds
from edgeattn.plugin import HostAllocator

_BEYOND_CACHES = 2**27


def bandwidth(gpu: Gpu) -> float:
    """Bytes a second that copies between two of its buffers read and write, at best."""
    with closing(Memory(gpu, HostAllocator())) as memory:
        nbytes = min(_BEYOND_CACHES, memory.buffer_bytes)
        a, b = memory.allocate(nbytes), memory.allocate(nbytes)
        copies = [Copy(a, 0, b, 0, nbytes), Copy(b, 0, a, 0, nbytes)] * 2
        return 2 * nbytes * len(copies) / least_seconds(lambda: gpu.run(copies))
