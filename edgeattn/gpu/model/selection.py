"""Which kernels a program gets on a device: the best that pass the self-test, or those tuned for it."""

import logging
from collections.abc import Sequence
from typing import Any

from edgeattn.errors import Unsupported
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model.commands import Kernels
from edgeattn.gpu.model.tiling import Arithmetic, MatMulKind, Tile, kind_of, tiles
from edgeattn.gpu.selection import Selector, wanted_kernels
from edgeattn.gpu.tiling import ROLES, Role, Shape
from edgeattn.gpu.tuning import Search, tuning_setting
from edgeattn.op import AttentionSpec
from edgeattn.plugin import PageLayout
from edgeattn.program.ops import MatMul, Program, matrices

_log = logging.getLogger("edgeattn")


def kernels_for(gpu: Gpu, selector: Selector, program: Program, specs: Sequence[AttentionSpec]) -> Kernels:
    """Raises Unsupported if even the plain ones fail their self-test."""
    matmuls = {kind: _search(gpu, selector, kind) for kind in sorted(_kinds(program))}
    searches: list[Search[Any]] = [*matmuls.values()]
    if tuning_setting() == "1":  # attention's too, so that the whole model shares one limit of time
        shapes = {Shape(x.kv, PageLayout.page_size, x.group, x.head_dim, x.value_dim) for x in specs}
        searches += [each for shape in sorted(shapes) for each in selector.searches(len(specs), shape)]
    selector.tuner.tune(searches)
    return Kernels(gpu, {kind: search.best for kind, search in matmuls.items()})


def _kinds(program: Program) -> set[MatMulKind]:
    """A table's lookups are tested with the matmuls of its bits, so it adds a kind if there are none."""
    ops = [op for routine in program.routines for op in routine.ops.values()]
    kinds = {
        kind_of(x, op.quantizes_activations) for op in ops if isinstance(op, MatMul) for x in op.matrices
    }
    covered = {kind.bits for kind in kinds}
    return kinds | {kind_of(x, False) for op in ops for x in matrices(op) if x.format.bits not in covered}


def _search(gpu: Gpu, selector: Selector, kind: MatMulKind) -> Search[Tile]:
    """It starts from the best tiles that pass the self-test."""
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
            return selector.in_child("model.jobs:test_matmuls", str(kind), kind, chosen)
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

    def families(role: Role) -> list[list[Tile]]:
        kept = dict.fromkeys(each.arithmetic for each in every[role] if each.arithmetic not in left_out)
        return [[each for each in every[role] if each.arithmetic == arithmetic] for arithmetic in kept]

    defaults = {role: Tile(*sizes) for role, sizes in found.items()}
    return Search("model.jobs:tile_wins", kind, defaults, {role: families(role) for role in ROLES})
