"""What a driver's compiler says of a pipeline, through VK_KHR_pipeline_executable_properties."""

from collections.abc import Mapping
from typing import Any

from edgeattn_vulkan.api import require, vk

# Each driver names its own. These are Mesa's for Adreno, Mali, AMD, NVIDIA and Intel.
_SPILLS = ("STP Count", "Spills", "Spilled VGPRs", "Scratch size", "Spills to memory", "Spill Count")
_FIELDS = ("b32", "i64", "u64", "f64")  # by VkPipelineExecutableStatisticFormatKHR


def statistics(device: Any, pipeline: Any) -> dict[str, float]:
    """Of a pipeline that was created to capture them."""
    blank = {"sType": vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR}
    found = ask(device, pipeline, "Statistics", "VkPipelineExecutableStatisticKHR", blank)
    return {vk.ffi.string(each.name).decode(): getattr(each.value, _FIELDS[each.format]) for each in found}


def spills(found: Mapping[str, float]) -> int:
    """More than 0 if the kernel keeps some of its variables in memory. The unit is the driver's."""
    return int(max(found.get(name, 0) for name in _SPILLS))


def ask(device: Any, pipeline: Any, what: str, struct: str, blank: Mapping[str, Any]) -> Any:
    """An array of `struct`. The package's wrappers leave each `sType` unset."""
    name = f"vkGetPipelineExecutable{what}KHR"
    function = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device, name.encode()))
    info, count = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline), vk.ffi.new("uint32_t *")
    require(function(device, vk.ffi.addressof(info), count, vk.ffi.NULL))
    answers = vk.ffi.new(f"{struct}[]", [blank] * count[0])
    require(function(device, vk.ffi.addressof(info), count, answers))
    return answers
