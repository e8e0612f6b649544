"""What runs in a child process for a program's kernels: their self-test, and tuning."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from edgeattn.gpu.device import load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model.tiling import Arithmetic, MatMulKind, Tile, tiles
from edgeattn.gpu.model.trial import ProgramTrial
from edgeattn.gpu.tiling import ROLES, Role
from edgeattn.gpu.tuning import wins


def test_matmuls(
    driver: str, index: int, fields: Sequence[Any], arithmetics: dict[Role, Arithmetic]
) -> dict[Role, Tile]:
    """The untuned tiles with these arithmetics, if a program's kernels are right with them."""
    gpu, kind = Gpu(load_driver(driver), index), MatMulKind(*fields)

    def first(role: Role) -> Tile:
        own = (each for each in tiles(kind, role, gpu.description) if each.arithmetic == arithmetics[role])
        return gpu.first_that_builds({tile.variant(kind, gpu.description): tile for tile in own})

    found = {role: first(role) for role in ROLES}
    ProgramTrial(gpu, kind, found).check()
    return found


def tile_wins(
    driver: str, index: int, fields: Sequence[Any], best: dict[Role, list[Any]], role: Role, rival: list[Any]
) -> bool:
    gpu, kind = Gpu(load_driver(driver), index), MatMulKind(*fields)
    held, tile = {each: Tile(*best[each]) for each in best}, Tile(*rival)
    return wins(gpu, tile.variant(kind, gpu.description), partial(ProgramTrial, gpu, kind), held, role, tile)
