"""Runs on one GPU's driver. It describes the device, then builds each variant on stdin as the product does.

Each answer goes to the file that its request names, so a compiler that crashes loses only that one.
"""

import dataclasses
import json
import sys
from pathlib import Path

from edgeattn.errors import Unsupported
from edgeattn.gpu.device import Variant
from edgeattn_vulkan import driver, statistics
from edgeattn_vulkan.api import vk

ROOM = 2**23  # for one listing
create_pipelines = vk.vkCreateComputePipelines
captured = {}


def create_and_capture(device, cache, count, infos, allocator):
    infos[0].flags |= vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
    infos[0].flags |= vk.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR
    pipelines = create_pipelines(device, cache, count, infos, allocator)
    captured.update(statistics=statistics.statistics(device, pipelines[0]), code=code(device, pipelines[0]))
    return pipelines


def code(device, pipeline):
    """The machine code is the last listing, so all may share one buffer."""
    text = vk.ffi.new("char[]", ROOM)
    kind = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR
    blank = {"sType": kind, "dataSize": ROOM, "pData": text}
    struct = "VkPipelineExecutableInternalRepresentationKHR"
    listings = statistics.ask(device, pipeline, "InternalRepresentations", struct, blank)
    return vk.ffi.string(text, listings[len(listings) - 1].dataSize).decode(errors="replace")


def answer(path, content):
    draft = Path(f"{path}.draft")
    draft.write_text(json.dumps(content))
    draft.replace(path)


if __name__ == "__main__":
    vk.vkCreateComputePipelines = create_and_capture
    device = driver.open_device(0)
    answer(sys.argv[1], dataclasses.asdict(device.description))
    for path, (name, switches, constants) in json.load(sys.stdin):
        try:
            device.build(Variant(name, tuple(map(tuple, switches)), tuple(map(tuple, constants))), None)
        except Unsupported as error:
            answer(path, {"failure": str(error)})
        else:
            answer(path, captured)
