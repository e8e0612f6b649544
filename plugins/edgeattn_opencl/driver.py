"""Find OpenCL devices and describe them."""

import re
from contextlib import suppress
from typing import Any

from edgeattn.errors import Unsupported
from edgeattn.gpu.device import Description, Device, Feature
from edgeattn_opencl.api import checked, cl
from edgeattn_opencl.device import OpenClDevice, source

__all__ = ["describe", "open_device", "source"]

_INSTALL = "install your GPU's OpenCL driver, or pocl-opencl-icd to run on the CPU"


def describe() -> list[Description]:
    with checked("describing a device"):
        return [_describe(device) for device in _devices()]


def open_device(index: int) -> Device:
    device = _devices()[index]
    with checked("opening the device"):
        return OpenClDevice(device, _describe(device))


def _devices() -> list[Any]:
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise Unsupported(f"there is no OpenCL platform: {_INSTALL}") from error
    devices: list[Any] = []
    for platform in platforms:
        with suppress(cl.Error):  # one broken driver does not hide the others
            devices += platform.get_devices()
    if not devices:
        raise Unsupported(f"no OpenCL platform has a device: {_INSTALL}")
    return devices


def _describe(device: Any) -> Description:
    extensions = set(device.extensions.split())
    needs: dict[Feature, set[str]] = {
        "fp16": {"cl_khr_fp16"},
        "integer_dot": {"cl_khr_integer_dot_product", "cl_arm_integer_dot_product_int8"},
        "subgroups": {"cl_khr_subgroups", "cl_intel_subgroups"},
    }
    version = tuple(map(int, re.findall(r"\d+", device.version)[:2]))
    problem = None
    if version < (1, 2):
        problem = f"it has {device.version}, and the kernels need OpenCL 1.2"
    elif not device.compiler_available or not device.endian_little:
        problem = "it has no compiler, or is big-endian"
    return Description(
        name=device.name.strip(),
        driver=f"{device.platform.version.strip()}; {device.driver_version.strip()}",
        software=bool(device.type & cl.device_type.CPU) or "llvmpipe" in device.name,
        unified=problem is None and bool(device.host_unified_memory),
        memory_bytes=device.global_mem_size,
        buffer_bytes=device.max_mem_alloc_size,
        local_bytes=device.local_mem_size,
        threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        features=tuple(feature for feature, names in needs.items() if names & extensions),
        problem=problem,
    )
