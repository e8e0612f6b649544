"""The `vulkan` package, which checks every return code, and its errors as ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgeattn.errors import DeviceLost, OutOfMemory, Unsupported

try:
    import vulkan as vk
except ImportError as error:
    raise Unsupported(f"the vulkan package cannot be loaded ({error}): pip install vulkan") from error
except OSError as error:
    raise Unsupported(
        "there is no Vulkan loader: install libvulkan1, or vulkan-loader-android in Termux"
    ) from error

__all__ = ["FAILURES", "checked", "require", "vk"]

FAILURES = (vk.VkError, vk.VkException, KeyError)  # the last is a code that is newer than the package
_NO_MEMORY = (
    vk.VkErrorOutOfHostMemory,
    vk.VkErrorOutOfDeviceMemory,
    vk.VkErrorTooManyObjects,
    vk.VkErrorMemoryMapFailed,  # no address space is left
)


def require(result: int) -> None:
    """For a call to `vk.lib`. The package's own wrappers take longer than a submit does."""
    if result != vk.VK_SUCCESS:
        raise vk.exception_codes[result]


@contextmanager
def checked(doing: str) -> Iterator[None]:
    try:
        yield
    except _NO_MEMORY as error:
        raise OutOfMemory(f"Vulkan ran out of memory while {doing} ({type(error).__name__})") from error
    except FAILURES as error:
        raise DeviceLost(f"Vulkan failed while {doing}: {error!r}") from error
