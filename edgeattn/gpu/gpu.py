"""An open device, shared by every pool of a process: its kernels, its lock, and counts of what it did."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TypeVar

from edgeattn import forks
from edgeattn.errors import DeviceLost, Unsupported
from edgeattn.gpu.device import (
    FORKED,
    Buffer,
    Command,
    Dispatch,
    Driver,
    Kernel,
    Recording,
    Transfer,
    Variant,
)
from edgeattn.gpu.optional import QueuesAhead, Rebinds, TellsSpills, rebound
from edgeattn.plugin import disk_cache

T = TypeVar("T")


class Gpu:
    def __init__(self, driver: Driver, index: int, counts: Counter[str] | None = None) -> None:
        self.device = driver.open_device(index)
        self.description = self.device.description
        self._driver = driver
        self._lock = forks.lock()
        self._process = os.getpid()
        self.counts: Counter[str] = Counter() if counts is None else counts
        """Of builds, allocations, recordings, submits, dispatches, reads, and bytes sent and read."""
        self.failed = False
        self.times: dict[str, float] | None = None
        self._kernels: dict[Variant, Kernel] = {}
        forks.leak_in_children(self, (self.device, self._kernels))

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, which must not call the parent's driver, even to free things."""
        return os.getpid() != self._process

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around every use of the device: other threads wait, and whichever call finds it lost is noted."""
        if self.inherited:
            raise DeviceLost(FORKED)
        with self._lock:
            try:
                yield
            except DeviceLost:
                self.failed = True
                raise

    def closing(self) -> AbstractContextManager[object]:
        """`in_use` for code that only frees, and so may run in a forked child."""
        return nullcontext() if self.inherited else self.in_use()

    def free(self, resource: Buffer | Recording) -> None:
        if self.inherited:
            forks.leak(resource)
        else:
            with self.in_use():
                resource.free()

    def kernel(self, variant: Variant) -> Kernel:
        with self.in_use():
            if variant not in self._kernels:
                self._kernels[variant] = self._build(variant)
                self.counts["builds"] += 1
            return self._kernels[variant]

    @property
    def built(self) -> list[Variant]:
        return list(self._kernels)

    def spills(self, variant: Variant) -> int:
        with self.in_use():
            return self.device.spills(variant) if isinstance(self.device, TellsSpills) else 0

    def first_that_builds(self, choices: Mapping[Variant, T]) -> T:
        """A group that needs too many registers fails only as it is built."""
        failure = Unsupported(f"no tile fits {self.description.name}")
        for variant, choice in choices.items():
            try:
                self.kernel(variant)
            except Unsupported as error:
                failure = error
            else:
                return choice
        raise failure

    def run(self, commands: Sequence[Command]) -> None:
        """For commands that are not worth keeping."""
        submit = Submit(self, commands)
        try:
            submit.run()
        finally:
            submit.free()

    def run_in_order(
        self, submits: Sequence["Submit"], writes: Sequence[Transfer] = (), reads: Sequence[Transfer] = ()
    ) -> None:
        """Each is queued while those before it still run, if the device can do that."""
        if len(submits) == 1 or self.times is not None or not isinstance(self.device, QueuesAhead):
            for submit in submits:
                submit.run(writes if submit is submits[0] else (), reads if submit is submits[-1] else ())
            return
        with self.in_use():
            self.device.run_in_order([each.recording(timed=False) for each in submits], writes, reads)
            self.count(submits, writes, reads)

    def count(self, ran: Sequence["Submit"], writes: Sequence[Transfer], reads: Sequence[Transfer]) -> None:
        counts = self.counts
        for submit in ran:
            counts["submits"] += 1
            counts["dispatches"] += submit.dispatches
        for _, array in writes:
            counts["bytes sent"] += array.nbytes
        for _, array in reads:
            counts["reads"] += 1
            counts["bytes read"] += array.nbytes

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """The device's seconds in each kernel, and in copies, for all that runs inside the block."""
        self.times = defaultdict(float)
        try:
            yield self.times
        finally:
            self.times = None

    def _build(self, variant: Variant) -> Kernel:
        key = disk_cache.digest(self.description, variant, self._driver.source(variant))
        if (binary := disk_cache.load("kernels", key)) is not None:
            with suppress(Unsupported):  # a driver may change without a new version number
                return self.device.build(variant, binary)
        kernel = self.device.build(variant, None)
        if binary := kernel.binary():
            disk_cache.save("kernels", key, binary)
        return kernel


class Submit:
    """Commands that are recorded once and then replayed."""

    def __init__(self, gpu: Gpu, commands: Sequence[Command]) -> None:
        self._gpu = gpu
        self._commands = list(commands)
        self.dispatches = sum(isinstance(command, Dispatch) for command in commands)
        self._recordings: dict[bool, Recording] = {}
        forks.leak_in_children(self, self._recordings)

    def run(self, writes: Sequence[Transfer] = (), reads: Sequence[Transfer] = ()) -> None:
        gpu, times = self._gpu, self._gpu.times
        with gpu.in_use():
            seconds = self.recording(timed=times is not None).run(writes, reads)
            gpu.count((self,), writes, reads)
            if times is not None:
                for command, took in zip(self._commands, seconds, strict=True):
                    times[command.kernel.variant.name if isinstance(command, Dispatch) else "copy"] += took

    def recording(self, *, timed: bool) -> Recording:
        if timed not in self._recordings:
            self._recordings[timed] = self._gpu.device.record(self._commands, timed=timed)
            self._gpu.counts["recordings"] += 1
        return self._recordings[timed]

    def rebind(self, moved: Mapping[Buffer, Buffer]) -> None:
        """For buffers that only dispatches name."""
        changes = rebound(self._commands, moved)
        for index, dispatch in changes:
            self._commands[index] = dispatch
        for recording in list(self._recordings.values()) if changes else ():
            if isinstance(recording, Rebinds):
                recording.rebind(moved)
            else:
                self.free()

    def free(self) -> None:
        while self._recordings:
            self._gpu.free(self._recordings.popitem()[1])
