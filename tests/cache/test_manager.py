import threading

import numpy as np
import pytest

import edgeattn
from edgeattn.cache.budget import parse_bytes
from edgeattn.testing import GuardedAllocator
from filling import DIM, HEADS, LAYERS, contents, feed, filled, manager, tokens

pytestmark = pytest.mark.native


@pytest.mark.parametrize(
    ("chunk", "capacities"), [(16, [16, 80]), (64, [64, 128]), (100, [128, 128]), (1, [16, 80])]
)
def test_capacity_follows_use_in_chunks(chunk, capacities):
    owner = manager(chunk=chunk, kv="float32")
    assert (owner.capacity, owner.nbytes) == (0, 0)
    cache = owner.new()
    for count, capacity in zip((10, 55), capacities, strict=True):
        feed(owner, cache, tokens(count))
        assert (owner.capacity, owner.nbytes) == (capacity, capacity * LAYERS * HEADS * DIM * 2 * 4)


def test_a_hint_reserves_ahead_and_trim_gives_it_back():
    owner = manager(capacity_hint=1000)
    assert owner.capacity == 1024
    cache = filled(owner, tokens(70))
    before = contents(cache)
    owner.trim()
    assert owner.capacity == 128
    np.testing.assert_array_equal(contents(cache), before)


def test_int8_takes_under_three_tenths_of_float32():
    int8, float32 = (manager(head_dim=64, kv=kv, capacity_hint=2048).nbytes for kv in ("int8", "float32"))
    assert int8 <= 0.3 * float32


def test_a_cache_that_is_dropped_frees_its_pages():
    owner = manager()
    for _ in range(5):
        filled(owner, tokens(64))
    assert owner.capacity == 64


def test_a_fork_copies_at_most_one_page():
    owner = manager()
    cache = filled(owner, tokens(650))
    forks = [cache.fork() for _ in range(3)]
    feed(owner, cache, tokens(1))
    assert owner.capacity == 704, "the first to append does so in place"
    for fork in forks:
        feed(owner, fork, tokens(1))
    assert owner.capacity == 704 + 3 * 64


def test_a_windowed_layer_holds_only_its_window_and_cannot_go_back_past_it():
    owner = manager(windows=40, chunk=16)
    cache = owner.new()
    for _ in range(100):
        feed(owner, cache, tokens(3))
    assert owner.capacity <= 40 + 2 * 16
    with pytest.raises(edgeattn.Error, match=r"cannot go back to 200 tokens.*window of 40"):
        cache.truncate(200)
    assert len(cache) == 300


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("200MB", 200 * 10**6),
        ("1.5 GiB", 3 * 2**29),
        ("512m", 2**29),
        (" 64 kib ", 2**16),
        ("100", 100),
        (2e6, 2 * 10**6),
    ],
)
def test_a_budget_is_read_as_people_type_it(text, nbytes):
    assert parse_bytes(text) == nbytes


def test_the_budget_bounds_pages_and_scratch_together():
    allocator = GuardedAllocator()
    owner = manager(budget="100 KiB", allocator=allocator, threads=1)
    cache = filled(owner, tokens(20))
    with pytest.raises(edgeattn.OutOfMemory, match=r"budget of 100\.0 KiB"):
        while True:
            before = contents(cache)
            feed(owner, cache, tokens(20))
    assert 80 * 1024 < allocator.peak <= 100 * 1024
    np.testing.assert_array_equal(contents(cache), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 0}, "layers is 0"),
        ({"head_dim": 1.5}, "head_dim must be a whole number"),
        ({"windows": [8]}, "1 entries for 2 layers"),
        ({"rope": edgeattn.Rope.from_theta(32)}, "32 channels.*16"),
        ({"budget": "lots"}, "'lots' is not a size"),
        ({"budget": "-5MB"}, "not a size"),
        ({"budget": 1000}, "1000 bytes is below one chunk of 64 tokens.*raise it"),
        ({"allocator": "host"}, "allocator must be an instance.*'host'"),
        ({"capacity_hint": 10**6, "budget": "1MB"}, "would pass the budget"),
    ],
)
def test_a_bad_manager_is_refused(options, message):
    with pytest.raises(edgeattn.Error, match=message):
        manager(**options)


X = tokens(2)[:, 0, 0]
MISUSES = {
    "no attend for layer 1": lambda owner, cache, step: step.attend(0, X, X, X),
    "layer is 2": lambda owner, cache, step: step.attend(2, X, X, X),
    r"k has shape \(1, 2, 16\).*\(2, 2, 16\)": lambda owner, cache, step: step.attend(0, X, X[:1], X),
    "wider than the 8": lambda owner, cache, step: step.attend(1, X, X, X, window=9),
    "a step is open": lambda owner, cache, step: cache.truncate(0),
    "leave its `with`": lambda owner, cache, step: feed(owner, owner.new(), tokens(1)),
    "only once": lambda owner, cache, step: owner.step([(cache, 1), (cache, 1)]),
    "another manager": lambda owner, cache, step: manager().step([(cache, 1)]),
    r"a list of \(cache, token count\)": lambda owner, cache, step: owner.step([cache]),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_misused_step_says_why_and_changes_nothing(message):
    owner = manager(windows=[None, 8])
    cache = filled(owner, tokens(63))
    before = contents(cache)
    with pytest.raises(edgeattn.Error, match=message), owner.step([(cache, 2)]) as step:
        MISUSES[message](owner, cache, step)
    assert (len(cache), owner.capacity) == (63, 64)
    np.testing.assert_array_equal(contents(cache), before)
    with pytest.raises(edgeattn.Error, match="step is over"):
        step.attend(0, X, X, X)


def test_memory_that_numpy_is_refused_is_out_of_memory_too():
    owner = manager()
    cache = filled(owner, tokens(5))
    with pytest.raises(edgeattn.OutOfMemory), owner.step([(cache, 2)]):
        np.empty(2**60, np.uint8)
    assert len(cache) == 5


def test_what_is_closed_says_so():
    owner = manager()
    cache, other = owner.new(), owner.new()
    cache.close()
    for use in (len, edgeattn.KVCache.fork, contents, lambda each: feed(owner, each, tokens(1))):
        with pytest.raises(edgeattn.Error, match="cache is closed"):
            use(cache)
    owner.close()
    for use in (owner.new, other.fork, lambda: other.read(0)):
        with pytest.raises(edgeattn.Error, match="closed"):
            use()


def test_threads_may_share_a_manager():
    owner, results = manager(kv="float32"), {}

    def talk(seed):
        cache = owner.new()
        for row in tokens(80, seed):
            feed(owner, cache, row[None])
        results[seed] = cache.read(1)[1]

    threads = [threading.Thread(target=talk, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(4):
        np.testing.assert_array_equal(results[seed], tokens(80, seed)[:, 1, 2])


def test_a_step_keeps_a_cache_that_nothing_else_names():
    x = np.ones((3, 1, 4), np.float32)
    with (
        edgeattn.CacheManager(layers=1, kv_heads=1, head_dim=4, kv="float32", backend="cpu") as manager,
        manager.step([(manager.new(), 3)]) as step,
    ):
        np.testing.assert_allclose(step.attend(0, x, x, x), x, rtol=1e-6)
