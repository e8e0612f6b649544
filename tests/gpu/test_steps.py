"""What a step costs and leaves behind: recordings, allocations, builds, and errors from the queue."""

import functools
import gc
import threading
from collections import Counter

import numpy as np
import pytest

import edgeattn
import gpus
from edgeattn.cache import RuntimeManager
from edgeattn.gpu import slabs
from edgeattn.testing import FailingAllocator, GuardedAllocator

SLOW = pytest.mark.slow
LAYERS = 3


def manager_on(backend, **options):
    return RuntimeManager(layers=LAYERS, kv_heads=2, head_dim=32, backend=backend.name, **options)


@pytest.mark.parametrize("masked", [False, True])
def test_decode_replays_three_dispatches_a_layer_and_does_nothing_else(backend, masked):
    def decode():
        mask = np.ones(len(cache) + 1, bool) if masked else None
        gpus.step(manager, cache, 1, layers=LAYERS, mask=mask)

    with manager_on(backend, capacity_hint=640, rope=1e4) as manager:
        cache = manager.new()
        gpus.step(manager, cache, 500, layers=LAYERS, window=1)
        decode()
        before = Counter(backend.counts)
        for _ in range(20):  # into a new page, and a new split
            decode()
        assert backend.counts - before == {"submits": 20 * LAYERS, "dispatches": 20 * 3 * LAYERS}


def test_no_length_compiles_anything(monkeypatch):
    backend = gpus.register(monkeypatch, "vulkan")
    with manager_on(backend) as manager:
        cache = manager.new()
        gpus.step(manager, cache, 7, layers=LAYERS)
        builds = backend.counts["builds"]
        for tokens in (1, 2, 33, 600, 1):
            gpus.step(manager, cache, tokens, layers=LAYERS)
        assert backend.counts["builds"] == builds == 4


@pytest.mark.parametrize(("driver", "copies"), [("vulkan", False), ("cramped_vulkan", True)])
def test_only_a_discrete_device_stages(driver, copies, monkeypatch):
    backend = gpus.register(monkeypatch, driver)
    with manager_on(backend) as manager, edgeattn.gpu.profile(backend.name) as seconds:
        gpus.step(manager, manager.new(), 5, layers=LAYERS)
    assert ("copy" in seconds) == copies


def test_a_profile_times_each_kernel(backend):
    with manager_on(backend) as manager, edgeattn.gpu.profile(backend.name) as seconds:
        gpus.step(manager, manager.new(), 200, layers=LAYERS)
    assert set(seconds) == {"rearrange", "flash", "merge"} and min(seconds.values()) > 0


@pytest.mark.parametrize(("moving", "layers", "submits"), [(0, 1, 3), (2.5, 2, 2), (3, 3, 1)])
def test_growth_leaves_an_eighth_and_moves_as_many_layers_at_once_as_it_may(
    backend, moving, layers, submits, monkeypatch
):
    allocator = GuardedAllocator()
    with manager_on(backend, allocator=allocator, capacity_hint=32 * 64) as manager:
        pool, _ = manager.pool(0)
        layer, before = 32 * pool.page_nbytes // LAYERS, backend.counts["submits"]
        monkeypatch.setattr(slabs, "_MOVING_BYTES", moving * layer)
        pool.resize(33)
        assert backend.counts["submits"] == before + submits
        assert allocator.held == 36 * pool.page_nbytes
        assert allocator.held < allocator.peak <= allocator.held + layers * layer
        allocations = allocator.allocations
        pool.resize(36)
        assert allocator.allocations == allocations
    allocator.verify()


@pytest.mark.parametrize("api", [pytest.param("opencl", marks=SLOW), "vulkan"])
def test_memory_is_the_tokens_bytes_and_15_percent_with_one_more_layer_while_growing(api, monkeypatch):
    """Scratch included, at the fullest moment: the token that makes the pool grow."""
    monkeypatch.setattr(slabs, "_MOVING_BYTES", 0)  # as for a cache whose layers are each beyond it
    layers, allocator, shares = 8, GuardedAllocator(), []
    token_bytes = layers * 2 * (2 * 32 + 12 + 4 * 32 / 64)  # keys, values, three scales, a page's offset
    with edgeattn.CacheManager(
        layers=layers, kv_heads=2, head_dim=32, backend=gpus.need(api).name, allocator=allocator
    ) as manager:
        cache = manager.new()
        gpus.step(manager, cache, 4096, layers=layers, window=1)
        while len(cache) < 6000:
            before = allocator.peak = allocator.held
            gpus.step(manager, cache, 1, layers=layers, window=1)
            shares.append(allocator.held / (len(cache) * token_bytes))
            assert allocator.peak <= max(before, allocator.held * (1 + 1 / layers))
            gpus.step(manager, cache, 63, layers=layers, window=1)
    print(f"at most {max(shares):.3f} times the tokens' bytes")
    assert 1.1 < max(shares) <= 1.15


