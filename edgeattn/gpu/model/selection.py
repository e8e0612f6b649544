"""Which kernels a program gets on a device: the best that pass the self-test, tuned if that will pay."""

import logging

from edgeattn.errors import Unsupported
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model.commands import Kernels
from edgeattn.gpu.model.tiling import Tile
from edgeattn.gpu.selection import Selector, tunes
from edgeattn.gpu.tiling import Role
from edgeattn.program.ops import Program, matrices

_log = logging.getLogger("edgeattn")


def kernels_for(gpu: Gpu, selector: Selector, program: Program, layers: int) -> Kernels:
    """Raises Unsupported if they fail their self-test."""
    ops = [op for routine in program.routines for op in routine.ops.values()]
    formats = sorted({each.format.bits for op in ops for each in matrices(op)})
    return Kernels(gpu, {bits: _tiles(gpu, selector, bits, layers) for bits in formats})


def _tiles(gpu: Gpu, selector: Selector, bits: int, layers: int) -> dict[Role, Tile]:
    what = f"{bits}-bit matmuls"
    try:
        found = selector.in_child("verdicts", "model.jobs:test_matmuls", what, bits)
    except Unsupported as error:
        raise Unsupported(f"{gpu.description.name} failed the self-test of {what}: {error}") from error
    if tunes(layers):
        try:
            found = selector.in_child("tunings", "model.jobs:tune_matmuls", what, bits, found)
        except Unsupported as error:
            _log.info("%s stays untuned: %s", gpu.description.name, error)
    return {role: Tile(*sizes) for role, sizes in found.items()}
