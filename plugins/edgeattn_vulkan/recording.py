"""A command buffer that is recorded once and submitted many times."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeAlias, cast

from edgeattn.gpu.device import Buffer, Command, Copy, Dispatch, Transfer, Variant
from edgeattn.gpu.optional import IN_FLIGHT
from edgeattn_vulkan.api import FAILURES, checked, require, vk
from edgeattn_vulkan.buffer import VulkanBuffer
from edgeattn_vulkan.descriptors import Descriptors

_Call: TypeAlias = tuple[Callable[..., None], tuple[Any, ...]]

_COMPUTE, _TRANSFER = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_ANYONE = _COMPUTE | _TRANSFER | vk.VK_PIPELINE_STAGE_HOST_BIT
_WRITES = {_COMPUTE: vk.VK_ACCESS_SHADER_WRITE_BIT, _TRANSFER: vk.VK_ACCESS_TRANSFER_WRITE_BIT}
_ACCESSES = {
    _COMPUTE: vk.VK_ACCESS_SHADER_READ_BIT | _WRITES[_COMPUTE],
    _TRANSFER: vk.VK_ACCESS_TRANSFER_READ_BIT | _WRITES[_TRANSFER],
}
_ACCESSES[_ANYONE] = _ACCESSES[_COMPUTE] | _ACCESSES[_TRANSFER] | vk.VK_ACCESS_HOST_READ_BIT
_BARRIERS = {
    (before, after): vk.ffi.new(
        "VkMemoryBarrier *", (vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER, vk.ffi.NULL, writes, accesses)
    )
    for before, writes in _WRITES.items()
    for after, accesses in _ACCESSES.items()
}
_FENCE, _BEGIN = vk.VkFenceCreateInfo(), vk.VkCommandBufferBeginInfo()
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
            self._fence = vk.vkCreateFence(device, _FENCE, None)
            undo.callback(vk.lib.vkDestroyFence, device, self._fence, vk.ffi.NULL)
            layouts = {x.buffers: _kernel(x).set_layout for x in commands if isinstance(x, Dispatch)}
            self._descriptors = Descriptors(device, layouts)
            undo.callback(self._descriptors.free)
            if timed:
                info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self._stamps)
                self._queries = vk.vkCreateQueryPool(device, info, None)
                undo.callback(vk.vkDestroyQueryPool, device, self._queries, None)
            info = vk.VkCommandBufferAllocateInfo(commandPool=queue.command_pool, commandBufferCount=1)
            self._buffers = vk.vkAllocateCommandBuffers(device, info)
            self._buffer = self._buffers[0]
            undo.callback(vk.lib.vkFreeCommandBuffers, device, queue.command_pool, 1, self._buffers)
            self._calls = list(self._translate(commands))
            self._encode()
            self._submits = vk.ffi.new("VkSubmitInfo *", {"sType": vk.VK_STRUCTURE_TYPE_SUBMIT_INFO})
            self._submits.commandBufferCount, self._submits.pCommandBuffers = 1, self._buffers
            self._fences = vk.ffi.new("VkFence[]", [self._fence])
            self._undo = undo.pop_all()

    def run(self, writes: Sequence[Transfer], reads: Sequence[Transfer]) -> list[float]:
        run_in_order(self._queue, (self,), writes, reads)
        return self._seconds() if self._stamps else []

    def rebind(self, moved: Mapping[Buffer, Buffer]) -> None:
        """Vulkan voids a command buffer whose descriptors change, so the same calls fill it again."""
        with checked("recording commands"):
            if self._descriptors.rebind(moved):
                self._encode()

    def submit(self) -> None:
        require(vk.lib.vkResetFences(self._queue.device, 1, self._fences))
        require(vk.lib.vkQueueSubmit(self._queue.handle, 1, self._submits, self._fence))

    def wait(self) -> None:
        require(vk.lib.vkWaitForFences(self._queue.device, 1, self._fences, True, _FOREVER))

    def free(self) -> None:
        self._undo.close()

    def _encode(self) -> None:
        require(vk.lib.vkBeginCommandBuffer(self._buffer, vk.ffi.addressof(_BEGIN)))
        for function, arguments in self._calls:
            function(*arguments)
        require(vk.lib.vkEndCommandBuffer(self._buffer))

    def _translate(self, commands: Sequence[Command]) -> Iterator[_Call]:
        """A barrier names only the stages on its two sides: a wider one flushes caches that no kernel uses.

        Barriers chain, so a command still sees all that came before it, in this submit or an earlier one.
        """
        lib, null, buffer, pipeline = vk.lib, vk.ffi.NULL, self._buffer, None
        compute, shader = vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.VK_SHADER_STAGE_COMPUTE_BIT
        stamp = (buffer, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT)
        if self._stamps:
            yield lib.vkCmdResetQueryPool, (buffer, self._queries, 0, self._stamps)
            yield lib.vkCmdWriteTimestamp, (*stamp, self._queries, 0)
        stages = [_TRANSFER if isinstance(each, Copy) else _COMPUTE for each in commands]
        sides = itertools.pairwise([*stages, _ANYONE])
        for number, (command, between) in enumerate(zip(commands, sides, strict=True), 1):
            if isinstance(command, Copy):
                source, source_offset, target, target_offset, nbytes = command
                region = vk.ffi.new("VkBufferCopy *", (source_offset, target_offset, nbytes))
                yield lib.vkCmdCopyBuffer, (buffer, _handle(source), _handle(target), 1, region)
            else:
                kernel, sets = _kernel(command), self._descriptors.addresses[command.buffers]
                if kernel.pipeline is not pipeline:
                    yield lib.vkCmdBindPipeline, (buffer, compute, pipeline := kernel.pipeline)
                yield lib.vkCmdBindDescriptorSets, (buffer, compute, kernel.layout, 0, 1, sets, 0, null)
                args = command.args
                yield lib.vkCmdPushConstants, (buffer, kernel.layout, shader, 0, len(args), args)
                yield lib.vkCmdDispatch, (buffer, *command.groups)
            yield lib.vkCmdPipelineBarrier, (buffer, *between, 0, 1, _BARRIERS[between], 0, null, 0, null)
            if self._stamps:
                yield lib.vkCmdWriteTimestamp, (*stamp, self._queries, number)

    def _seconds(self) -> list[float]:
        queue, count = self._queue, self._stamps
        ticks, flags = (
            vk.ffi.new("uint64_t[]", count),
            vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT,
        )
        with checked("timing kernels"):
            vk.vkGetQueryPoolResults(queue.device, self._queries, 0, count, 8 * count, ticks, 8, flags)
        return [
            (end - start) % 2**queue.timestamp_bits * queue.tick_seconds
            for start, end in itertools.pairwise(ticks)
        ]


def run_in_order(
    queue: Queue, recordings: Sequence[VulkanRecording], writes: Sequence[Transfer], reads: Sequence[Transfer]
) -> None:
    for buffer, array in writes:
        cast(VulkanBuffer, buffer).write(array)
    with checked("running kernels"):
        try:
            for number, recording in enumerate(recordings):
                if number >= IN_FLIGHT:
                    recordings[number - IN_FLIGHT].wait()
                recording.submit()
            for recording in recordings[-IN_FLIGHT:]:
                recording.wait()
        except BaseException:  # nothing may be freed while the device still uses it
            with suppress(*FAILURES):
                vk.vkQueueWaitIdle(queue.handle)
            raise
    for buffer, array in reads:
        cast(VulkanBuffer, buffer).read(array)


def _kernel(dispatch: Dispatch) -> VulkanKernel:
    return cast(VulkanKernel, dispatch.kernel)


def _handle(buffer: object) -> Any:
    return cast(VulkanBuffer, buffer).handle
