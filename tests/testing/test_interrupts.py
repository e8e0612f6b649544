"""An exception at any line of a change to the cache leaves it undone or done, and the manager usable."""

import itertools
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import edgeattn
from edgeattn.testing import GuardedAllocator

LAYERS = 2
TOKENS = np.random.default_rng(0).standard_normal((3, LAYERS, 512, 2, 8), np.float32)


class Scene:
    """Two sequences that share a page, in a layer with a window and one without. A third left a hole."""

    def __init__(self, backend, states):
        self.allocator, self.states = GuardedAllocator(), range(states)
        sizes = {"layers": LAYERS, "kv_heads": 2, "head_dim": 8, "chunk": 16, "windows": [None, 20]}
        self.manager = edgeattn.CacheManager(
            **sizes, states=[(3,)] * states, backend=backend, threads=1, allocator=self.allocator
        )
        gone, first = self.manager.new(), self.manager.new()
        self.step([(gone, 1), (first, 18)])
        gone.close()
        self.caches = [first, first.fork()]

    def step(self, parts):
        total = sum(count for _, count in parts)
        with self.manager.step(parts) as step:
            for index in self.states:
                step.write_state(index, step.read_state(index) + total)
            return [step.attend(layer, *TOKENS[:, layer, -total:]).tobytes() for layer in range(LAYERS)]

    def contents(self):
        return [
            (
                len(cache),
                [x.tobytes() for layer in range(LAYERS) for x in cache.read(layer)],
                [cache.read_state(index).tolist() for index in self.states],
            )
            for cache in self.caches
        ]

    def go_on(self):
        return self.step([(cache, 17) for cache in self.caches]), self.contents()


class AgeingScene(Scene):
    """The next step ages pages, and frees so many that the pool shrinks."""

    def __init__(self, backend, states):
        self.allocator, self.states = GuardedAllocator(), ()
        self.manager = edgeattn.CacheManager(
            layers=LAYERS,
            kv_heads=2,
            head_dim=8,
            kv="int4",
            backend=backend,
            threads=1,
            allocator=self.allocator,
        )
        self.step([(first := self.manager.new(), 200)])
        self.caches = [first, first.fork()]


CHANGES = {
    "age": lambda scene: scene.step([(scene.caches[0], 512)]),
    "step": lambda scene: scene.step(list(zip(scene.caches, (35, 2), strict=True))),
    "truncate": lambda scene: scene.caches[0].truncate(5),
    "keep": lambda scene: scene.caches[0].keep([(0, 5), (7, 10)]),
    "fork": lambda scene: scene.caches[0].fork(),
    "trim": lambda scene: scene.manager.trim(),
}


@contextmanager
def raising_at(line, error):
    """Raise in place of that line of edgeattn's, counting each time that one is about to run."""
    lines, where = itertools.count(), []

    def trace(frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("edgeattn") or module.startswith("edgeattn.testing"):
            return None
        if event == "line" and next(lines) == line:
            where.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise error
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield where
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(
    ("change", "states"),
    [
        ("step", 1),
        ("truncate", 0),
        ("keep", 0),
        ("fork", 1),
        ("trim", 1),
        pytest.param("age", 0, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("backend", "error"),
    [
        ("cpu", KeyboardInterrupt),
        pytest.param("cpu", RuntimeError, marks=pytest.mark.slow),
        pytest.param("reference", KeyboardInterrupt, marks=pytest.mark.slow),
    ],
)
def test_an_exception_at_any_line(backend, error, change, states):
    outcomes, make = [], AgeingScene if change == "age" else Scene
    for changed in (False, True):
        scene = make(backend, states)
        if changed:
            CHANGES[change](scene)
        outcomes.append((scene.contents(), scene.go_on()))

    problems = {}
    for line in itertools.count():
        scene, caught = make(backend, states), None
        try:
            with raising_at(line, error) as where:
                CHANGES[change](scene)
        except error as exception:
            caught = exception  # held, with its frames, as a handler or a REPL holds it
        if not where:
            break
        try:
            assert caught is not None, "the exception was swallowed"
            assert (scene.contents(), scene.go_on()) in outcomes, "neither undone nor done"
            scene.manager.close()
            scene.allocator.verify()
        except (AssertionError, edgeattn.Error) as problem:
            problems[where[0]] = str(problem).splitlines()[0]
    assert line > 10
    assert not problems, "\n".join(map(str, problems.items()))
