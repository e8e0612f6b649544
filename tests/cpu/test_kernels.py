"""What is particular to the CPU backend. The conformance kit covers the op."""

import ctypes
import multiprocessing
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import edgeattn
from edgeattn.plugin import native
from edgeattn.testing import GuardedAllocator
from edgeattn_cpu import library
from edgeattn_cpu.pool import CpuPool

pytestmark = pytest.mark.native
WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
normal = np.random.default_rng(0).standard_normal


@pytest.mark.parametrize("sign", [1, -1])
def test_no_integer_sum_saturates_when_every_byte_is_at_its_limit(isa, sign):
    keys = np.where(np.arange(600) % 2, 1.0, -1.0)[:, None] * np.ones(512) * sign
    keys[::64] = (-1.0) ** np.arange(512)  # page offsets that explain nothing of the other keys
    q, k = np.full((1, 6, 1, 512), 0.03 * sign), keys[None, None]
    for v in (k, np.full_like(k, sign)):
        expected = edgeattn.attention(q, k, v, backend="reference")
        np.testing.assert_allclose(edgeattn.attention(q, k, v, kv="int8", backend="cpu"), expected, atol=0.01)


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
def test_every_value_of_a_narrow_type_is_widened_exactly(isa, dtype):
    size = np.dtype(dtype).itemsize
    v = np.arange(256**size, dtype=f"u{size}").view(dtype).reshape(-1, 1, 1, 256)
    ones = np.ones((len(v), 1, 1, 16), np.float32)
    np.testing.assert_array_equal(edgeattn.attention(ones * 0, ones, v, backend="cpu"), v.astype(np.float32))


def test_float16_pages_round_as_numpy_does(isa):
    x = (normal((256, 1, 256)) * 10.0 ** np.random.default_rng(1).uniform(-9, 6, (256, 1, 256))).astype("f")
    x[0, 0, :8] = 65504, 65519.9, 65520, np.inf, np.nan, 2**-24, 2**-25, 1 + 2**-11
    manager = edgeattn.CacheManager(layers=1, kv_heads=1, head_dim=256, kv="float16", backend="cpu")
    with manager.step([(cache := manager.new(), len(x))]) as step:
        step.attend(0, x, x, x)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(cache.read(0)[1], x.astype(np.float16))


def test_a_set_that_the_processor_lacks_is_an_error(monkeypatch):
    monkeypatch.setenv("EDGEATTN_CPU_ISA", "altivec")
    with pytest.raises(edgeattn.Unsupported, match=r"'altivec'.*portable"):
        edgeattn.CacheManager(layers=1, kv_heads=1, head_dim=8, backend="cpu")


def test_scratch_at_32768_tokens_is_far_below_a_score_matrix():
    x = np.broadcast_to(normal(512, "f"), (1, 1, 32768, 512))
    allocator = GuardedAllocator()
    edgeattn.attention(
        x, x, x[..., :16], causal=True, window=2, backend="cpu", threads=2, allocator=allocator
    )
    assert 0 < allocator.peak < 2 * 16 * 2**20


