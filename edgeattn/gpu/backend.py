"""The Backend of every GPU API."""

import importlib
import threading
from collections import Counter
from typing import cast

from edgeattn.errors import Unsupported
from edgeattn.gpu.device import Driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.op import AttentionSpec
from edgeattn.plugin import INTERFACE, Allocator, Availability, DeviceInfo, PageLayout, Pool, Target


class GpuBackend:
    interface = INTERFACE

    def __init__(self, name: str, driver: str, priority: int | None) -> None:
        """`driver` names a module that is a Driver. It is imported when a device is first wanted."""
        self.name = name
        self.priority = priority
        self.counts: Counter[str] = Counter()
        self._driver = driver
        self._gpus: dict[int, Gpu] = {}
        self._lock = threading.RLock()

    @property
    def dispatches(self) -> int:
        return self.counts["dispatches"]

    def probe(self) -> Availability:
        try:
            found = cast(Driver, importlib.import_module(self._driver)).describe()
        except Unsupported as error:
            return Availability(reason=str(error))
        return Availability(tuple(DeviceInfo(each.name, each.software, each.problem) for each in found))

    def declines(self, spec: AttentionSpec) -> str | None:
        return None

    def gpu(self, index: int) -> Gpu:
        with self._lock:
            if index not in self._gpus or self._gpus[index].failed:
                driver = cast(Driver, importlib.import_module(self._driver))
                self._gpus[index] = Gpu(driver.open_device(index), self.counts)
            return self._gpus[index]

    def pool(self, layout: PageLayout, allocator: Allocator, target: Target) -> Pool:
        import os

        from edgeattn.gpu.attention import Attention
        from edgeattn.gpu.pool import GpuPool
        from edgeattn.gpu.tiling import Role, Shape, tilings

        gpu = self.gpu(target.device)

        def kernels(shape: Shape) -> Attention:
            roles: tuple[Role, ...] = ("decode", "prefill")
            found = {
                role: each
                for role in roles
                if (each := next(tilings(shape, role, gpu.description, gpu.description.features), None))
            }
            return Attention(
                gpu,
                shape,
                found if len(found) == 2 and os.environ.get("EDGEATTN_GPU_KERNELS") != "staged" else None,
            )

        return GpuPool(gpu, layout, allocator, kernels)
