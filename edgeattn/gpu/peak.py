"""How fast a device multiplies."""

import struct
import time
from contextlib import closing

from edgeattn.gpu.device import MAX_GROUPS, Dispatch, Feature, Variant
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.memory import Memory
from edgeattn.gpu.tiling import plain_threads
from edgeattn.gpu.trial import least_seconds
from edgeattn.plugin import HostAllocator

_DOTS: tuple[Feature, ...] = ("integer_dot", "mixed_dot")
_ROUNDS, _IN_A_ROUND = 256, 128  # see peak.cl
_LONG_ENOUGH = 0.01  # seconds, beside which a submit's own cost is small


def peak(gpu: Gpu) -> dict[str, float]:
    """Multiply-adds a second at best: in "float32", and with each form of dot product that it has."""
    threads = plain_threads(gpu.description)
    forms = [None, *(each for each in _DOTS if each in gpu.description.features)]
    return {
        each or "float32": (4 if each else 1) * _rate(gpu, variant(threads, each), threads) for each in forms
    }


def variant(threads: int, dot: Feature | None) -> Variant:
    return Variant("peak", ((dot.upper(), 1),) if dot else (), (("THREADS", threads),))


def variants() -> list[Variant]:
    return [variant(64, each) for each in (None, *_DOTS)]


def _rate(gpu: Gpu, build: Variant, threads: int) -> float:
    with closing(Memory(gpu, HostAllocator())) as memory:
        sums, kernel, groups = memory.allocate(4 * threads * MAX_GROUPS), gpu.kernel(build), 8

        def run() -> float:
            start = time.perf_counter()
            gpu.run([Dispatch(kernel, (sums,), struct.pack("<if", _ROUNDS, -1e-3), (groups, 1, 1))])
            return time.perf_counter() - start

        while groups < MAX_GROUPS and min(run(), run()) < _LONG_ENOUGH:
            groups *= 4
        return groups * threads * _ROUNDS * _IN_A_ROUND / least_seconds(run)
