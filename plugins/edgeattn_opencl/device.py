"""A Device on pyopencl."""

import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, cast

import numpy as np

from edgeattn.errors import Unsupported
from edgeattn.files import installed_file
from edgeattn.gpu.device import ARGS_BYTES, Buffer, Command, Copy, Description, Recording, Transfer, Variant
from edgeattn.gpu.optional import IN_FLIGHT, rebound
from edgeattn.op import Array
from edgeattn_opencl.api import checked, cl

_BYTE = np.dtype(np.uint8)
_ARGS = np.dtype((np.void, ARGS_BYTES))


class OpenClDevice:
    def __init__(self, device: Any, description: Description) -> None:
        self.description = description
        self._device = device
        # PoCL has a cache of its own. Asked for a binary, it compiles again, several times as slowly.
        self.gives_binaries = device.platform.name != "Portable Computing Language"
        self._context = cl.Context([device])
        self._queue = cl.CommandQueue(self._context)

    def allocate(self, nbytes: int, *, mappable: bool) -> "OpenClBuffer":
        flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if mappable else 0)
        with checked(f"allocating {nbytes} bytes", allocating=True):
            handle = cl.Buffer(self._context, flags, nbytes)
            try:  # Drivers allocate on first use. It must fail now if it will.
                cl.enqueue_fill_buffer(self._queue, handle, np.zeros(1, np.uint32), 0, nbytes).wait()
            except BaseException:
                handle.release()
                raise
        return OpenClBuffer(self._queue, handle, nbytes)

    def build(self, variant: Variant, binary: bytes | None) -> "OpenClKernel":
        defined = dict(variant.switches + variant.constants)
        off = dict.fromkeys(("FP16", "INTEGER_DOT", "MIXED_DOT"), 0)
        options = [f"-D{name}={value}" for name, value in (off | defined).items()]
        if defined.keys() & {"INTEGER_DOT", "MIXED_DOT"}:  # the default language is 1.2 at most
            major = self._device.version.split()[1][0]
            options += [f"-cl-std=CL{major}.0"] if major in "23" else []
        try:
            if binary is None:
                program = cl.Program(self._context, source(variant).decode())
            else:
                program = cl.Program(self._context, [self._device], [binary])
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                program.build(options)
            # One for all dispatches: pyopencl generates a module for each Kernel, and never frees it.
            handle = cl.Kernel(program, "run")
            # With their types known, setting the buffers and the struct takes a tenth of the time.
            handle.set_scalar_arg_dtypes([*[None] * (handle.num_args - 1), _ARGS])
            most: Any = handle.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        except cl.Error as error:
            log = " ".join(str(error).split())
            raise Unsupported(
                f"kernel {variant.name} does not build on {self.description.name}: {log}"
            ) from error
        if most < defined["THREADS"]:
            raise Unsupported(
                f"{self.description.name} runs {variant.name} with {most} threads a group at most"
            )
        return OpenClKernel(variant, program, handle, defined["THREADS"], self.gives_binaries)

    def spills(self, variant: Variant) -> int:
        """The bytes of a thread's private memory. On a CPU that is the stack, which every kernel has."""
        if self.description.software:
            return 0
        handle, wanted = self.build(variant, None).handle, cl.kernel_work_group_info.PRIVATE_MEM_SIZE
        with checked("asking about a kernel"):
            return cast(int, handle.get_work_group_info(wanted, self._device))

    def record(self, commands: Sequence[Command], *, timed: bool) -> "OpenClRecording":
        return OpenClRecording(self._timed_queue if timed else self._queue, commands, timed)

    def run_in_order(
        self, recordings: Sequence[Recording], writes: Sequence[Transfer], reads: Sequence[Transfer]
    ) -> None:
        _run_in_order(self._queue, cast(Sequence[OpenClRecording], recordings), writes, reads)

    @functools.cached_property
    def _timed_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)


