"""Random operations, some of them with a failing allocator, against plain lists of tokens."""

import os
import random
from contextlib import nullcontext

import numpy as np
import pytest

import edgeattn
from edgeattn.cache import RuntimeManager
from edgeattn.plugin.registry import registry
from edgeattn.plugin.states import KeepsStates
from edgeattn.testing import FailingAllocator
from support import need_backend

LAYERS, HEADS, DIM, MOST_CACHES = 2, 2, 8, 5
# On what a cache holds. Each `keep` rounds aged keys again, and yet another token would be off by far more.
TOLERANCE = {"float32": 1e-5, "float16": 5e-3, "int8": 0.08, "int4": 1.0}
# A token is a row of this table: (token, layer, key or value, head, channel).
VOCABULARY = np.random.default_rng(0).standard_normal((500, LAYERS, 2, HEADS, DIM), np.float32)
STATES = ((2, 3), (5,))
GPUS = ("opencl", "vulkan")


def after(state, tokens):
    """A recurrence that tells the order of its tokens, in numbers that float32 holds exactly."""
    for token in tokens:
        state = (state * 31 + token + np.arange(state.size).reshape(state.shape)) % 10007
    return state


class Machine:
    def __init__(self, backend, kv, seed, path, states):
        self.states = states
        # int4 needs sequences and a window within which pages age.
        window, self.longest, self.leaps = (260, 450, (70, 150)) if kv == "int4" else (24, 120, ())
        self.windows = (None, window)
        self.random, self.kv, self.path, self.allocator = random.Random(seed), kv, path, FailingAllocator()
        self.manager = (RuntimeManager if states else edgeattn.CacheManager)(
            layers=LAYERS,
            kv_heads=HEADS,
            head_dim=DIM,
            windows=self.windows,
            states=states,
            kv=kv,
            backend=backend,
            threads=1,
            chunk=16,
            allocator=self.allocator,
        )
        if states and isinstance(registry().backends[backend], KeepsStates):
            self.manager.keep_states_on_backend()
        self.tokens = {self.manager.new(): []}
        self.saved = None

    def advance(self):
        operations = [self.append] * 5 + [self.fork, self.truncate, self.keep, self.close, self.trim]
        operation = self.random.choice([*operations, self.save, self.load, self.abandon])
        cache = self.random.choice(list(self.tokens))
        faults, faulty = self.allocator.faults, self.random.random() < 0.3
        try:
            with self.allocator.failing(after=self.random.randrange(3)) if faulty else nullcontext():
                operation(cache)
        except edgeattn.OutOfMemory:
            assert self.allocator.faults > faults
        except edgeattn.Error as error:
            assert ("cannot forget" if self.states else "have dropped") in str(error)
            assert operation in (self.truncate, self.keep)
            assert self.states or len(self.tokens[cache]) >= self.windows[1]
        assert [len(each) for each in self.tokens] == [len(each) for each in self.tokens.values()]
        self.check(self.random.choice(list(self.tokens)))

    def check(self, cache):
        for index, shape in enumerate(self.states):
            np.testing.assert_array_equal(cache.read_state(index), after(np.zeros(shape), self.tokens[cache]))
        for layer, window in enumerate(self.windows):
            held = np.stack(cache.read(layer), axis=1)
            assert min(len(cache), window - 1 if window else len(cache)) <= len(held) <= len(cache)
            expected = VOCABULARY[self.tokens[cache][len(cache) - len(held) :], layer]
            np.testing.assert_allclose(held, expected, atol=TOLERANCE[self.kv], rtol=0)

    def append(self, cache, abandon=False):
        caches = {cache: None, self.random.choice(list(self.tokens)): None}
        sizes = (1, 1, 3, 15, 17, *self.leaps)
        counts = {each: self.random.choice(sizes) * (len(each) < self.longest) for each in caches}
        new = {each: self.random.choices(range(len(VOCABULARY)), k=count) for each, count in counts.items()}
        rows = VOCABULARY[[token for tokens in new.values() for token in tokens]]
        with self.manager.step(counts.items()) as step:
            for layer, window in enumerate(self.windows):
                k, v = rows[:, layer, 0], rows[:, layer, 1]
                out = step.attend(layer, np.zeros_like(k), k, v)
                if counts[cache]:  # a query of zeros takes the mean of what it sees
                    seen = (self.tokens[cache] + new[cache])[-(window or 0) :]
                    mean = VOCABULARY[seen, layer, 1].mean(axis=0)
                    tolerance = min(TOLERANCE[self.kv], TOLERANCE["int8"] + 0.5 / len(seen) ** 0.5)
                    np.testing.assert_allclose(out[counts[cache] - 1], mean, atol=tolerance, rtol=0)
            for index in range(len(self.states)):
                step.write_state(index, list(map(after, step.read_state(index), new.values())))
            if abandon:
                raise KeyboardInterrupt
        for each, tokens in new.items():
            self.tokens[each] = self.tokens[each] + tokens

    def abandon(self, cache):
        with pytest.raises(KeyboardInterrupt):
            self.append(cache, abandon=True)

    def fork(self, cache):
        if len(self.tokens) < MOST_CACHES:
            self.tokens[cache.fork()] = self.tokens[cache]

    def truncate(self, cache):
        length = max(len(cache) - self.random.choice((1, 2, 9, 30, *self.leaps, self.longest * 2)), 0)
        cache.truncate(length)
        self.tokens[cache] = self.tokens[cache][:length]

    def keep(self, cache):
        a, b, c, d = sorted(self.random.choices(range(len(cache) + 1), k=4))
        cache.keep([(0, a), (b, c - b), (d, len(cache) - d)])
        self.tokens[cache] = self.tokens[cache][:a] + self.tokens[cache][b:c] + self.tokens[cache][d:]

    def close(self, cache):
        if len(self.tokens) > 1:
            cache.close()
            del self.tokens[cache]

    def trim(self, _):
        self.manager.trim()
        assert self.manager.capacity <= sum(len(each) + 48 for each in self.tokens)

    def save(self, cache):
        cache.save(self.path)
        self.saved = self.tokens[cache]

    def load(self, _):
        if self.saved is not None and len(self.tokens) < MOST_CACHES:
            self.tokens[self.manager.load(self.path)] = self.saved


