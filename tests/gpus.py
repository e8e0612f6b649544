"""GPU backends for a test, and work to give them."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np

import drivers
import support
from drivers import APIS
from edgeattn import testing
from edgeattn.gpu import GpuBackend
from edgeattn.plugin.registry import registry

_numbers = itertools.count()


def need(api):
    return registry().backends[support.need_backend(api)]


def register(monkeypatch, driver, priority=None):
    """A new backend for one test, on an API or one of drivers.py. It knows only what is on disk."""
    need(driver if driver in APIS else getattr(drivers, driver).api)
    path = f"edgeattn_{driver}.driver" if driver in APIS else f"drivers:{driver}"
    backend = GpuBackend(f"{driver}-{next(_numbers)}", path, priority)
    monkeypatch.setitem(registry().backends, backend.name, backend)
    return backend


def assert_conforms(backend, *patterns, kv=None, quick=True):
    chosen = [case for case in testing.cases(*patterns, kv=kv, quick=quick) if case.feature != "native-call"]
    results = testing.check(backend.name, chosen)
    assert not [f"{each.outcome} {each.case}: {each.reason}" for each in results if each.outcome != "passed"]


def step(manager, cache, tokens, *, layers=1, **options):
    """Seeded by the cache's length. Returns the last layer's result."""
    rng = np.random.default_rng(len(cache))
    q, k, v = (rng.standard_normal((tokens, heads, 32), np.float32) for heads in (6, 2, 2))
    with manager.step([(cache, tokens)]) as open_step:
        return [open_step.attend(layer, q, k, v, **options) for layer in range(layers)][-1]


def spy_on_vulkan(monkeypatch, **calls):
    """Each of `calls` gets the real function and then its arguments."""
    import vulkan

    real = vulkan.lib

    class Library:
        def __getattr__(self, name):
            function = getattr(real, name)
            return (lambda *given: calls[name](function, *given)) if name in calls else function

    monkeypatch.setattr(vulkan, "lib", Library())


def workload(api, *arguments, under=(), **variables):
    """Runs one of tests/gpu/workloads.py, and returns all that it printed."""
    command = [*under, sys.executable, support.ROOT / "tests/gpu/workloads.py", api, *map(str, arguments)]
    environment = os.environ | variables
    environment.pop("PYOPENCL_NO_CACHE", None)  # this process set it
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def features_in(output):
    return set(json.loads(next(line for line in output.splitlines() if line.startswith("["))))
