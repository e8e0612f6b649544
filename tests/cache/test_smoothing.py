"""A manager that knows no model keeps int8's accuracy when a few channels of the keys are outliers."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgeattn
from edgeattn.testing import FailingAllocator, expected
from support import need_backend

HEADS, KV_HEADS, DIM, TOKENS, LIMIT = 4, 2, 32, 90, 2.5e-2
ROPE = edgeattn.Rope.from_theta(DIM)


def tokens(seed=0, gains=(8, 32, 128), offset=0, count=TOKENS):
    """q, k and v (tokens, heads, dim), whose scores are those of normal ones."""
    rng = np.random.default_rng(seed)
    q, k, v = (rng.standard_normal((count, heads, DIM), np.float32) for heads in (HEADS, KV_HEADS, KV_HEADS))
    k[..., [DIM // 2 - 1, DIM - 2]] += offset
    gain = np.ones(DIM // 2, np.float32)
    gain[rng.permutation(DIM // 2)[: len(gains)]] = gains
    return q / np.tile(gain, 2), k * np.tile(gain, 2), v


def manager(rope=ROPE, backend="cpu", **options):
    return edgeattn.CacheManager(
        layers=1, kv_heads=KV_HEADS, head_dim=DIM, rope=rope, backend=backend, **options
    )


def feed(owner, cache, qkv, cuts, allowed=None):
    outs = []
    for start, end in itertools.pairwise(cuts):
        with owner.step([(cache, end - start)]) as step:
            mask = None if allowed is None else allowed[None, None, None, :end]
            outs.append(step.attend(0, *(x[start:end] for x in qkv), mask=mask))
    return np.concatenate(outs)


def error(out, qkv, rope=ROPE, **options):
    """Of the last queries' outputs."""
    q, k, v = qkv
    if rope is not None:
        q, k = (rope.at(np.arange(len(q))).apply(x) for x in (q, k))
    right = expected.dense(*(x.swapaxes(0, 1)[None] for x in (q, k, v)), causal=True, **options)
    right = right[0].swapaxes(0, 1)[-len(out) :]
    return np.linalg.norm(out - right) / np.linalg.norm(right)


@pytest.mark.parametrize("offset", [0, 200])
@pytest.mark.parametrize("gains", [(8, 32, 128), (1 / 8, 1 / 32, 1 / 128), (1000,), (20,) * 6, (64,) * 8])
@pytest.mark.parametrize("rope", [ROPE, None], ids=["rope", "none"])
def test_outliers_cost_no_accuracy(rope, gains, offset):
    plain, outliers = tokens(gains=(), offset=offset), tokens(gains=gains, offset=offset)
    with manager(rope) as owner:
        usual, found = (error(feed(owner, owner.new(), x, (0, TOKENS)), x, rope) for x in (plain, outliers))
    assert found < min(1.5 * usual, LIMIT)


@pytest.mark.parametrize(
    "backend", ["reference", "cpu", pytest.param("opencl", marks=pytest.mark.slow), "vulkan"]
)
@pytest.mark.parametrize("window", [None, 5])
def test_the_pages_do_not_depend_on_the_slices(backend, window):
    qkv = tokens()
    with manager(backend=need_backend(backend), windows=window, chunk=16) as owner:
        whole = feed(owner, first := owner.new(), qkv, (0, 20))
        for cuts in (range(21), (0, 1, 20), (0, 15, 16, 20), (0, 7, 18, 20)):
            sliced = feed(owner, cache := owner.new(), qkv, cuts)
            np.testing.assert_array_equal(cache.read(0), first.read(0))
            np.testing.assert_allclose(sliced, whole, atol=2e-2)
            assert error(sliced, [x[:20] for x in qkv], window=window) < LIMIT


def test_keys_are_read_back_as_they_were_given():
    qkv = tokens()
    with manager(rope=None) as owner:
        feed(owner, cache := owner.new(), qkv, (0, 3, TOKENS))
        off = (cache.read(0)[0] - qkv[1]).std(axis=0) / qkv[1].std(axis=0)
    assert off.max() < 0.02


