"""Layers of unequal sizes, and recurrent states beside the pages."""

import json

import numpy as np
import pytest

import edgeattn
from support import need_backend

SIZES = [(2, 16, 16), (1, 40, 24), (2, 16, 16)]  # kv heads, head_dim, value_dim
STATES = [(3, 1000), (2, 4, 8)]
SLOT = 4 * (3008 + 64)  # each state starts on 64 bytes


def manager(**options):
    sizes = dict(zip(("kv_heads", "head_dim", "value_dim"), zip(*SIZES, strict=True), strict=True))
    return edgeattn.CacheManager(**{"layers": 3, **sizes, "states": STATES, "kv": "float32"} | options)


def qkv(layer, tokens):
    heads, dim, value_dim = SIZES[layer]
    random = np.random.default_rng(layer)
    return [
        random.standard_normal((tokens, *x), np.float32) for x in ((4, dim), (heads, dim), (heads, value_dim))
    ]


def feed(owner, cache, tokens, states=(0, 1)):
    """Each state counts the tokens."""
    with owner.step([(cache, tokens)]) as step:
        for index in states:
            step.write_state(index, step.read_state(index) + tokens)
        return [step.attend(layer, *qkv(layer, tokens)) for layer in range(3)]


def counted(cache):
    return len(cache), *np.unique(np.concatenate([cache.read_state(0), cache.read_state(1)], axis=None))


@pytest.mark.parametrize(("kv", "tolerance"), [("float32", 1e-5), ("int8", 0.06)])
def test_each_layer_attends_in_its_own_sizes(kv, tolerance):
    owner = manager(kv=kv)
    for layer, out in enumerate(feed(owner, owner.new(), 70)):
        inputs = (x.swapaxes(0, 1)[None] for x in qkv(layer, 70))
        right = edgeattn.attention(*inputs, causal=True, kv="float32", backend="reference")
        np.testing.assert_allclose(out, right[0].swapaxes(0, 1), atol=tolerance)


def test_a_fork_keeps_the_states_that_its_source_leaves():
    owner = manager()
    feed(owner, cache := owner.new(), 5)
    pages = owner.nbytes - SLOT
    fork = cache.fork()
    for _ in range(4):
        feed(owner, cache, 1)
    assert (counted(fork), counted(cache), owner.nbytes - pages) == ((5, 5), (9, 9), 3 * SLOT)
    fork.close()
    owner.trim()
    assert (counted(cache), owner.nbytes - pages) == ((9, 9), SLOT)


def test_states_go_back_only_to_nothing():
    owner = manager()
    feed(owner, cache := owner.new(), 5)
    for edit in (
        lambda: cache.truncate(4),
        lambda: cache.keep([(0, 2), (3, 2)]),
        lambda: cache.keep([(0, 3)]),
    ):
        with pytest.raises(edgeattn.Error, match=r"cannot forget.*earlier fork"):
            edit()
    cache.truncate(5)
    assert counted(cache) == (5, 5)
    cache.truncate(0)
    assert counted(cache) == (0, 0)


def test_a_step_that_leaves_out_a_state_or_passes_the_budget_changes_nothing():
    roomy = manager(backend="reference")
    feed(roomy, roomy.new(), 5)
    owner = manager(backend="reference", budget=roomy.nbytes + SLOT)
    feed(owner, cache := owner.new(), 5)
    with pytest.raises(edgeattn.Error, match="no write_state for state 1"):
        feed(owner, cache, 1, states=[0])
    with cache.fork():
        feed(owner, cache, 1)
        with pytest.raises(edgeattn.OutOfMemory, match="budget"):
            feed(owner, cache, 1)
    feed(owner, cache, 1)
    assert counted(cache) == (7, 7)
    with pytest.raises(edgeattn.Error, match="below one chunk"):
        manager(backend="reference", budget=roomy.nbytes + SLOT - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"states": (3, 4)}, "a list of shapes"),
        ({"states": [(3, 0)]}, "a state's size"),
        ({"states": [(2**20, 2**20)]}, "a sequence can keep"),
        ({"head_dim": [16, 40]}, "2 entries for 3 layers"),
        ({"kv_heads": [2, None, 2]}, "kv_heads"),
        ({"rope": edgeattn.Rope.from_theta(40)}, "40 channels, but head_dim is 16"),
    ],
)
def test_wrong_sizes_are_named(options, message):
    with pytest.raises(edgeattn.Error, match=message):
        manager(**options)


def test_a_wrong_state_is_named():
    owner = manager()
    with owner.step([(owner.new(), 0)]) as step:
        with pytest.raises(edgeattn.Error, match=r"needs \(1, 2, 4, 8\)"):
            step.write_state(1, np.zeros((1, 2, 8, 4)))
        with pytest.raises(edgeattn.Error, match="index"):
            step.read_state(2)
    with pytest.raises(edgeattn.Error, match="no recurrent state"):
        manager(states=()).new().read_state(0)


@pytest.mark.parametrize("backend", ["reference", "vulkan"])
def test_a_file_carries_both_to_another_backend_and_type(backend, tmp_path):
    owner = manager()
    feed(owner, cache := owner.new(), 70)
    cache.save(tmp_path / "cache")
    loaded = manager(backend=need_backend(backend), kv="float16", chunk=16).load(tmp_path / "cache")
    assert counted(loaded) == (70, 70)
    for layer in range(3):
        np.testing.assert_allclose(loaded.read(layer)[1], qkv(layer, 70)[2], atol=2e-3)
    with np.load(tmp_path / "cache") as file:
        assert json.loads(file["header"].tobytes())["model"]["head_dim"] == [16, 40, 16]
        np.testing.assert_array_equal(file["state1"], np.full(STATES[1], 70))


def test_a_file_with_other_or_damaged_states_is_refused(tmp_path):
    owner, path = manager(), tmp_path / "cache"
    feed(owner, cache := owner.new(), 3)
    cache.save(path)
    for options in ({"states": STATES[:1]}, {"states": ()}, {"value_dim": 16}):
        with pytest.raises(edgeattn.Error, match=f"another model: its {min(options)}"):
            manager(**options).load(path)
    with np.load(path) as file:
        arrays = dict(file)
    with path.open("wb") as stream:
        np.savez(stream, **arrays | {"state1": arrays["state1"] + 1})
    with pytest.raises(edgeattn.Error, match="state 1 fails its checksum"):
        (other := manager()).load(path)
    assert other.nbytes == 0
