"""A device's memory types and heaps, and which of them suit a buffer."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from edgeattn_vulkan.api import vk

Use: TypeAlias = Literal["device", "shared", "upload", "readback"]
"""For kernels alone; for kernels, and written by the host; the source of copies; read by the host."""

LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
COHERENT = vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_ORDINARY = LOCAL | VISIBLE | COHERENT | CACHED  # any other flag is for images, protection or debugging

# For each use, whether a flag is wanted, the weightiest first. A GPU that reads what the host caches must
# snoop the host's caches, and a host that reads what it does not cache fetches every word on its own.
_WISHES: dict[Use, dict[int, bool]] = {
    "device": {LOCAL: True, CACHED: False, VISIBLE: False},
    "shared": {LOCAL: True, CACHED: False, COHERENT: True},
    "upload": {LOCAL: False, CACHED: False, COHERENT: True},
    "readback": {CACHED: True, COHERENT: True, LOCAL: False},
}


class MemoryType(NamedTuple):
    flags: int
    heap: int


class Heaps:
    def __init__(self, types: Sequence[MemoryType], sizes: Sequence[int]) -> None:
        self.types, self.sizes = types, sizes
        self.taken = [0] * len(sizes)
        """By this device's buffers."""
        self._ranked = {use: self._rank(use) for use in _WISHES}

    @classmethod
    def of(cls, physical: Any) -> "Heaps":
        memory = vk.vkGetPhysicalDeviceMemoryProperties(physical)  # its arrays live only as long as it does
        types = memory.memoryTypes[0 : memory.memoryTypeCount]
        sizes = [heap.size for heap in memory.memoryHeaps[0 : memory.memoryHeapCount]]
        return cls([MemoryType(each.propertyFlags, each.heapIndex) for each in types], sizes)

    @property
    def unified(self) -> bool:
        """Whether the host can map all of the device's own memory, and not just a window on it."""
        return self._heaps(LOCAL) == self._heaps(LOCAL | VISIBLE)

    def nbytes(self, *, discrete: bool) -> int:
        """What kernels can read at full speed. For an integrated GPU, the host's memory is as near."""
        return sum(self.sizes[heap] for heap in self._heaps(LOCAL if discrete else 0))

    def candidates(self, use: Use, allowed: int, nbytes: int) -> list[int]:
        """The types that have their bit in `allowed` and room in their heap, the best first."""
        room = [size - taken for size, taken in zip(self.sizes, self.taken, strict=True)]
        return [x for x in self._ranked[use] if allowed >> x & 1 and nbytes <= room[self.types[x].heap]]

    def _heaps(self, flags: int) -> set[int]:
        return {each.heap for each in self.types if each.flags & flags == flags and _ordinary(each)}

    def _rank(self, use: Use) -> list[int]:
        def faults(index: int) -> list[bool]:
            return [bool(self.types[index].flags & flag) != wanted for flag, wanted in _WISHES[use].items()]

        usable = (
            index
            for index, each in enumerate(self.types)
            if _ordinary(each) and (use == "device" or each.flags & VISIBLE)
        )
        return sorted(usable, key=faults)


def _ordinary(memory: MemoryType) -> bool:
    return not memory.flags & ~_ORDINARY