@pytest.mark.parametrize(("padding", "count"), [(0, 37), (1e4, 37), (np.nan, 37), (1e4, 300)])
def test_padding_on_the_left_tells_nothing(padding, count):
    end = count + 50
    qkv, allowed = tokens(count=end), np.arange(end) >= count
    given = [qkv[0], np.where(allowed[:, None, None], qkv[1], np.float32(padding)), qkv[2]]
    with manager() as owner:
        caches = [owner.new(), owner.new()]
        for cache, cuts in zip(caches, ((0, end), (0, 20, count + 3, count + 4, end)), strict=True):
            assert error(feed(owner, cache, given, cuts, allowed)[count:], qkv, mask=allowed) < LIMIT
        np.testing.assert_array_equal(*(each.read(0)[0][count:] for each in caches))


@pytest.mark.parametrize("gains", [(), (8, 32, 128)])
@pytest.mark.parametrize("rope", [ROPE, None], ids=["rope", "none"])
def test_an_opening_of_one_repeated_token_tells_nothing(rope, gains):
    qkv = tokens(gains=gains)
    for x in qkv:
        x[:20] = x[0]
    with manager(rope) as owner:
        for cuts in ((0, TOKENS), (0, 18, 25, TOKENS)):
            assert error(feed(owner, owner.new(), qkv, cuts)[40:], qkv, rope) < LIMIT


