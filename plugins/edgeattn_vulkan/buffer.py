"""A Vulkan buffer with memory of its own, so that freeing it gives the memory back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from edgeattn.errors import OutOfMemory
from edgeattn.op import Array
from edgeattn.op.rounding import round_up
from edgeattn.plugin.memory import format_bytes
from edgeattn_vulkan.api import checked, require, vk
from edgeattn_vulkan.heaps import COHERENT, Heaps, Use

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_ATOM = 256  # a multiple of every device's nonCoherentAtomSize, which is a power of two and this at most
_FULL = (vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_OUT_OF_HOST_MEMORY)
_NULL = vk.ffi.NULL


class VulkanBuffer:
    def __init__(self, device: Any, heaps: Heaps, nbytes: int, use: Use) -> None:
        self.nbytes = nbytes
        self._device, self._heaps = device, heaps
        self._bytes: Array | None = None
        self._heap = self._size = 0
        handle, self._memory = vk.ffi.new("VkBuffer *"), vk.ffi.new("VkDeviceMemory *")
        info = vk.ffi.new(
            "VkBufferCreateInfo *", (vk.VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, _NULL, 0, nbytes, _USAGE)
        )
        with checked(f"allocating {nbytes} bytes"):
            require(vk.lib.vkCreateBuffer(device, info, _NULL, handle))
            self.handle = handle[0]
            try:
                self._coherent = bool(self._allocate(use) & COHERENT)
                require(vk.lib.vkBindBufferMemory(device, self.handle, self._memory[0], 0))
            except BaseException:
                self.free()
                raise

    @contextmanager
    def mapped(self, offset: int, nbytes: int, *, write: bool) -> Iterator[Array]:
        """No submit outlasts its call, so there is nothing to wait for."""
        yield self._fresh(offset, nbytes)[offset : offset + nbytes]
        if write:
            self._sync(vk.lib.vkFlushMappedMemoryRanges, offset, nbytes)

    def write(self, array: Array) -> None:
        """To its first bytes."""
        np.ndarray(array.shape, array.dtype, self._fresh(0, array.nbytes))[...] = array
        self._sync(vk.lib.vkFlushMappedMemoryRanges, 0, array.nbytes)

    def read(self, array: Array) -> None:
        array[...] = np.ndarray(array.shape, array.dtype, self._fresh(0, array.nbytes))

    def free(self) -> None:
        """Vulkan lets null handles be freed."""
        handle, memory, size = self.handle, self._memory[0], self._size
        self.handle, self._memory[0], self._size, self._bytes = _NULL, _NULL, 0, np.empty(0, np.uint8)
        vk.lib.vkDestroyBuffer(self._device, handle, _NULL)
        vk.lib.vkFreeMemory(self._device, memory, _NULL)
        self._heaps.taken[self._heap] -= size

    def _allocate(self, use: Use) -> int:
        """Returns the memory's flags. Other programs may have filled a heap, so the next type is tried."""
        needs, heaps = vk.ffi.new("VkMemoryRequirements *"), self._heaps
        vk.lib.vkGetBufferMemoryRequirements(self._device, self.handle, needs)
        size, memory = round_up(needs.size, _ATOM), vk.ffi.new("VkDeviceMemory *")
        for index in heaps.candidates(use, needs.memoryTypeBits, size):
            info = vk.ffi.new(
                "VkMemoryAllocateInfo *", (vk.VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, _NULL, size, index)
            )
            if (result := vk.lib.vkAllocateMemory(self._device, info, _NULL, memory)) not in _FULL:
                require(result)
                flags, self._heap = heaps.types[index]
                self._memory, self._size = memory, size
                heaps.taken[self._heap] += size
                return flags
        raise OutOfMemory(f"none of the device's heaps has room for {format_bytes(size)} more")

    def _fresh(self, offset: int, nbytes: int) -> Array:
        """All its bytes, with these as the device left them. A write needs that too, for its atoms' rest."""
        if self._bytes is None:  # most buffers are never mapped
            with checked("mapping a buffer"):
                mapping = vk.vkMapMemory(self._device, self._memory[0], 0, self._size, 0)
            self._bytes = np.frombuffer(mapping, np.uint8, self.nbytes)
        self._sync(vk.lib.vkInvalidateMappedMemoryRanges, offset, nbytes)
        return self._bytes

    def _sync(self, call: Any, offset: int, nbytes: int) -> None:
        if nbytes and not self._coherent:
            first, end = offset // _ATOM * _ATOM, round_up(offset + nbytes, _ATOM)
            fields = (vk.VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE, _NULL, self._memory[0], first, end - first)
            with checked("mapping a buffer"):
                require(call(self._device, 1, vk.ffi.new("VkMappedMemoryRange *", fields)))
