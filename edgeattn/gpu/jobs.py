"""What runs in a child process: looking for devices, the self-test, and tuning."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from edgeattn.errors import Unsupported
from edgeattn.gpu.attention import Attention, first_that_builds
from edgeattn.gpu.device import Feature, load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.tiling import ROLES, Role, Shape, Tiling, tilings
from edgeattn.gpu.trial import Trial

TUNING_SECONDS = 5.0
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
    best: dict[Role, tuple[float, Tiling]] = {}
    deadline = time.monotonic() + TUNING_SECONDS

    def attempt(candidate: dict[Role, Tiling]) -> None:
        try:
            trial = Trial(gpu, shape, Attention(gpu, shape, candidate))
            trial.check()
        except Unsupported:
            return
        for role, tiling in candidate.items():
            seconds = trial.seconds(role)
            if role not in best or seconds < _CLEAR_GAIN * best[role][0]:
                best[role] = seconds, tiling

    def candidates(role: Role, using: Sequence[Feature]) -> list[Tiling]:
        return list(tilings(shape, role, gpu.description, using))

    # First whether the features pay, since a driver may only emulate them. Then the sizes.
    for using in dict.fromkeys([tuple(features), ()]):
        attempt({role: candidates(role, using)[0] for role in ROLES})
    if not best:
        raise Unsupported("the first tiling fails")
    others = (candidates(role, best[role][1].features)[1:] for role in ROLES)
    for number, pair in enumerate(itertools.zip_longest(*others)):
        if number and time.monotonic() > deadline:
            break
        attempt({role: tiling or best[role][1] for role, tiling in zip(ROLES, pair, strict=True)})
    return {role: tiling for role, (_, tiling) in best.items()}