def run(backend, kv, operations, seed, tmp_path, monkeypatch, states=()):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    machine = Machine(need_backend(backend), kv, seed, tmp_path / "cache.npz", states)
    for _ in range(operations):
        machine.advance()
    for cache in machine.tokens:
        machine.check(cache)
    machine.manager.close()
    machine.allocator.verify()
    assert machine.allocator.faults


@pytest.mark.parametrize(
    ("backend", "kv"),
    [
        pytest.param(backend, kv, marks=[pytest.mark.slow] * (kv != "int8" and backend in GPUS))
        for backend in ("reference", "cpu", *GPUS)
        for kv in TOLERANCE
    ],
)
def test_nothing_is_lost_or_leaked(backend, kv, tmp_path, monkeypatch):
    run(backend, kv, 1000 if backend == "cpu" and kv != "int4" else 200, 1, tmp_path, monkeypatch)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("opencl", marks=pytest.mark.slow), "vulkan"])
def test_no_recurrent_state_is_lost_or_leaked(backend, tmp_path, monkeypatch):
    run(backend, "float16", 600 if backend == "cpu" else 200, 2, tmp_path, monkeypatch, STATES)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("backend", ["reference", "cpu", "opencl", "vulkan"])
def test_nothing_is_lost_or_leaked_in_100_000_operations(backend, seed, tmp_path, monkeypatch):
    run(
        backend,
        list(TOLERANCE)[seed % 4],
        10_000,
        100 + seed,
        tmp_path,
        monkeypatch,
        STATES * (seed % 3 == 2),
    )
