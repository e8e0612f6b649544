"""Which kernels a program gets on a device: the best that pass the self-test, tuned if that will pay."""

import logging
from typing import Any

from edgeattn.errors import Unsupported
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model.commands import Kernels
from edgeattn.gpu.model.tiling import Arithmetic, MatMulKind, Tile, kind_of, tiles
from edgeattn.gpu.selection import Selector, tunes, wanted_kernels
from edgeattn.gpu.tiling import ROLES, Role
from edgeattn.program.ops import MatMul, Program, matrices

_log = logging.getLogger("edgeattn")


def kernels_for(gpu: Gpu, selector: Selector, program: Program, layers: int) -> Kernels:
    """Raises Unsupported if even the plain ones fail their self-test."""
    return Kernels(gpu, {kind: _tiles(gpu, selector, kind, layers) for kind in sorted(_kinds(program))})


def _kinds(program: Program) -> set[MatMulKind]:
    """A table's lookups are tested with the matmuls of its bits, so it adds a kind if there are none."""
    ops = [op for routine in program.routines for op in routine.ops.values()]
    kinds = {
        kind_of(x, op.quantizes_activations) for op in ops if isinstance(op, MatMul) for x in op.matrices
    }
    covered = {kind.bits for kind in kinds}
    return kinds | {kind_of(x, False) for op in ops for x in matrices(op) if x.format.bits not in covered}


def _tiles(gpu: Gpu, selector: Selector, kind: MatMulKind, layers: int) -> dict[Role, Tile]:
    name, every = gpu.description.name, {role: tiles(kind, role, gpu.description) for role in ROLES}
    offered = {tile.arithmetic for role in ROLES for tile in every[role]}
    left_out: set[Arithmetic] = offered - {"float32"} if wanted_kernels() == "baseline" else set()
    failures: list[str] = []

    def best(role: Role) -> Arithmetic:
        return next((each.arithmetic for each in every[role] if each.arithmetic not in left_out), "float32")

    def tested(decode: Arithmetic, prefill: Arithmetic) -> Any:
        """The tiles, or None if `prefill` has to give way."""
        chosen = {"decode": decode, "prefill": prefill}
        try:
            return selector.in_child("verdicts", "model.jobs:test_matmuls", str(kind), kind, chosen)
        except Unsupported as error:
            if prefill == "float32":
                raise Unsupported(f"{name} failed the self-test of {kind}: {error}") from error
            failures.append(f"{prefill} failed: {error}")
            left_out.add(prefill)
            return None

    found = None
    while found is None:
        found = tested(best("decode"), best("decode"))
    if best("prefill") != best("decode"):  # cooperative matrices, which are now the only thing that can fail
        found = tested(best("decode"), best("prefill")) or found
    if failures:
        _log.warning("%s runs %s with %s, because %s", name, kind, best("prefill"), "; ".join(failures))

    if tunes(layers):
        try:
            found = selector.in_child(
                "tunings", "model.jobs:tune_matmuls", str(kind), kind, found, sorted(left_out)
            )
        except Unsupported as error:
            _log.info("%s stays untuned: %s", name, error)
    return {role: Tile(*sizes) for role, sizes in found.items()}
