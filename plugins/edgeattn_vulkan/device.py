"""A Device on Vulkan."""

import struct
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, cast

from edgeattn.errors import Unsupported
from edgeattn.gpu.device import ARGS_BYTES, Command, Description, Recording, Transfer, Variant
from edgeattn_vulkan import spirv, statistics
from edgeattn_vulkan.api import FAILURES, checked, vk
from edgeattn_vulkan.buffer import VulkanBuffer
from edgeattn_vulkan.heaps import Heaps, Use
from edgeattn_vulkan.recording import Queue, VulkanKernel, VulkanRecording, run_in_order

_GROUP_SIZE_ID = 100  # in dialect.glsl


class VulkanDevice:
    """Destroyed once nothing names it, as after it was lost. Whoever has a buffer or a recording names it."""

    def __init__(
        self, physical: Any, device: Any, family: Any, description: Description, *, has_statistics: bool
    ) -> None:
        self.description = description
        self._has_statistics = has_statistics
        self._device = device
        self._undo = ExitStack()
        self._undo.callback(vk.vkDestroyDevice, device, None)
        weakref.finalize(self, self._undo.close).atexit = False
        self._heaps = Heaps.of(physical)
        self._layouts: dict[int, tuple[Any, Any]] = {}
        # Both need a name: cffi frees a struct or an array even while one of its members is in use.
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
        properties = vk.vkGetPhysicalDeviceProperties(physical)
        info = vk.VkCommandPoolCreateInfo(
            flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, queueFamilyIndex=family
        )
        self._queue = Queue(
            device,
            vk.vkGetDeviceQueue(device, family, 0),
            self._own(vk.vkCreateCommandPool(device, info, None), vk.vkDestroyCommandPool),
            families[family].timestampValidBits,
            properties.limits.timestampPeriod * 1e-9,
        )

    def allocate(self, nbytes: int, *, mappable: bool) -> VulkanBuffer:
        use: Use = "device" if not mappable else "shared" if self.description.unified else "upload"
        return VulkanBuffer(self._device, self._heaps, nbytes, use)

    def allocate_readback(self, nbytes: int) -> VulkanBuffer:
        return VulkanBuffer(self._device, self._heaps, nbytes, "readback")

    def spills(self, variant: Variant) -> int:
        """More than 0 if the compiler says that the kernel keeps variables in memory."""
        if not self._has_statistics:
            return 0
        kernel = self.build(variant, None, vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR)
        with checked("asking about a kernel"):
            return statistics.spills(statistics.statistics(self._device, kernel.pipeline))

    def build(self, variant: Variant, binary: bytes | None, flags: int = 0) -> VulkanKernel:
        shader = spirv.load(spirv.file_name(variant))
        try:
            if shader.buffers not in self._layouts:  # so that kernels can share a descriptor set
                self._layouts[shader.buffers] = self._new_layouts(shader.buffers)
            layouts = self._layouts[shader.buffers]
            return VulkanKernel(
                variant, *layouts, *self._pipeline(shader, variant, layouts[1], binary or b"", flags)
            )
        except FAILURES as error:  # Vulkan has no compiler's log
            raise Unsupported(
                f"kernel {variant.name} does not build on {self.description.name}: {error!r}"
            ) from error

    def record(self, commands: Sequence[Command], *, timed: bool) -> VulkanRecording:
        if timed and not self._queue.timestamp_bits:
            raise Unsupported(f"{self.description.name} cannot time its kernels")
        with checked("recording commands"):
            return VulkanRecording(self._queue, commands, timed)

    def run_in_order(
        self, recordings: Sequence[Recording], writes: Sequence[Transfer], reads: Sequence[Transfer]
    ) -> None:
        run_in_order(self._queue, cast(Sequence[VulkanRecording], recordings), writes, reads)

    def _own(self, handle: Any, destroy: Any) -> Any:
        self._undo.callback(destroy, self._device, handle, None)
        return handle

    def _new_layouts(self, buffers: int) -> tuple[Any, Any]:
        """Of the descriptor set, and of the pipeline."""
        compute, storage = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        bindings = [
            vk.VkDescriptorSetLayoutBinding(
                binding=index, descriptorType=storage, descriptorCount=1, stageFlags=compute
            )
            for index in range(buffers)
        ]
        info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
        set_layout = vk.vkCreateDescriptorSetLayout(self._device, info, None)
        self._own(set_layout, vk.vkDestroyDescriptorSetLayout)
        args = vk.VkPushConstantRange(stageFlags=compute, size=ARGS_BYTES)
        info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[set_layout], pPushConstantRanges=[args])
        layout = vk.vkCreatePipelineLayout(self._device, info, None)
        return set_layout, self._own(layout, vk.vkDestroyPipelineLayout)

    def _pipeline(
        self, shader: spirv.Shader, variant: Variant, layout: Any, binary: bytes, flags: int
    ) -> tuple[Any, bytes]:
        """The pipeline, and the content of its cache."""
        device, constants = self._device, dict(variant.constants)
        values = {id_: constants[name] for name, id_ in shader.constants.items()}
        values[_GROUP_SIZE_ID] = constants["THREADS"]
        packed = vk.ffi.from_buffer(struct.pack(f"{len(values)}i", *values.values()))
        entries = [vk.VkSpecializationMapEntry(id_, 4 * index, 4) for index, id_ in enumerate(values)]
        special = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=len(packed), pData=packed)
        with ExitStack() as undo:
            info = vk.VkShaderModuleCreateInfo(codeSize=len(shader.code), pCode=shader.code)
            module = vk.vkCreateShaderModule(device, info, None)
            undo.callback(vk.vkDestroyShaderModule, device, module, None)
            info = vk.VkPipelineCacheCreateInfo(
                initialDataSize=len(binary), pInitialData=vk.ffi.from_buffer(binary)
            )
            cache = vk.vkCreatePipelineCache(device, info, None)
            undo.callback(vk.vkDestroyPipelineCache, device, cache, None)
            whole = vk.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            stage = vk.VkPipelineShaderStageCreateInfo(
                flags=whole if "COOPERATIVE_MATRIX" in dict(variant.switches) else 0,
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName="main",
                pSpecializationInfo=special,
            )
            info = vk.VkComputePipelineCreateInfo(flags=flags, stage=stage, layout=layout)
            pipeline = vk.vkCreateComputePipelines(device, cache, 1, [info], None)[0]
            return self._own(pipeline, vk.vkDestroyPipeline), self._content(cache)

    def _content(self, cache: Any) -> bytes:
        """The package does not wrap this call. Without the content, the next process compiles again."""
        size = vk.ffi.new("size_t *")
        if vk.lib.vkGetPipelineCacheData(self._device, cache, size, vk.ffi.NULL) != vk.VK_SUCCESS:
            return b""
        content = vk.ffi.new("char[]", size[0])
        whole = vk.lib.vkGetPipelineCacheData(self._device, cache, size, content) == vk.VK_SUCCESS
        return bytes(vk.ffi.buffer(content, size[0])) if whole else b""
