"""The CPU backend: flash attention in C, over int8, 4-bit, float16 or float32 pages."""

from collections.abc import Iterable

from edgeattn.plugin import Backend, hookimpl
from edgeattn_cpu.backend import CpuBackend


@hookimpl
def edgeattn_backends() -> Iterable[Backend]:
    return [CpuBackend()]
