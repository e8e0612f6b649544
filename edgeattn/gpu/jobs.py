"""What runs in a child process: looking for devices, the self-test, and tuning."""

from collections.abc import Sequence
from typing import Any

from edgeattn.gpu.attention import AttentionKernels, first_that_builds
from edgeattn.gpu.device import Feature, load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.tiling import Role, Shape, Tiling
from edgeattn.gpu.trial import Trial
from edgeattn.gpu.tuning import wins
from edgeattn.op import STORAGE


def hardware(driver: str) -> list[str]:
    return [f"{each.name}, {each.driver}" for each in load_driver(driver).describe() if not each.software]


def self_test(driver: str, index: int, fields: Sequence[Any], features: Sequence[Feature] | None) -> None:
    """Of the fused kernels with these features, or for None of the staged pipeline."""
    gpu, shape = Gpu(load_driver(driver), index), Shape(*fields)
    Trial(gpu, shape, first_that_builds(gpu, shape, features)).check()


def tiling_wins(
    driver: str, index: int, fields: Sequence[Any], best: dict[Role, list[Any]], role: Role, rival: list[Any]
) -> bool:
    gpu, shape = Gpu(load_driver(driver), index), Shape(*fields)

    def trial_of(tiled: dict[Role, Tiling]) -> Trial:
        return Trial(gpu, shape, AttentionKernels(gpu, shape, tiled))

    held, tiling = {each: _tiling(best[each]) for each in best}, _tiling(rival)
    return wins(gpu, tiling.variant(shape, aged=STORAGE[shape.kv].ages), trial_of, held, role, tiling)


def _tiling(fields: list[Any]) -> Tiling:
    return Tiling._make(tuple(each) if isinstance(each, list) else each for each in fields)
