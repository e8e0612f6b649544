"""Devices with small limits, and work that would pass them."""

from collections import Counter

import numpy as np
import pytest

import drivers
import edgeattn
import gpus
from edgeattn.gpu import attention
from edgeattn.gpu.device import Description
from edgeattn.gpu.tiling import ROLES, Shape, Tiling, tilings
from edgeattn.testing import GuardedAllocator
from edgeattn.testing.mirror import Mirror
from edgeattn.testing.rig import Rig

SLOW = pytest.mark.slow


def error_of(backend, queries, keys, *, dim=32, kv="int8", allocator=None, **options):
    """Against the reference over the same cache type, so that a lost page shows even in int8."""
    rng = np.random.default_rng(0)
    shapes = ((6, queries), (2, keys), (2, keys))
    qkv = [rng.standard_normal((1, *shape, dim), np.float32) for shape in shapes]
    out = edgeattn.attention(*qkv, kv=kv, backend=backend.name, allocator=allocator, **options)
    right = edgeattn.attention(*qkv, kv=kv, backend="reference", **options)
    return np.linalg.norm(out - right) / np.linalg.norm(right)


@SLOW
@pytest.mark.parametrize("driver", ["small_opencl", "small_vulkan"])
def test_256_threads_16_kb_and_no_features_are_enough(driver, monkeypatch):
    """The quick runs have this too: Oclgrind is such a device."""
    backend = gpus.register(monkeypatch, driver)
    with edgeattn.gpu.profile(backend.name) as seconds:
        assert error_of(backend, 40, 100, causal=True) < 1e-2
    assert "flash" in seconds


@SLOW
@pytest.mark.parametrize("driver", ["small_opencl", "small_vulkan", "cramped_opencl", "cramped_vulkan"])
def test_small_devices_conform(driver, monkeypatch):
    few = ("cache/", "editing", "out-of-memory", "masks", "pool/") if "cramped" in driver else ()
    gpus.assert_conforms(gpus.register(monkeypatch, driver), *few)


@pytest.mark.parametrize("kv", ["int8", "float16", "float32"])
@pytest.mark.parametrize("page_size", [16, 64])
def test_every_shape_has_a_fused_tiling_in_16_kb(kv, page_size):
    device = Description("small", "", False, True, 2**30, 2**27, 16384, 256, ())
    for group in (1, 3, 8, 32, 71):
        for role in ROLES:
            found = tilings(Shape(kv, page_size, group, 512, 512), role, device, ())
            assert found and all(each.threads <= 256 for each in found)


def test_a_tiling_counts_all_the_local_memory_that_the_compiler_does():
    device, shape = gpus.need("opencl").gpu(0).device, Shape("int8", 16, 1, 8, 8)
    import pyopencl as cl

    tiling = Tiling(threads=64, tile=64, rows=8, band=4, kept=True, parked=True, features=())
    kernel = cl.Kernel(device.build(tiling.variant(shape), None).program, "run")
    taken = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device._device)
    assert 0.99 * tiling.local_bytes(shape) < taken <= tiling.local_bytes(shape)


def test_the_staged_pipeline_takes_over_where_no_tile_fits(monkeypatch):
    backend = gpus.register(monkeypatch, "no_local_memory")
    with edgeattn.gpu.profile(backend.name) as seconds:
        assert error_of(backend, 9, 700, causal=True) < 1e-2
    assert "qkv" in seconds and "flash" not in seconds
    monkeypatch.setenv("EDGEATTN_GPU_KERNELS", "fused")
    with pytest.raises(edgeattn.Unsupported, match="do not fit"):
        error_of(backend, 9, 700)