class OpenClBuffer:
    def __init__(self, queue: cl.CommandQueue, handle: cl.Buffer, nbytes: int) -> None:
        self._queue = queue
        self.handle = handle
        self.nbytes = nbytes

    @contextmanager
    def mapped(self, offset: int, nbytes: int, *, write: bool) -> Iterator[Array]:
        flags = cl.map_flags.WRITE_INVALIDATE_REGION if write else cl.map_flags.READ
        with checked("mapping a buffer"):
            view: Any = cl.enqueue_map_buffer(self._queue, self.handle, flags, offset, (nbytes,), _BYTE)[0]
            try:
                yield view
            finally:
                view.base.release(self._queue).wait()

    def free(self) -> None:
        with suppress(cl.Error):  # a lost device has freed it already
            self.handle.release()


class OpenClKernel(NamedTuple):
    variant: Variant
    program: cl.Program
    handle: cl.Kernel
    threads: int
    gives_binary: bool

    def binary(self) -> bytes:
        if not self.gives_binary:
            return b""
        with checked("reading a kernel's binary"):
            return bytes(cast(list[bytes], self.program.get_info(cl.program_info.BINARIES))[0])


class OpenClRecording:
    """OpenCL has no command buffers, but it binds and enqueues a kernel in microseconds."""

    def __init__(self, queue: cl.CommandQueue, commands: Sequence[Command], timed: bool) -> None:
        self._queue = queue
        self._commands = list(commands)
        self.enqueues = [_bind(queue, command) for command in commands]
        self._timed = timed

    def run(self, writes: Sequence[Transfer], reads: Sequence[Transfer]) -> list[float]:
        events = _run_in_order(self._queue, (self,), writes, reads)
        if not self._timed:
            return []
        with checked("timing kernels"):
            return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def rebind(self, moved: Mapping[Buffer, Buffer]) -> None:
        for index, dispatch in rebound(self._commands, moved):
            self._commands[index], self.enqueues[index] = dispatch, _bind(self._queue, dispatch)

    def free(self) -> None:
        self._commands, self.enqueues = [], []


def _run_in_order(
    queue: cl.CommandQueue,
    recordings: Sequence[OpenClRecording],
    writes: Sequence[Transfer],
    reads: Sequence[Transfer],
) -> list[cl.Event]:
    """Returns the last recording's events. Unlike `finish`, a wait for events reports a failed command."""
    with checked("running kernels"):
        try:
            copy = functools.partial(cl.enqueue_copy, queue, is_blocking=False)
            sent = [copy(cast(OpenClBuffer, buffer).handle, array) for buffer, array in writes]
            flying: list[list[cl.Event]] = []
            for recording in recordings:
                if flying:
                    queue.flush()
                if len(flying) == IN_FLIGHT and (oldest := flying.pop(0)):
                    cl.wait_for_events(oldest)
                flying.append([enqueue() for enqueue in recording.enqueues])
            read = [copy(array, cast(OpenClBuffer, buffer).handle) for buffer, array in reads]
            cl.wait_for_events([*sent, *itertools.chain(*flying), *read])
        except BaseException:
            with suppress(cl.Error):
                queue.finish()
            raise
    return flying[-1]


def _bind(queue: cl.CommandQueue, command: Command) -> Callable[[], cl.Event]:
    if isinstance(command, Copy):
        source, target = cast(OpenClBuffer, command.source).handle, cast(OpenClBuffer, command.target).handle
        where = {"src_offset": command.source_offset, "dst_offset": command.target_offset}
        return functools.partial(cl.enqueue_copy, queue, target, source, byte_count=command.nbytes, **where)
    kernel = cast(OpenClKernel, command.kernel)
    buffers = (cast(OpenClBuffer, buffer).handle for buffer in command.buffers)
    x, y, z = command.groups
    sizes = (x * kernel.threads, y, z), (kernel.threads, 1, 1)
    return functools.partial(kernel.handle, queue, *sizes, *buffers, command.args)


def source(variant: Variant) -> bytes:
    return (_expanded("dialect.h") + _expanded(f"{variant.name}.cl")).encode()


@functools.cache
def _expanded(name: str) -> str:
    """With its includes in place, so that a cached binary's key covers them and no driver needs a path."""
    text = installed_file("edgeattn_opencl", f"kernels/{name}").read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: _expanded(match[1]), text, flags=re.MULTILINE)
