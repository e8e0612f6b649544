"""Which Vulkan memory each buffer gets, on the tables of real drivers, and when a heap is full."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import edgeattn
import gpus
from edgeattn.gpu.device import Copy, Transfer

MIB = 2**20
_RADV = list(
    zip((1, 1, 6, 7, 7, 0xE, 0xE, 0xC1, 0xC6, 0xC7, 0xCE), (1, 1, 0, 1, 1, 0, 0, 1, 0, 1, 0), strict=True)
)

# (flags, heap) of each type, each heap's MiB, and the types that a buffer may have. The flags are
# 1 local, 2 visible, 4 coherent, 8 cached. The first five are as Mesa's drivers report them.
TABLES = {
    "adreno": ([(7, 0), (0xF, 0), (0xB, 0), (0x11, 0)], [18077], 0x7),
    "mali": ([(1, 0), (7, 0)], [18077], 0x3),
    "radeon": (_RADV, [31713, 24560], 0x7AD),
    "renoir": (_RADV, [1386, 2773], 0x7AD),
    "nvidia": ([(1, 0), (7, 0), (0xE, 1)], [3072, 18077], 0x7),
    # In the manner of Arm's own driver, whose cached type is not coherent, and of AMD's own on an APU.
    "arm": ([(7, 0), (0xB, 0), (0x11, 0)], [7600], 0x7),
    "apu": ([(1, 0), (6, 1), (7, 2), (0xE, 1), (0xC1, 0), (0xC7, 2)], [1792, 7000, 256], 0x3F),
    "one type": ([(0xF, 0)], [2048], 0x1),
}


def heaps_of(name):
    gpus.need("vulkan")
    from edgeattn_vulkan.heaps import Heaps, MemoryType

    types, sizes, allowed = TABLES[name]
    return Heaps([MemoryType(*each) for each in types], [size * MIB for size in sizes]), allowed


@pytest.mark.parametrize(
    ("name", "uses"),
    [
        ("adreno", {"shared": 7, "readback": 0xF}),
        ("mali", {"shared": 7, "readback": 7}),
        ("arm", {"shared": 7, "readback": 0xB}),
        ("renoir", {"shared": 7, "readback": 0xE}),
        ("one type", {"device": 0xF, "shared": 0xF, "upload": 0xF, "readback": 0xF}),
        ("radeon", {"device": 1, "upload": 6, "readback": 0xE}),
        ("nvidia", {"device": 1, "upload": 0xE, "readback": 0xE}),
        ("apu", {"device": 1, "upload": 6, "readback": 0xE}),
    ],
)
def test_weights_are_local_and_uncached_and_logits_are_cached(name, uses):
    heaps, allowed = heaps_of(name)
    assert {use: heaps.types[heaps.candidates(use, allowed, MIB)[0]].flags for use in uses} == uses


def test_a_window_of_256_mib_is_not_unified_memory():
    assert [name for name in TABLES if not heaps_of(name)[0].unified] == ["apu"]
    assert heaps_of("apu")[0].nbytes(discrete=False) == (1792 + 7000 + 256) * MIB
    assert heaps_of("nvidia")[0].nbytes(discrete=True) == 3072 * MIB


def test_only_types_that_are_allowed_ordinary_and_have_room_are_tried():
    heaps, allowed = heaps_of("apu")
    assert heaps.candidates("device", allowed, 256 * MIB) == [0, 2, 1, 3]
    assert heaps.candidates("device", 0b111010, MIB) == [1, 3]
    heaps.taken[0] = 1700 * MIB
    assert heaps.candidates("device", allowed, 257 * MIB) == [1, 3]


def test_a_heap_that_others_filled_gives_way_to_the_next_and_the_last_is_out_of_memory(monkeypatch):
    device, tried = gpus.register(monkeypatch, "vulkan").gpu(0).device, []
    import vulkan

    def allocate(real, handle, info, *rest):
        tried.append(index := info.memoryTypeIndex)
        info.memoryTypeIndex = 0  # the software driver has no other
        return vulkan.VK_ERROR_OUT_OF_DEVICE_MEMORY if index == 0 else real(handle, info, *rest)

    def needs(real, handle, buffer, answer):
        real(handle, buffer, answer)
        answer.memoryTypeBits = 0b1111

    device._heaps = heaps = heaps_of("apu")[0]
    heaps.sizes = [4 * MIB, MIB, MIB]
    gpus.spy_on_vulkan(monkeypatch, vkAllocateMemory=allocate, vkGetBufferMemoryRequirements=needs)
    buffers = [device.allocate(MIB, mappable=False) for _ in range(2)]
    assert tried == [0, 2, 0, 1]
    with pytest.raises(edgeattn.OutOfMemory, match=r"heaps has room for 1\.0 MiB"):
        device.allocate(MIB, mappable=False)
    for buffer in buffers:
        buffer.free()
    assert heaps.taken == [0, 0, 0]


def test_memory_that_is_not_coherent_is_flushed_and_invalidated_by_whole_atoms(monkeypatch):
    """The host's view is a cache here, which meets the driver's memory only in those two calls."""
    device, sides = gpus.register(monkeypatch, "vulkan").gpu(0).device, {}
    import vulkan

    from edgeattn_vulkan.heaps import Heaps, MemoryType

    def cached(handle, memory, *rest, real=vulkan.vkMapMemory):
        true = np.frombuffer(real(handle, memory, *rest), np.uint8)
        sides[memory] = (np.full_like(true, 255), true)
        return sides[memory][0]

    def sync(order):
        def call(_, __, ___, span):
            source, target = sides[span.memory][::order]
            assert span.offset % 256 == span.size % 256 == 0 and span.offset + span.size <= len(source)
            target[span.offset :][: span.size] = source[span.offset :][: span.size]
            return vulkan.VK_SUCCESS

        return call

    device._heaps = Heaps([MemoryType(0xB, 0)], [MIB])
    monkeypatch.setattr(vulkan, "vkMapMemory", cached)
    gpus.spy_on_vulkan(
        monkeypatch, vkFlushMappedMemoryRanges=sync(1), vkInvalidateMappedMemoryRanges=sync(-1)
    )
    a, b = device.allocate(1008, mappable=True), device.allocate_readback(1008)
    sent, read = (np.arange(1008) % 251).astype(np.uint8), np.zeros(1008, np.uint8)
    there, back = (device.record([Copy(x, 0, y, 0, 1008)], timed=False) for x, y in ((a, b), (b, a)))
    there.run([Transfer(a, sent)], [])
    with b.mapped(300, 4, write=True) as view:
        view[...] = sent[300:304] = 7
    back.run([], [Transfer(a, read)])
    np.testing.assert_array_equal(read, sent)
    for each in (there, back, a, b):
        each.free()


def test_a_step_reads_only_from_readback_memory(monkeypatch):
    backend, made = gpus.register(monkeypatch, "vulkan"), []
    device = backend.gpu(0).device
    allocate = device.allocate_readback
    monkeypatch.setattr(device, "allocate_readback", lambda n: made.append(allocate(n)) or made[-1])
    with closing(edgeattn.CacheManager(layers=1, kv_heads=2, head_dim=32, backend=backend.name)) as manager:
        out = gpus.step(manager, manager.new(), 5)
        (buffer,) = made
        with buffer.mapped(0, out.nbytes, write=False) as view:
            assert view.tobytes() == out.tobytes()


def test_the_driver_s_answers_are_read_before_they_are_freed():
    """glibc overwrites what is freed."""
    poison = {"GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"}
    script = (
        "from edgeattn_vulkan.driver import open_device; device = open_device(0);"
        "print(device.description, device._queue[-2:], device._heaps.types)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | poison, text=True)
    device = gpus.need("vulkan").gpu(0).device
    assert printed == f"{device.description} {device._queue[-2:]} {device._heaps.types}\n"