@pytest.mark.parametrize("kernels", ["fused", "staged"])
@pytest.mark.parametrize("driver", ["cramped_opencl", pytest.param("cramped_vulkan", marks=SLOW)])
def test_a_cache_above_the_largest_buffer_is_split(driver, kernels, monkeypatch):
    monkeypatch.setenv("EDGEATTN_GPU_KERNELS", kernels)
    backend = gpus.register(monkeypatch, driver)
    mask = np.random.default_rng(1).random((3, 4000)) < 0.7
    assert error_of(backend, 1, 4000, causal=True) < 1e-2
    assert error_of(backend, 3, 4000, mask=mask) < 1e-2


@pytest.mark.parametrize("driver", ["cramped_opencl", pytest.param("cramped_vulkan", marks=SLOW)])
def test_split_and_staged_buffers_keep_every_token_as_they_grow_and_shrink(driver, monkeypatch):
    backend, stored = gpus.register(monkeypatch, driver), []
    for name in (backend.name, getattr(drivers, driver).api):
        with edgeattn.CacheManager(layers=1, kv_heads=2, head_dim=32, backend=name) as manager:
            first, second = manager.new(), manager.new()
            for cache, tokens in ((first, 1500), (second, 1400), (first, 700), (second, 1)):
                gpus.step(manager, cache, tokens, window=64)
            first.close()
            manager.trim()
            stored.append(second.read(0))
    np.testing.assert_array_equal(*stored)


@SLOW
@pytest.mark.parametrize("kernels", ["fused", "staged"])
@pytest.mark.parametrize("driver", ["cramped_opencl", "cramped_vulkan"])
def test_aged_pages_above_the_largest_buffer_are_split(driver, kernels, monkeypatch):
    monkeypatch.setenv("EDGEATTN_GPU_KERNELS", kernels)
    with Rig(gpus.register(monkeypatch, driver).name, "int4") as rig:
        mirror = Mirror(rig, heads=2, dim=128)
        sequence = mirror.new()
        mirror.feed((sequence, mirror.draw(2400)))
        for count in (1, 3):
            mirror.step((sequence, count))
        mirror.verify(sequence)


def test_one_page_above_the_largest_buffer_is_a_clear_error(monkeypatch):
    backend, allocator = gpus.register(monkeypatch, "cramped_vulkan"), GuardedAllocator()
    with pytest.raises(edgeattn.Unsupported, match=r"largest on .* is 512.0 KiB"):
        edgeattn.CacheManager(
            layers=1, kv_heads=64, head_dim=64, backend=backend.name, capacity_hint=1, allocator=allocator
        )
    allocator.verify()


def test_more_than_the_device_has_is_out_of_memory(backend):
    with pytest.raises(edgeattn.OutOfMemory, match="this needs"):
        edgeattn.CacheManager(
            layers=4096, kv_heads=8, head_dim=128, backend=backend.name, capacity_hint=2**20
        )


def test_a_long_prefill_is_cut_into_submits_of_bounded_work(backend, monkeypatch):
    monkeypatch.setattr(attention, "SUBMIT_WORK", 2**23)
    before = Counter(backend.counts)
    assert error_of(backend, 300, 300, causal=True) < 1e-2
    assert (backend.counts - before)["submits"] >= 6 * 300 * 300 * 64 / 2**23


def test_a_block_with_very_many_keys_takes_them_in_several_submits(backend):
    before = Counter(backend.counts)
    assert error_of(backend, 200, 9000, dim=4, alibi=np.full(6, 1e-4)) < 1e-2
    assert (backend.counts - before)["submits"] == 2


def test_a_prefill_s_scratch_does_not_grow_with_the_context(backend):
    def scratch(past):
        allocator = GuardedAllocator()
        options = {"backend": backend.name, "allocator": allocator, "capacity_hint": 4096}
        with edgeattn.CacheManager(layers=1, kv_heads=2, head_dim=32, **options) as manager:
            cache = manager.new()
            for tokens in (past, 1, 1, 128):
                gpus.step(manager, cache, tokens, window=None if tokens == 128 else 1)
            return allocator.held - manager.nbytes

    assert scratch(3900) == scratch(300)
