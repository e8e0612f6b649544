"""Find Vulkan devices, describe them and open them."""

import functools
from typing import Any

from edgeattn.errors import Unsupported
from edgeattn.gpu.device import Description, Device, Feature, Variant
from edgeattn_vulkan import spirv
from edgeattn_vulkan.api import FAILURES, checked, vk
from edgeattn_vulkan.buffer import MAPPABLE, memory_types
from edgeattn_vulkan.device import VulkanDevice

_VERSION = vk.VK_MAKE_VERSION(1, 1, 0)
_INSTALL = "install your GPU's Vulkan driver, such as mesa-vulkan-drivers"
_PORTABILITY = "VK_KHR_portability_enumeration"  # without it, the loader hides MoltenVK
_OPTIONAL: dict[Feature, tuple[str, Any, str]] = {
    "fp16": ("VK_KHR_shader_float16_int8", vk.VkPhysicalDeviceShaderFloat16Int8Features, "shaderFloat16"),
    "integer_dot": (
        "VK_KHR_shader_integer_dot_product",
        vk.VkPhysicalDeviceShaderIntegerDotProductFeatures,
        "shaderIntegerDotProduct",
    ),
}


def describe() -> list[Description]:
    with checked("describing a device"):
        return [_describe(physical) for physical in _physical_devices()]


def open_device(index: int) -> Device:
    physical = _physical_devices()[index]
    with checked("opening the device"):
        description, family = _describe(physical), _compute_family(physical)
        extensions, chain = [*_extensions(physical) & {"VK_KHR_portability_subset"}], None
        for feature in description.features:
            if feature in _OPTIONAL:
                extension, struct, field = _OPTIONAL[feature]
                extensions.append(extension)
                chain = struct(pNext=chain, **{field: True})
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=chain, pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions
        )
        return VulkanDevice(physical, vk.vkCreateDevice(physical, info, None), family, description)


def source(variant: Variant) -> bytes:
    return spirv.load(spirv.file_name(variant)).code


@functools.cache
def _physical_devices() -> list[Any]:
    """Discrete GPUs first."""
    try:
        portable = any(
            each.extensionName == _PORTABILITY for each in vk.vkEnumerateInstanceExtensionProperties(None)
        )
        info = vk.VkInstanceCreateInfo(
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=vk.VkApplicationInfo(pEngineName="edgeattn", apiVersion=_VERSION),
            ppEnabledExtensionNames=[_PORTABILITY] if portable else [],
        )
        found = list(vk.vkEnumeratePhysicalDevices(vk.vkCreateInstance(info, None)))
    except FAILURES as error:
        raise Unsupported(f"no Vulkan 1.1 driver starts ({type(error).__name__}): {_INSTALL}") from error
    if not found:
        raise Unsupported(f"no Vulkan driver has a device: {_INSTALL}")
    discrete = vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
    return sorted(found, key=lambda each: vk.vkGetPhysicalDeviceProperties(each).deviceType != discrete)


def _describe(physical: Any) -> Description:
    properties = vk.vkGetPhysicalDeviceProperties(physical)
    limits, memory = properties.limits, vk.vkGetPhysicalDeviceMemoryProperties(physical)
    version = f"{vk.VK_VERSION_MAJOR(properties.apiVersion)}.{vk.VK_VERSION_MINOR(properties.apiVersion)}"
    driver, buffer_bytes = f"Vulkan {version}; {properties.driverVersion:#x}", limits.maxStorageBufferRange
    features: list[Feature] = []
    problem = None
    if properties.apiVersion < _VERSION:
        problem = f"it has Vulkan {version}, and the kernels need 1.1"
    elif _compute_family(physical) is None:
        problem = "it has no compute queue"
    else:
        allocation = _properties(physical, vk.VkPhysicalDeviceMaintenance3Properties())
        buffer_bytes = min(buffer_bytes, allocation.maxMemoryAllocationSize)
        features = _features(physical)
        if "VK_KHR_driver_properties" in _extensions(physical):
            named = _properties(physical, vk.VkPhysicalDeviceDriverProperties())
            driver += f"; {vk.ffi.string(named.driverInfo).decode(errors='replace')}"

    local, shared = vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT, MAPPABLE | vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
    heaps = [memory.memoryHeaps[index] for index in range(memory.memoryHeapCount)]
    discrete = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
    return Description(
        name=properties.deviceName,
        driver=driver,
        software=properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU,
        unified=not discrete and any(flags & shared == shared for flags in memory_types(physical)),
        memory_bytes=sum(heap.size for heap in heaps if heap.flags & local or not discrete),
        buffer_bytes=buffer_bytes,
        local_bytes=limits.maxComputeSharedMemorySize,
        threads=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        features=tuple(features),
        problem=problem,
    )


def _features(physical: Any) -> list[Feature]:
    features: list[Feature] = []
    for feature, (extension, struct, field) in _OPTIONAL.items():
        if extension in _extensions(physical):
            answer = struct()
            vk.vkGetPhysicalDeviceFeatures2(physical, vk.VkPhysicalDeviceFeatures2(pNext=answer))
            features += [feature] if getattr(answer, field) else []
    subgroups = _properties(physical, vk.VkPhysicalDeviceSubgroupProperties())
    arithmetic = subgroups.supportedOperations & vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
    if arithmetic and subgroups.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
        features.append("subgroups")
    return features


def _properties(physical: Any, answer: Any) -> Any:
    vk.vkGetPhysicalDeviceProperties2(physical, vk.VkPhysicalDeviceProperties2(pNext=answer))
    return answer


def _extensions(physical: Any) -> set[str]:
    return {each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(physical, None)}


def _compute_family(physical: Any) -> int | None:
    families = enumerate(vk.vkGetPhysicalDeviceQueueFamilyProperties(physical))
    return next((index for index, each in families if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT), None)
