"""A command buffer that is recorded once and submitted many times."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, cast

from edgeattn.gpu.device import Command, Copy, Dispatch, Transfer, Variant
from edgeattn_vulkan.api import FAILURES, checked, require, vk
from edgeattn_vulkan.buffer import VulkanBuffer

_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_HOST_READ_BIT
_BARRIER = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_FOREVER = 2**64 - 1  # a device that hangs is reset by its driver, and the wait then fails


class Queue(NamedTuple):
    device: Any
    handle: Any
    command_pool: Any
    timestamp_bits: int
    tick_seconds: float


class VulkanKernel(NamedTuple):
    variant: Variant
    set_layout: Any
    layout: Any
    pipeline: Any
    cache: bytes

    def binary(self) -> bytes:
        return self.cache


class VulkanRecording:
    def __init__(self, queue: Queue, commands: Sequence[Command], timed: bool) -> None:
        self._queue = queue
        self._stamps = len(commands) + 1 if timed else 0
        device = queue.device
        with ExitStack() as undo:
            self._fence = vk.vkCreateFence(device, vk.VkFenceCreateInfo(), None)
            undo.callback(vk.vkDestroyFence, device, self._fence, None)
            size = vk.VkDescriptorPoolSize(
                _STORAGE, 1 + sum(len(each.buffers) for each in commands if isinstance(each, Dispatch))
            )
            info = vk.VkDescriptorPoolCreateInfo(maxSets=1 + len(commands), pPoolSizes=[size])
            self._descriptors = vk.vkCreateDescriptorPool(device, info, None)
            undo.callback(vk.vkDestroyDescriptorPool, device, self._descriptors, None)
            if timed:
                info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self._stamps)
                self._queries = vk.vkCreateQueryPool(device, info, None)
                undo.callback(vk.vkDestroyQueryPool, device, self._queries, None)
            info = vk.VkCommandBufferAllocateInfo(commandPool=queue.command_pool, commandBufferCount=1)
            self._buffer = vk.vkAllocateCommandBuffers(device, info)[0]
            undo.callback(vk.vkFreeCommandBuffers, device, queue.command_pool, 1, [self._buffer])
            self._record(commands)
            self._submit = vk.VkSubmitInfo(pCommandBuffers=[self._buffer])
            self._submits = vk.ffi.addressof(self._submit)
            self._fences = vk.ffi.new("VkFence[]", [self._fence])
            self._undo = undo.pop_all()

    def run(self, writes: Sequence[Transfer], reads: Sequence[Transfer]) -> list[float]:
        device, fences = self._queue.device, self._fences
        for buffer, array in writes:
            cast(VulkanBuffer, buffer).like(array)[...] = array
        with checked("running kernels"):
            try:
                require(vk.lib.vkResetFences(device, 1, fences))
                require(vk.lib.vkQueueSubmit(self._queue.handle, 1, self._submits, self._fence))
                require(vk.lib.vkWaitForFences(device, 1, fences, True, _FOREVER))
            except BaseException:  # nothing may be freed while the device still uses it
                with suppress(*FAILURES):
                    vk.vkQueueWaitIdle(self._queue.handle)
                raise
            for buffer, array in reads:
                array[...] = cast(VulkanBuffer, buffer).like(array)
            return self._seconds() if self._stamps else []

    def free(self) -> None:
        self._undo.close()

    def _record(self, commands: Sequence[Command]) -> None:
        buffer, after = self._buffer, _STAGES | vk.VK_PIPELINE_STAGE_HOST_BIT
        vk.vkBeginCommandBuffer(buffer, vk.VkCommandBufferBeginInfo())
        if self._stamps:
            vk.vkCmdResetQueryPool(buffer, self._queries, 0, self._stamps)
        self._stamp(0)
        for number, command in enumerate(commands, 1):
            if isinstance(command, Copy):
                region = vk.VkBufferCopy(command.source_offset, command.target_offset, command.nbytes)
                vk.vkCmdCopyBuffer(buffer, _handle(command.source), _handle(command.target), 1, [region])
            else:
                self._dispatch(command)
            vk.vkCmdPipelineBarrier(buffer, _STAGES, after, 0, 1, _BARRIER, 0, None, 0, None)
            self._stamp(number)
        vk.vkEndCommandBuffer(buffer)

    def _dispatch(self, dispatch: Dispatch) -> None:
        device, buffer, kernel = self._queue.device, self._buffer, cast(VulkanKernel, dispatch.kernel)
        info = vk.VkDescriptorSetAllocateInfo(
            descriptorPool=self._descriptors, pSetLayouts=[kernel.set_layout]
        )
        sets = vk.vkAllocateDescriptorSets(device, info)
        bound = [vk.VkDescriptorBufferInfo(_handle(each), 0, each.nbytes) for each in dispatch.buffers]
        write = vk.VkWriteDescriptorSet(
            dstSet=sets[0], descriptorType=_STORAGE, descriptorCount=len(bound), pBufferInfo=bound
        )
        vk.vkUpdateDescriptorSets(device, 1, write, 0, None)
        compute, args = vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.ffi.from_buffer(dispatch.args)
        vk.vkCmdBindPipeline(buffer, compute, kernel.pipeline)
        vk.vkCmdBindDescriptorSets(buffer, compute, kernel.layout, 0, 1, sets, 0, None)
        vk.vkCmdPushConstants(buffer, kernel.layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(args), args)
        vk.vkCmdDispatch(buffer, *dispatch.groups)

    def _stamp(self, number: int) -> None:
        if self._stamps:
            vk.vkCmdWriteTimestamp(
                self._buffer, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._queries, number
            )

    def _seconds(self) -> list[float]:
        queue, count = self._queue, self._stamps
        ticks, flags = (
            vk.ffi.new("uint64_t[]", count),
            vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT,
        )
        vk.vkGetQueryPoolResults(queue.device, self._queries, 0, count, 8 * count, ticks, 8, flags)
        return [
            (end - start) % 2**queue.timestamp_bits * queue.tick_seconds
            for start, end in itertools.pairwise(ticks)
        ]


def _handle(buffer: object) -> Any:
    return cast(VulkanBuffer, buffer).handle
