"""A Vulkan buffer with memory of its own, so that freeing it gives the memory back."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from edgeattn.op import Array
from edgeattn_vulkan.api import checked, vk

MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


def memory_types(physical: Any) -> list[int]:
    """The flags of each."""
    memory = vk.vkGetPhysicalDeviceMemoryProperties(physical)
    return [memory.memoryTypes[index].propertyFlags for index in range(memory.memoryTypeCount)]


def choose_type(types: Sequence[int], allowed: int, *, mappable: bool, unified: bool) -> int:
    """Vulkan promises every buffer a mappable type. One type may be all that there is."""
    needed = MAPPABLE if mappable else 0

    def merit(index: int) -> tuple[bool, bool]:
        flags, staging = types[index], mappable and not unified
        return bool(flags & (_CACHED if staging else _LOCAL)), mappable and bool(flags & _CACHED)

    fitting = (
        index for index, flags in enumerate(types) if allowed >> index & 1 and flags & needed == needed
    )
    return max(fitting, key=merit)


class VulkanBuffer:
    def __init__(
        self, device: Any, types: Sequence[int], nbytes: int, *, mappable: bool, unified: bool
    ) -> None:
        self.nbytes = nbytes
        with checked(f"allocating {nbytes} bytes"), ExitStack() as undo:
            self.handle = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(size=nbytes, usage=_USAGE), None)
            undo.callback(vk.vkDestroyBuffer, device, self.handle, None)
            needs = vk.vkGetBufferMemoryRequirements(device, self.handle)
            chosen = choose_type(types, needs.memoryTypeBits, mappable=mappable, unified=unified)
            info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=chosen)
            memory = vk.vkAllocateMemory(device, info, None)
            undo.callback(vk.vkFreeMemory, device, memory, None)
            vk.vkBindBufferMemory(device, self.handle, memory, 0)
            self._bytes = np.frombuffer(
                vk.vkMapMemory(device, memory, 0, nbytes, 0) if mappable else b"", np.uint8
            )
            self._undo = undo.pop_all()

    @contextmanager
    def mapped(self, offset: int, nbytes: int, *, write: bool) -> Iterator[Array]:
        """The memory is coherent, and no submit outlasts its call, so this only takes a view."""
        yield self._bytes[offset : offset + nbytes]

    def like(self, array: Array) -> Array:
        """Its first bytes, with that array's shape and type."""
        return np.ndarray(array.shape, array.dtype, self._bytes)

    def free(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        self._undo.close()
