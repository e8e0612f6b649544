"""All that GPU backends share. A backend brings a `Driver` and its `Device`. This is provisional."""

from contextlib import AbstractContextManager

from edgeattn.errors import BadInput
from edgeattn.gpu.backend import GpuBackend
from edgeattn.plugin.choice import choose

__all__ = ["GpuBackend", "profile"]


def profile(backend: str) -> AbstractContextManager[dict[str, float]]:
    """The device's seconds in each kernel, and in copies, for all that it runs inside the block."""
    choice = choose(backend, None, [])
    if not isinstance(choice.backend, GpuBackend):
        raise BadInput(f"backend {choice.name} has no kernels to time: name a GPU backend")
    return choice.backend.profile(choice.target)
