"""A recording's descriptor sets: one for each distinct list of buffers that its dispatches get."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, cast

from edgeattn.gpu.device import Buffer
from edgeattn_vulkan.api import require, vk
from edgeattn_vulkan.buffer import VulkanBuffer

Bound: TypeAlias = tuple[Buffer, ...]

_STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER


class Descriptors:
    def __init__(self, device: Any, layouts: Mapping[Bound, Any]) -> None:
        """`layouts` has the set layout of each list."""
        self._device, self._bound = device, list(layouts)
        self._sets = vk.ffi.new("VkDescriptorSet[]", len(layouts))
        self.addresses = {bound: self._sets + index for index, bound in enumerate(layouts)}
        """Of each list's set. They last as long as this object, and are by the buffers that it began with."""
        self._pool = vk.ffi.NULL
        if not layouts:
            return
        size = vk.VkDescriptorPoolSize(_STORAGE, sum(map(len, layouts)))
        info = vk.VkDescriptorPoolCreateInfo(maxSets=len(layouts), pPoolSizes=[size])
        self._pool = vk.vkCreateDescriptorPool(device, info, None)
        try:
            info = vk.VkDescriptorSetAllocateInfo(descriptorPool=self._pool, pSetLayouts=[*layouts.values()])
            require(vk.lib.vkAllocateDescriptorSets(device, vk.ffi.addressof(info), self._sets))
            self._update(range(len(layouts)))
        except BaseException:
            self.free()
            raise

    def rebind(self, moved: Mapping[Buffer, Buffer]) -> bool:
        """Whether any set changed."""
        changed = [index for index, bound in enumerate(self._bound) if not moved.keys().isdisjoint(bound)]
        for index in changed:
            self._bound[index] = tuple(moved.get(each, each) for each in self._bound[index])
        if changed:
            self._update(changed)
        return bool(changed)

    def free(self) -> None:
        vk.lib.vkDestroyDescriptorPool(self._device, self._pool, vk.ffi.NULL)

    def _update(self, indices: Iterable[int]) -> None:
        null, kind = vk.ffi.NULL, vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
        infos = {
            index: vk.ffi.new(
                "VkDescriptorBufferInfo[]",
                [(cast(VulkanBuffer, each).handle, 0, each.nbytes) for each in self._bound[index]],
            )
            for index in indices
        }
        writes = [(kind, null, self._sets[at], 0, 0, len(x), _STORAGE, null, x) for at, x in infos.items()]
        vk.lib.vkUpdateDescriptorSets(
            self._device, len(writes), vk.ffi.new("VkWriteDescriptorSet[]", writes), 0, null
        )
