"""How fast a device's memory is."""

import time
from contextlib import closing

from edgeattn.gpu.device import Copy
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.memory import Memory
from edgeattn.plugin import HostAllocator

_BEYOND_CACHES = 2**27


def bandwidth(gpu: Gpu) -> float:
    """Bytes a second that copies between two of its buffers read and write, at best."""
    with closing(Memory(gpu, HostAllocator())) as memory:
        nbytes = min(_BEYOND_CACHES, memory.buffer_bytes)
        a, b = memory.allocate(nbytes), memory.allocate(nbytes)
        copies, seconds = [Copy(a, 0, b, 0, nbytes), Copy(b, 0, a, 0, nbytes)] * 2, []
        for _ in range(5):
            start = time.perf_counter()
            gpu.run(copies)
            seconds.append(time.perf_counter() - start)
    return 2 * nbytes * len(copies) / min(seconds)
