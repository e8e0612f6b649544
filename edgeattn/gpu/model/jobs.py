"""What runs in a child process for a program's kernels: their self-test, and tuning."""

from edgeattn.gpu.device import load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.jobs import search
from edgeattn.gpu.model.tiling import Tile, tiles
from edgeattn.gpu.model.trial import ProgramTrial
from edgeattn.gpu.tiling import ROLES, Role


def test_matmuls(driver: str, index: int, bits: int) -> dict[Role, Tile]:
    """The untuned tiles, if a program's kernels are right with them."""
    gpu = Gpu(load_driver(driver), index)
    found = {
        role: gpu.first_that_builds({tile.variant(bits): tile for tile in tiles(role, gpu.description)})
        for role in ROLES
    }
    ProgramTrial(gpu, bits, found).check()
    return found


def tune_matmuls(driver: str, index: int, bits: int, untuned: dict[Role, list[int]]) -> dict[Role, Tile]:
    gpu = Gpu(load_driver(driver), index)
    best = {role: Tile(*sizes) for role, sizes in untuned.items()}

    def seconds(role: Role, tile: Tile) -> float:
        trial = ProgramTrial(gpu, bits, best | {role: tile})
        trial.check()
        return trial.seconds(role)

    return search(best, lambda role: [x for x in tiles(role, gpu.description) if x != best[role]], seconds)