@pytest.mark.parametrize("count", [20, 400])
def test_a_prompt_that_is_fed_with_zero_queries(count):
    qkv = tokens(count=count + 40)
    qkv[0][:count] = 0
    with manager() as owner:
        feed(owner, cache := owner.new(), qkv, (0, count // 2, count))
        assert error(feed(owner, cache, qkv, range(count, count + 41)), qkv) < LIMIT


def test_a_head_that_is_mostly_zeros():
    q, k, v = tokens(gains=())
    gain = np.tile(np.r_[128, 1, 1, 8, 1, np.zeros(11)], 2).astype(np.float32)
    qkv = q / np.where(gain, gain, np.float32(np.inf)), k * gain, v
    with manager() as owner:
        assert error(feed(owner, owner.new(), qkv, (0, TOKENS))[20:], qkv) < LIMIT


@pytest.mark.parametrize("backend", ["reference", "cpu", "vulkan"])
def test_an_outlier_in_one_channel_of_a_slow_pair_also_once_its_keys_are_moved(backend):
    rope, gain = edgeattn.Rope.from_theta(DIM, 1e6), np.ones(DIM, np.float32)
    gain[[DIM // 2 - 1, DIM - 2]] = 128, 32
    q, k, v = tokens(gains=())
    qkv = q / gain, k * gain, v
    kept = [np.delete(x, range(5, 40), axis=0) for x in qkv]
    with manager(rope, need_backend(backend), chunk=16) as owner:
        out = feed(owner, cache := owner.new(), qkv, (0, 60))
        assert error(out[20:], [x[:60] for x in qkv], rope) < LIMIT
        cache.keep([(0, 5), (40, 20)])
        assert error(feed(owner, cache, kept, (25, len(kept[0]))), kept, rope) < LIMIT


def test_outliers_need_no_more_memory():
    def peak(qkv, budget=None):
        with manager(budget=budget, threads=1) as owner:
            out = feed(owner, owner.new(), qkv, range(61))
            assert error(out, [x[:60] for x in qkv]) < LIMIT
            return owner._budget.held

    enough = peak(tokens(gains=()))
    assert peak(tokens(), enough) == enough


def test_a_fork_made_within_the_step_that_fixes_the_factors_keeps_its_keys():
    qkv = tokens()
    with manager() as owner:
        feed(owner, cache := owner.new(), qkv, (0, 10))
        before = cache.read(0)
        with owner.step([(cache, 10)]) as step:
            step.attend(0, *(x[10:20] for x in qkv))
            fork = cache.fork()
        np.testing.assert_array_equal(fork.read(0), before)
        assert error(feed(owner, cache, qkv, (20, TOKENS)), qkv) < LIMIT


def test_a_failed_step_that_had_rewritten_the_pages_leaves_them_as_they_were():
    qkv = tokens()
    with manager() as owner:
        feed(owner, cache := owner.new(), qkv, (0, 10))
        before = cache.read(0)
        with pytest.raises(KeyboardInterrupt), owner.step([(cache, 10)]) as step:
            step.attend(0, *(x[10:20] for x in qkv))
            raise KeyboardInterrupt
        np.testing.assert_array_equal(cache.read(0), before)


@pytest.mark.parametrize("length", [40, 350])
@pytest.mark.parametrize("gains", [(), (1 / 8, 1 / 32, 1 / 128), (64,) * 9])
def test_a_float_file_in_an_int8_cache_has_any_outliers_smoothed(gains, length, tmp_path):
    qkv = tokens(gains=gains, count=length + 40)
    with manager(kv="float32") as owner, manager() as other:
        feed(owner, cache := owner.new(), qkv, (0, length))
        cache.save(tmp_path / "cache.npz")
        caches = [other.load(tmp_path / "cache.npz") for _ in range(2)]
        for cache, step in zip(caches, (1, 40), strict=True):
            assert error(feed(other, cache, qkv, range(length, length + 41, step)), qkv) < LIMIT
        np.testing.assert_array_equal(*(each.read(0) for each in caches))


@pytest.mark.parametrize("length", [1, 9, 16, 70])
@pytest.mark.parametrize(("saved", "loaded"), [("int8", "int8"), ("int8", "float16"), ("float32", "int8")])
def test_a_saved_cache_goes_on_as_well(saved, loaded, length, tmp_path):
    qkv = tokens()
    with manager(kv=saved) as owner, manager(kv=loaded, chunk=16) as other:
        feed(owner, cache := owner.new(), qkv, (0, length))
        cache.save(tmp_path / "cache.npz")
        assert error(feed(other, other.load(tmp_path / "cache.npz"), qkv, (length, TOKENS)), qkv) < LIMIT


@given(st.integers(1, 30), st.integers(0, 30), st.integers(0, 2))
def test_forks_edits_and_failures_touch_no_other_sequence(length, cut, failing):
    qkv, others, allocator, cut = tokens(), tokens(1), FailingAllocator(), min(cut, length)
    with manager(chunk=16, allocator=allocator) as owner:
        feed(owner, cache := owner.new(), qkv, (0, length))
        before, fork = cache.read(0), cache.fork()
        with pytest.raises((KeyboardInterrupt, edgeattn.OutOfMemory)), allocator.failing(after=failing):  # noqa: SIM117
            with owner.step([(cache, 20), (fork, 20)]) as step:
                step.attend(0, *(x[:40] for x in others))
                raise KeyboardInterrupt
        fork.keep([(0, cut // 2), (cut, length - cut)])
        kept = [np.delete(x, range(cut // 2, cut), axis=0) for x in qkv]
        assert error(feed(owner, fork, kept, (len(fork), len(kept[0]))), kept) < 1.5 * LIMIT
        np.testing.assert_array_equal(cache.read(0), before)
        assert error(feed(owner, cache, qkv, (length, TOKENS)), qkv) < LIMIT
    allocator.verify()


@pytest.mark.parametrize("backend", ["reference", "cpu", "vulkan"])
def test_each_sequence_of_a_step_has_its_own_factors(backend):
    both = [tokens(seed) for seed in (1, 2)]
    with (
        manager(backend=need_backend(backend), chunk=16) as owner,
        owner.step([(owner.new(), TOKENS) for _ in both]) as step,
    ):
        outs = np.split(step.attend(0, *map(np.concatenate, zip(*both, strict=True))), 2)
    assert max(map(error, outs, both)) < LIMIT
