"""Notice that the machine's GPUs or drivers changed, without loading a driver."""

import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

from edgeattn.plugin import disk_cache

_NODES = ("dri/renderD*", "nvidia[0-9]*", "nvgpu", "nvhost-gpu", "kgsl*", "mali*", "dxg", "galcore", "pvr*")
_VARIABLES = ("VK_", "OCL_", "OPENCL_", "POCL_DEVICES", "RUSTICL_", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")
_DRIVER_LISTS = ("etc/OpenCL/vendors", "etc/vulkan/icd.d", "share/vulkan/icd.d", "etc/ld.so.cache")


def fingerprint() -> str | None:
    """None if there is surely no GPU. Only Linux can tell: Android hides its device files."""
    nodes = sorted(str(path) for pattern in _NODES for path in Path("/dev").glob(pattern))
    if sys.platform == "linux" and not nodes and "ANDROID_ROOT" not in os.environ:
        return None
    changed = []
    for root in ("/", "/usr", "/usr/local", sys.prefix):
        for name in _DRIVER_LISTS:
            with suppress(OSError):
                changed.append(Path(root, name).stat().st_mtime_ns)
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    return disk_cache.digest(nodes, changed, variables, platform.release(), platform.version(), sys.prefix)
