"""pyopencl, which checks every return code, and its errors as ours."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from edgeattn.errors import DeviceLost, OutOfMemory, Unsupported

# pyopencl's own caches fail where the home folder cannot be written. It reads this once, on import.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
try:
    import pyopencl as cl
except (ImportError, OSError) as error:
    raise Unsupported(f"pyopencl cannot be loaded ({error}): pip install pyopencl") from error

__all__ = ["checked", "cl"]

_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


@contextmanager
def checked(doing: str, *, allocating: bool = False) -> Iterator[None]:
    """Some drivers say "out of resources" both for no memory and for a kernel that faulted."""
    try:
        yield
    except cl.Error as error:
        code = getattr(error, "code", None)
        if code in _NO_MEMORY or (allocating and code == cl.status_code.OUT_OF_RESOURCES):
            raise OutOfMemory(f"OpenCL ran out of memory while {doing}: {error}") from error
        raise DeviceLost(f"OpenCL failed while {doing}: {error}") from error
