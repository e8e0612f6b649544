"""The Vulkan backend: `edgeattn.gpu` over the `vulkan` package."""

from collections.abc import Iterable

from edgeattn.gpu import GpuBackend
from edgeattn.plugin import Backend, hookimpl


@hookimpl
def edgeattn_backends() -> Iterable[Backend]:
    return [GpuBackend("vulkan", "edgeattn_vulkan.driver", priority=70)]