def regions_of_a_step(lengths, queries=1, *, threads, kv_heads, dim=16, allocator=None):
    """The number of workers that each parallel region asks for. They run in turn, the last first."""
    layout = edgeattn.plugin.PageLayout(1, kv_heads, dim, dim, "int8")
    pool = CpuPool(layout, allocator or GuardedAllocator(), threads)
    pool.resize(len(lengths) + 1)
    pool.write(0, np.arange(len(lengths) + 1), np.zeros((len(lengths) + 1, kv_heads), layout.record))
    plans = []
    for own, length in enumerate(lengths, 1):  # all but a sequence's last page are page 0
        pages = np.zeros(length // 64, np.int32)
        pages[-1] = own
        plans.append(edgeattn.plugin.SequencePlan(queries, queries, length, 0, pages))
    spec = edgeattn.plugin.AttentionSpec(4 * kv_heads, kv_heads, dim, dim, 1.0, causal=True)
    binding = pool.bind(0, spec)
    pool.enter(edgeattn.plugin.StepPlan(tuple(plans)))
    regions = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, WORK, ctypes.c_void_p, ctypes.c_size_t)
    def parallel(_, work, data, workers):
        regions.append(workers)
        for worker in reversed(range(workers)):
            work(data, worker)

    q = np.zeros((queries * len(lengths), 4 * kv_heads, dim), np.float32)
    v, out = np.ones_like(q[:, :kv_heads]), np.empty_like(q)
    call = native.Call.from_buffer_copy(native.pack_call(spec, q, v, v, out))
    call.parallel = ctypes.cast(parallel, ctypes.c_void_p)
    assert library.load().cpu_attend(binding.argument, ctypes.addressof(call)) is None
    # Every score is 0, and only the new tokens have values.
    np.testing.assert_allclose(out[queries - 1 :: queries, 0, 0], queries / np.array(lengths), rtol=1e-3)
    pool.close()
    return regions


def test_a_long_decode_with_one_kv_head_spreads_over_all_threads():
    assert regions_of_a_step([8192], threads=8, kv_heads=1, dim=64) == [8]


def test_a_batch_appends_and_attends_in_one_parallel_region():
    assert regions_of_a_step([128, 1024] * 20, threads=4, kv_heads=8) == [4]


@pytest.mark.parametrize("queries", [1, 16, 64])
def test_scratch_grows_only_with_the_logarithm_of_the_context(queries):
    peaks = []
    for length in (2**13, 2**18):
        allocator = GuardedAllocator()
        regions_of_a_step([length], queries, threads=4, kv_heads=1, allocator=allocator)
        peaks.append(allocator.peak)
    assert peaks[1] < min(3 * peaks[0], 2**21)


def test_the_callers_pool_is_not_copied():
    pool = np.ones((2048, 16, 2, 64), np.float16)
    lengths = {"query_lens": [1], "kv_lens": [2048 * 16], "key_table": np.arange(2048)[None]}
    q = np.ones((1, 2, 64), np.float32)
    edgeattn.paged_attention(q, pool, pool, backend="cpu", **lengths)
    allocator = GuardedAllocator()
    tracemalloc.start()
    out = edgeattn.paged_attention(q, pool, pool, backend="cpu", threads=1, allocator=allocator, **lengths)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, allocator.peak) < pool.nbytes / 10
    np.testing.assert_array_equal(out, q)


def test_kernels_release_the_gil():
    assert not library.load().cpu_attend._flags_ & ctypes._FUNCFLAG_PYTHONAPI


def two_threads():
    x = np.random.default_rng(0).standard_normal((1, 4, 300, 32), "f")
    return edgeattn.attention(x, x, x, backend="cpu", threads=2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    expected = two_threads()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(two_threads).get(60), expected)


def test_a_packed_call_is_the_struct():
    q, mask = np.zeros((3, 4, 16), "f"), np.zeros((1, 4, 1, 3), "f")
    rotation = edgeattn.Rope.from_theta(8, interleaved=True).at(np.arange(3))
    spec = edgeattn.plugin.AttentionSpec(4, 2, 16, 16, 1.0, mask=mask, rotation=rotation)
    packed = native.pack_call(spec, q, q[:, :2], q[:, 2:], q)
    call = native.Call.from_buffer_copy(packed)
    assert len(packed) == ctypes.sizeof(call)
    assert (call.v.data, call.v.token, call.v.head) == (q.ctypes.data + 128, 256, 64)
    assert (call.mask.data, call.mask.head, call.mask.query, call.mask.key) == (mask.ctypes.data, 12, 0, 4)
    assert (call.rotation.sin, call.rotation.pairs) == (rotation.sin.ctypes.data, 4)
