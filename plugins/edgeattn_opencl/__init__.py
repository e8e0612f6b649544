"""The OpenCL backend: `edgeattn.gpu` over pyopencl."""

from collections.abc import Iterable

from edgeattn.gpu import GpuBackend
from edgeattn.plugin import Backend, hookimpl


@hookimpl
def edgeattn_backends() -> Iterable[Backend]:
    return [GpuBackend("opencl", "edgeattn_opencl.driver", priority=60)]
