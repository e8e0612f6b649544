"""What runs in a child process for a program's kernels: their self-test, and tuning."""

from collections.abc import Iterator, Sequence
from typing import Any

from edgeattn.gpu.device import load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.jobs import search
from edgeattn.gpu.model.tiling import Arithmetic, MatMulKind, Tile, tiles
from edgeattn.gpu.model.trial import ProgramTrial
from edgeattn.gpu.tiling import ROLES, Role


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


def tune_matmuls(
    driver: str, index: int, fields: Sequence[Any], untuned: dict[Role, list[Any]], failed: list[Arithmetic]
) -> dict[Role, Tile]:
    """Tries each arithmetic that has not `failed`, and then the other tiles of the fastest."""
    gpu, kind = Gpu(load_driver(driver), index), MatMulKind(*fields)
    best = {role: Tile(*sizes) for role, sizes in untuned.items()}

    def seconds(role: Role, tile: Tile) -> float:
        trial = ProgramTrial(gpu, kind, best | {role: tile})
        trial.check()
        return trial.seconds(role)

    def rivals(role: Role) -> Iterator[Tile]:
        families: dict[Arithmetic, list[Tile]] = {}
        for tile in tiles(kind, role, gpu.description):
            families.setdefault(tile.arithmetic, []).append(tile)
        left_out = {*failed, best[role].arithmetic}
        yield from (family[0] for arithmetic, family in families.items() if arithmetic not in left_out)
        yield from families[best[role].arithmetic][1:]

    return search(best, rivals, seconds)
