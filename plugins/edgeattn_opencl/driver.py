"""Find OpenCL devices and describe them."""

import ctypes
import re
from contextlib import suppress
from typing import Any

from edgeattn.errors import Unsupported
from edgeattn.gpu.device import Description, Device, Feature, Vendor
from edgeattn_opencl.api import checked, cl
from edgeattn_opencl.device import OpenClDevice, source

__all__ = ["describe", "open_device", "source"]

_INSTALL = "install your GPU's OpenCL driver, or pocl-opencl-icd to run on the CPU"
_VENDORS: dict[Vendor, tuple[str, ...]] = {
    "qualcomm": ("qualcomm",),
    "arm": ("arm",),
    "amd": ("amd", "advanced micro devices"),
    "nvidia": ("nvidia",),
    "intel": ("intel",),
    "apple": ("apple",),
}
_PACKED_DOT_ACCELERATION = 0x1075  # six booleans, of which the first are signed, unsigned and mixed
_GET_DEVICE_INFO = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p
)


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
    software = bool(device.type & cl.device_type.CPU) or "llvmpipe" in device.name
    vendors = (vendor for vendor, name in _VENDORS.items() if device.vendor.lower().startswith(name))
    version = tuple(map(int, re.findall(r"\d+", device.version)[:2]))
    problem = None
    if version < (1, 2):
        problem = f"it has {device.version}, and the kernels need OpenCL 1.2"
    elif not device.compiler_available or not device.endian_little:
        problem = "it has no compiler, or is big-endian"
    return Description(
        name=device.name.strip(),
        driver=f"{device.platform.version.strip()}; {device.driver_version.strip()}",
        software=software,
        unified=problem is None and bool(device.host_unified_memory),
        memory_bytes=device.global_mem_size,
        buffer_bytes=device.max_mem_alloc_size,
        local_bytes=device.local_mem_size,
        threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        features=_features(device, software),
        problem=problem,
        vendor="other" if software else next(vendors, "other"),
    )


def _features(device: Any, software: bool) -> tuple[Feature, ...]:
    extensions = set(device.extensions.split())
    signed = mixed = "cl_khr_integer_dot_product" in extensions
    if signed and not software and (answer := device_words(device, _PACKED_DOT_ACCELERATION, 6)):
        signed, _, mixed, *_ = map(bool, answer)  # the extension's first version does not say
    found: dict[Feature, bool] = {
        "fp16": "cl_khr_fp16" in extensions,
        "integer_dot": signed or "cl_arm_integer_dot_product_int8" in extensions,
        "mixed_dot": mixed,
    }
    return tuple(feature for feature, present in found.items() if present)


def device_words(device: Any, query: int, count: int) -> list[int]:
    """The answer to a query that pyopencl does not know, or nothing.

    Under cl_khr_icd a device begins with a pointer to its driver's functions. The fourth is clGetDeviceInfo.
    """
    if "cl_khr_icd" not in device.platform.extensions.split():
        return []
    functions = ctypes.POINTER(_GET_DEVICE_INFO).from_address(device.int_ptr)
    answer = (ctypes.c_uint32 * count)()
    failed = functions[3](device.int_ptr, query, ctypes.sizeof(answer), answer, None)
    return [] if failed else list(answer)