def test_growth_takes_just_what_it_needs_if_an_eighth_is_refused(backend):
    with manager_on(backend) as probe:
        page = probe.pool(0)[0].page_nbytes
    allocator, budget = GuardedAllocator(), 65 * page + 72 * page // LAYERS + 8 * page // LAYERS
    with manager_on(backend, allocator=allocator, capacity_hint=64 * 64, budget=budget) as manager:
        manager.pool(0)[0].resize(65)
        assert allocator.held == 65 * page


@pytest.mark.parametrize("driver", ["cramped_opencl", pytest.param("cramped_vulkan", marks=SLOW)])
def test_each_failed_allocation_of_a_growing_step_can_be_retried(driver, monkeypatch):
    def run(granted):
        allocator = FailingAllocator()
        with manager_on(backend, allocator=allocator) as manager:
            cache = manager.new()
            gpus.step(manager, cache, 60, layers=LAYERS)
            try:
                with allocator.failing(after=granted):
                    out = gpus.step(manager, cache, 70, layers=LAYERS)
            except edgeattn.OutOfMemory:
                assert len(cache) == 60
                out = gpus.step(manager, cache, 70, layers=LAYERS)
        allocator.verify()
        return out, allocator.faults

    backend = gpus.register(monkeypatch, driver)
    right, granted = run(10**6)[0], 0
    while (result := run(granted))[1]:
        np.testing.assert_array_equal(result[0], right)
        granted += 1
    assert granted > LAYERS


def test_the_ledger_is_what_the_driver_holds_and_closing_frees_it(backend, monkeypatch):
    device, live, allocator = backend.gpu(0).device, {}, GuardedAllocator()

    def watched(allocate, nbytes, **options):
        buffer = allocate(nbytes, **options)
        live[buffer], free = nbytes, buffer.free
        buffer.free = lambda: (live.pop(buffer), free())
        return buffer

    for name in {"allocate", "allocate_readback"} & {*dir(device)}:
        monkeypatch.setattr(device, name, functools.partial(watched, getattr(device, name)))
    with manager_on(backend, allocator=allocator) as manager:
        cache = manager.new()
        for tokens in (70, 1, 200):
            gpus.step(manager, cache, tokens, layers=LAYERS)
            assert sum(live.values()) == allocator.held > 0
    assert not live


def _failing_enqueue(monkeypatch):
    import pyopencl as cl

    enqueue = cl.Kernel.__call__
    monkeypatch.setattr(
        cl.Kernel, "__call__", lambda kernel, queue, _, __, *args: enqueue(kernel, queue, (3,), (2,), *args)
    )


def _failing_map(monkeypatch):
    """Which is how a device that was lost between two steps first shows."""
    import pyopencl as cl

    enqueue = cl.enqueue_map_buffer
    monkeypatch.setattr(
        cl,
        "enqueue_map_buffer",
        lambda queue, buffer, flags, _, *rest: enqueue(queue, buffer, flags, 2**40, *rest),
    )


def _failing_submit(monkeypatch):
    import vulkan

    gpus.spy_on_vulkan(monkeypatch, vkQueueSubmit=lambda *_: vulkan.VK_ERROR_DEVICE_LOST)


@pytest.mark.parametrize(
    ("api", "fail"), [("opencl", _failing_enqueue), ("opencl", _failing_map), ("vulkan", _failing_submit)]
)
def test_a_failed_call_is_a_lost_device_and_a_new_cache_opens_it_again(api, fail, monkeypatch):
    backend, allocator = gpus.register(monkeypatch, api), GuardedAllocator()
    with manager_on(backend, allocator=allocator) as manager:
        cache, lost = manager.new(), backend.gpu(0)
        right = gpus.step(manager, cache, 5, layers=LAYERS)
        with (
            monkeypatch.context() as patch,
            pytest.raises(edgeattn.DeviceLost, match=r"running kernels|mapping"),
        ):
            fail(patch)
            gpus.step(manager, cache, 1, layers=LAYERS)
        assert len(cache) == 5
    allocator.verify()
    with manager_on(backend) as manager:
        np.testing.assert_array_equal(gpus.step(manager, manager.new(), 5, layers=LAYERS), right)
    assert backend.gpu(0) is not lost


def test_a_lost_vulkan_device_is_destroyed_after_its_last_cache(monkeypatch):
    backend, destroyed = gpus.register(monkeypatch, "vulkan"), []
    import vulkan

    destroy = vulkan.vkDestroyDevice
    monkeypatch.setattr(vulkan, "vkDestroyDevice", lambda *given: destroyed.append(destroy(*given)))
    manager = manager_on(backend)
    with monkeypatch.context() as patch, pytest.raises(edgeattn.DeviceLost):
        _failing_submit(patch)
        gpus.step(manager, manager.new(), 5, layers=LAYERS)
    manager_on(backend).close()
    gc.collect()
    assert not destroyed
    del manager
    gc.collect()
    assert len(destroyed) == 1


def test_threads_share_a_device(backend):
    def chat():
        with manager_on(backend) as manager:
            cache = manager.new()
            results.append(
                [gpus.step(manager, cache, tokens, layers=LAYERS) for tokens in (70, 1, 1, 60, 1)][-1]
            )

    results = []
    chat()
    threads = [threading.Thread(target=chat) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(results[1:], [results[0]] * 3)
