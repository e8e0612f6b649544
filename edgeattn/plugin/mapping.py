"""Memory straight from the system, which has it back as soon as the last view of it is gone."""

import ctypes
import mmap
import weakref
from contextlib import suppress

import numpy as np

from edgeattn import forks
from edgeattn.op import Array
from edgeattn.op.rounding import round_up

_REGION = 64 * 2**20
_HUGE_AFTER = 4 * 2**20  # a huge page becomes resident whole, which only a large cache can afford


def trim_heap() -> None:
    """After parsing a large file. glibc keeps what was freed: 20 MiB, for a small tokenizer."""
    with suppress(AttributeError, OSError, TypeError):  # other C libraries lack the function
        ctypes.CDLL(None).malloc_trim(0)


class Mapper:
    """A long decode spends a tenth of its time walking page tables, unless its cache lies on huge pages.

    A chunk is smaller than one of those. So on Linux, once a cache is large, its chunks are cut from a region
    one after another. No address is used twice, and a region lives as long as any of its chunks.
    """

    def __init__(self) -> None:
        self._lock = forks.lock()
        self._handed_out = 0
        self._region: mmap.mmap | None = None
        self._end = 0

    def map(self, nbytes: int) -> Array:
        with self._lock:
            self._handed_out += nbytes
            if hasattr(mmap, "MADV_HUGEPAGE") and self._handed_out > _HUGE_AFTER:
                with suppress(OSError):  # no huge pages, or no address space for a whole region
                    return self._cut(nbytes)
        if hasattr(mmap, "MAP_POPULATE"):  # one fault instead of hundreds
            return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE), np.uint8)
        return np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), np.uint8)

    def _cut(self, nbytes: int) -> Array:
        if nbytes > _REGION // 8:  # a model's weights get a region of their own
            return np.frombuffer(_huge_region(nbytes), np.uint8)
        size = round_up(nbytes, mmap.PAGESIZE)
        if self._region is None or self._end + size > _REGION:
            self._region, self._end = _huge_region(_REGION), 0
        start, self._end = self._end, self._end + size
        data = np.frombuffer(self._region, np.uint8, nbytes, start)
        weakref.finalize(data, self._region.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        return data


def _huge_region(nbytes: int) -> mmap.mmap:
    region = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    region.madvise(mmap.MADV_HUGEPAGE)
    return region
