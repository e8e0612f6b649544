"""Find Vulkan devices, describe them and open them."""

import functools
from typing import Any, NamedTuple

from edgeattn.errors import Unsupported
from edgeattn.gpu.device import Description, Device, Feature, Variant, Vendor
from edgeattn_vulkan import spirv
from edgeattn_vulkan.api import FAILURES, checked, require, vk
from edgeattn_vulkan.device import VulkanDevice
from edgeattn_vulkan.heaps import Heaps

_VERSION = vk.VK_MAKE_VERSION(1, 1, 0)
_INSTALL = "install your GPU's Vulkan driver, such as mesa-vulkan-drivers"
_PORTABILITY = "VK_KHR_portability_enumeration"  # without it, the loader hides MoltenVK
_VENDORS: dict[int, Vendor] = {
    0x5143: "qualcomm",
    0x13B5: "arm",
    0x1002: "amd",
    0x10DE: "nvidia",
    0x8086: "intel",
    0x106B: "apple",
}
_MATRIX_SIZES = (16, 8)  # the best first


class _FeatureFields(NamedTuple):
    """Fields that are read to learn whether a device has something, and set to turn it on."""

    extension: str
    struct: Any
    fields: str


_FP16 = _FeatureFields(
    "VK_KHR_shader_float16_int8", vk.VkPhysicalDeviceShaderFloat16Int8Features, "shaderFloat16"
)
_DOT = _FeatureFields(
    "VK_KHR_shader_integer_dot_product",
    vk.VkPhysicalDeviceShaderIntegerDotProductFeatures,
    "shaderIntegerDotProduct",
)
_MATRIX = (
    _FP16,
    _FeatureFields(
        "VK_KHR_cooperative_matrix", vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR, "cooperativeMatrix"
    ),
    _FeatureFields(
        "VK_KHR_vulkan_memory_model",
        vk.VkPhysicalDeviceVulkanMemoryModelFeatures,
        "vulkanMemoryModel vulkanMemoryModelDeviceScope",
    ),
    _FeatureFields(
        "VK_EXT_subgroup_size_control", vk.VkPhysicalDeviceSubgroupSizeControlFeatures, "computeFullSubgroups"
    ),
)
_STATISTICS = _FeatureFields(
    "VK_KHR_pipeline_executable_properties",
    vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR,
    "pipelineExecutableInfo",
)
_NEEDS: dict[Feature, tuple[_FeatureFields, ...]] = {
    "fp16": (_FP16,),
    "integer_dot": (_DOT,),
    "mixed_dot": (_DOT,),
    "cooperative_matrix": _MATRIX,
}


def describe() -> list[Description]:
    with checked("describing a device"):
        return [_describe(physical) for physical in _physical_devices()]


def open_device(index: int) -> Device:
    physical = _physical_devices()[index]
    with checked("opening the device"):
        description, family = _describe(physical), _compute_family(physical)
        extensions, chain = [*_extensions(physical) & {"VK_KHR_portability_subset"}], None
        switches = [switch for feature in description.features for switch in _NEEDS[feature]]
        switches += [_STATISTICS] if _has(physical, _STATISTICS) else []
        for extension, struct, fields in dict.fromkeys(switches):
            extensions.append(extension)
            chain = struct(pNext=chain, **dict.fromkeys(fields.split(), True))
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=chain, pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions
        )
        device = vk.vkCreateDevice(physical, info, None)
        return VulkanDevice(physical, device, family, description, has_statistics=_STATISTICS in switches)


def source(variant: Variant) -> bytes:
    return spirv.load(spirv.file_name(variant)).code


@functools.cache
def _instance() -> Any:
    portable = any(
        each.extensionName == _PORTABILITY for each in vk.vkEnumerateInstanceExtensionProperties(None)
    )
    info = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
        pApplicationInfo=vk.VkApplicationInfo(pEngineName="edgeattn", apiVersion=_VERSION),
        ppEnabledExtensionNames=[_PORTABILITY] if portable else [],
    )
    return vk.vkCreateInstance(info, None)


