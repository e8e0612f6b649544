"""The Backend of every GPU API. Making one touches no driver, and imports little."""

import functools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from edgeattn import forks
from edgeattn.errors import Unsupported
from edgeattn.gpu.device import FORKED, Description, Driver, load_driver
from edgeattn.op import AttentionSpec
from edgeattn.plugin import (
    INTERFACE,
    Allocator,
    Availability,
    DeviceInfo,
    PageLayout,
    Pool,
    Target,
    disk_cache,
)
from edgeattn.plugin.memory import format_bytes

if TYPE_CHECKING:
    from edgeattn.gpu.gpu import Gpu
    from edgeattn.gpu.selection import Selector
    from edgeattn.plugin.compiling import Executable
    from edgeattn.plugin.states import StatePool
    from edgeattn.program.ops import Program
    from edgeattn.program.weights import Files

_log = logging.getLogger("edgeattn")


class GpuBackend:
    interface = INTERFACE
    ages_pages = True
    _driver_process: int | None = None
    """The one that first called any driver. A vendor's drivers for two APIs may share their state."""

    def __init__(self, name: str, driver: str, priority: int | None) -> None:
        """`driver` names a module that is a Driver. It is imported when a device is first wanted."""
        self.name = name
        self.priority = priority
        self.counts: Counter[str] = Counter()
        """Over all its devices; see `Gpu.counts`."""
        self._driver = driver
        self._gpus: dict[int, Gpu] = {}
        self._selectors: dict[int, Selector] = {}
        self._lock = forks.lock()

    @property
    def dispatches(self) -> int:
        return self.counts["dispatches"]

    def hardware(self) -> str:
        if self._hardware and self._driver_process not in (None, os.getpid()):
            _warn_of_fork(self.name)
            return ""
        return self._hardware

    def probe(self) -> Availability:
        try:
            found = self._usable_driver().describe()
        except Unsupported as error:
            return Availability(reason=str(error))
        return Availability(tuple(self._judge(index, each) for index, each in enumerate(found)))

    def declines(self, spec: AttentionSpec) -> str | None:
        return None

    def pool(self, layout: PageLayout, allocator: Allocator, target: Target) -> Pool:
        from edgeattn.gpu.pool import GpuPool

        gpu = self.gpu(target.device)
        selector = self._selector(target.device, gpu.description)
        return GpuPool(gpu, layout, allocator, functools.partial(selector.kernels, gpu, layout.layers))

    def states(self, sizes: Sequence[int], allocator: Allocator, target: Target) -> "StatePool":
        from edgeattn.gpu.states import GpuStates

        return GpuStates(self.gpu(target.device), sizes, allocator)

    def compile(
        self,
        program: "Program",
        files: "Files",
        specs: Sequence[AttentionSpec],
        allocators: tuple[Allocator, Allocator],
        target: Target,
    ) -> "Executable":
        from edgeattn.gpu.model.executable import GpuExecutable
        from edgeattn.gpu.model.recurrent_trial import require_passed
        from edgeattn.gpu.model.selection import kernels_for

        gpu = self.gpu(target.device)
        selector = self._selector(target.device, gpu.description)
        kernels = kernels_for(gpu, selector, program, specs)
        require_passed(selector, program)
        return GpuExecutable(gpu, kernels, program, files, specs, allocators)

    def profile(self, target: Target) -> AbstractContextManager[dict[str, float]]:
        return self.gpu(target.device).profile()

    def gpu(self, index: int) -> "Gpu":
        """Opened once, and again after it was lost."""
        from edgeattn.gpu.gpu import Gpu

        with self._lock:
            driver = self._usable_driver()
            if index not in self._gpus or self._gpus[index].failed:
                self._gpus[index] = Gpu(driver, index, self.counts)
            return self._gpus[index]

    def _usable_driver(self) -> Driver:
        if self._driver_process not in (None, os.getpid()):
            raise Unsupported(FORKED)
        driver = load_driver(self._driver)
        if self._driver_process is None:
            GpuBackend._driver_process = os.getpid()
            forks.in_every_child(forks.skip_inherited_exit_handlers)
        return driver

    @functools.cached_property
    def _hardware(self) -> str:
        from edgeattn.gpu import child, installed

        if (fingerprint := installed.fingerprint()) is None:
            return ""
        survey = functools.partial(child.call, "edgeattn.gpu.jobs:hardware", self._driver)
        try:
            return "; ".join(
                disk_cache.remembered("hardware", disk_cache.digest(self._driver, fingerprint), survey)
            )
        except Unsupported:
            return ""

    def _selector(self, index: int, description: Description) -> "Selector":
        from edgeattn.gpu.selection import Selector

        return self._selectors.setdefault(index, Selector(self._driver, index, description))

    def _judge(self, index: int, description: Description) -> DeviceInfo:
        problem, verdict = description.problem, "not run"
        if problem is None:
            try:
                verdict = self._selector(index, description).verdict()
            except Unsupported as error:
                problem, verdict = str(error), "failed"
        details = {
            "driver": description.driver,
            "memory": format_bytes(description.memory_bytes) + " unified" * description.unified,
            "largest buffer": format_bytes(description.buffer_bytes),
            "local memory": format_bytes(description.local_bytes),
            "threads a group": description.threads,
            "features": " ".join(description.features) or "none",
            "self-test": verdict,
        }
        return DeviceInfo(description.name, description.software, problem, details)


@functools.cache
def _warn_of_fork(backend: str) -> None:
    _log.warning("backend %s is left out, because %s", backend, FORKED)
