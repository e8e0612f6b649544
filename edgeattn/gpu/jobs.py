"""What runs in a child process: looking for devices, the self-test, and tuning."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from edgeattn.errors import Unsupported
from edgeattn.gpu.attention import AttentionKernels, first_that_builds
from edgeattn.gpu.device import Feature, load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.tiling import ROLES, Role, Shape, Tiling, tilings
from edgeattn.gpu.trial import Trial

T = TypeVar("T")

TUNING_SECONDS = 2.0  # for each role, compiling included
_CLEAR_GAIN = 0.95  # less than this is noise


def hardware(driver: str) -> list[str]:
    return [f"{each.name}, {each.driver}" for each in load_driver(driver).describe() if not each.software]


def self_test(driver: str, index: int, fields: Sequence[Any], features: Sequence[Feature] | None) -> None:
    """Of the fused kernels with these features, or for None of the staged pipeline."""
    gpu, shape = Gpu(load_driver(driver), index), Shape(*fields)
    Trial(gpu, shape, first_that_builds(gpu, shape, features)).check()


def tune(driver: str, index: int, fields: Sequence[Any], features: Sequence[Feature]) -> dict[Role, Tiling]:
    """The fastest tilings that give right results, of those that there was time to try."""
    gpu, shape = Gpu(load_driver(driver), index), Shape(*fields)
    best = {role: tilings(shape, role, gpu.description, features)[0] for role in ROLES}

    def seconds(role: Role, tiling: Tiling) -> float:
        trial = Trial(gpu, shape, AttentionKernels(gpu, shape, best | {role: tiling}))
        trial.check()
        return trial.seconds(role)

    def rivals(role: Role) -> Iterator[Tiling]:
        if best[role].features:  # a driver may only emulate them
            yield tilings(shape, role, gpu.description, ())[0]
        yield from tilings(shape, role, gpu.description, best[role].features)[1:]

    return search(best, rivals, seconds)


def search(
    best: dict[Role, T], rivals: Callable[[Role], Iterable[T]], seconds: Callable[[Role, T], float]
) -> dict[Role, T]:
    """Changes `best` as it goes."""
    for role in ROLES:
        least = seconds(role, best[role])
        deadline = time.monotonic() + TUNING_SECONDS
        for rival in rivals(role):
            with suppress(Unsupported):
                if (took := seconds(role, rival)) < _CLEAR_GAIN * least:
                    least, best[role] = took, rival
            if time.monotonic() > deadline:
                break
    return best