@functools.cache
def _physical_devices() -> list[Any]:
    """Discrete GPUs first."""
    try:
        found = list(vk.vkEnumeratePhysicalDevices(_instance()))
    except FAILURES as error:
        raise Unsupported(f"no Vulkan 1.1 driver starts ({type(error).__name__}): {_INSTALL}") from error
    if not found:
        raise Unsupported(f"no Vulkan driver has a device: {_INSTALL}")
    discrete = vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
    return sorted(found, key=lambda each: vk.vkGetPhysicalDeviceProperties(each).deviceType != discrete)


def _describe(physical: Any) -> Description:
    properties = vk.vkGetPhysicalDeviceProperties(physical)
    limits, heaps = properties.limits, Heaps.of(physical)
    version = f"{vk.VK_VERSION_MAJOR(properties.apiVersion)}.{vk.VK_VERSION_MINOR(properties.apiVersion)}"
    driver, buffer_bytes = f"Vulkan {version}; {properties.driverVersion:#x}", limits.maxStorageBufferRange
    features: list[Feature] = []
    software = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
    problem, subgroup_size = None, 0
    if properties.apiVersion < _VERSION:
        problem = f"it has Vulkan {version}, and the kernels need 1.1"
    elif _compute_family(physical) is None:
        problem = "it has no compute queue"
    else:
        allocation = _properties(physical, vk.VkPhysicalDeviceMaintenance3Properties())
        buffer_bytes = min(buffer_bytes, allocation.maxMemoryAllocationSize)
        features = _features(physical, software)
        subgroup_size = _properties(physical, vk.VkPhysicalDeviceSubgroupProperties()).subgroupSize
        if "VK_KHR_driver_properties" in _extensions(physical):
            named = _properties(physical, vk.VkPhysicalDeviceDriverProperties())
            driver += f"; {vk.ffi.string(named.driverInfo).decode(errors='replace')}"

    discrete = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
    return Description(
        name=properties.deviceName,
        driver=driver,
        software=software,
        unified=not discrete and heaps.unified,
        memory_bytes=heaps.nbytes(discrete=discrete),
        buffer_bytes=buffer_bytes,
        local_bytes=limits.maxComputeSharedMemorySize,
        threads=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        features=tuple(features),
        problem=problem,
        vendor="other" if software else _VENDORS.get(properties.vendorID, "other"),
        subgroup_size=subgroup_size,
        matrix_size=_matrix_size(physical) if "cooperative_matrix" in features else 0,
    )


def _features(physical: Any, software: bool) -> list[Feature]:
    found = [name for name, needs in _NEEDS.items() if all(_has(physical, each) for each in needs)]
    worthwhile = {"cooperative_matrix": "cooperative_matrix" in found and _matrix_size(physical)}
    if "integer_dot" in found and not software:
        dots = _properties(physical, vk.VkPhysicalDeviceShaderIntegerDotProductProperties())
        worthwhile["integer_dot"] = dots.integerDotProduct4x8BitPackedSignedAccelerated
        worthwhile["mixed_dot"] = dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated
    return [name for name in found if worthwhile.get(name, True)]


def _has(physical: Any, switch: _FeatureFields) -> bool:
    if switch.extension not in _extensions(physical):
        return False
    answer = switch.struct()
    vk.vkGetPhysicalDeviceFeatures2(physical, vk.VkPhysicalDeviceFeatures2(pNext=answer))
    return all(getattr(answer, field) for field in switch.fields.split())


def _matrix_size(physical: Any) -> int:
    """The package's wrapper leaves each `sType` unset, so this fills the array itself."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    ask = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(_instance(), name.encode()))
    count = vk.ffi.new("uint32_t *")
    require(ask(physical, count, vk.ffi.NULL))
    blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
    offers = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
    require(ask(physical, count, offers))
    half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    sizes = {
        (each.MSize, each.NSize, each.KSize)
        for each in offers
        if (each.AType, each.BType, each.CType, each.ResultType) == (half, half, single, single)
        and each.scope == vk.VK_SCOPE_SUBGROUP_KHR
    }
    return next((size for size in _MATRIX_SIZES if (size, size, size) in sizes), 0)


def _properties(physical: Any, answer: Any) -> Any:
    vk.vkGetPhysicalDeviceProperties2(physical, vk.VkPhysicalDeviceProperties2(pNext=answer))
    return answer


def _extensions(physical: Any) -> set[str]:
    return {each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(physical, None)}


def _compute_family(physical: Any) -> int | None:
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)  # its items do not keep it alive
    return next(
        (index for index, each in enumerate(families) if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT), None
    )
