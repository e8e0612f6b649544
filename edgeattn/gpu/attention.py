"""One layer's attention as dispatches: rearrange, the fused kernel or the staged pipeline, and merge."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from edgeattn.gpu.device import MAX_GROUPS, Buffer, Command, Dispatch, Feature, Variant
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.plan import Args, Grain, Launch, Outline
from edgeattn.gpu.slabs import Segment
from edgeattn.gpu.tiling import (
    KEY_GRAIN,
    ROLES,
    SMALLEST_TILE,
    STAGED_ROWS,
    STAGES,
    Role,
    Shape,
    Tiling,
    most_splits,
    page_types,
    plain_kernels,
    plain_threads,
    role_of,
    tilings,
    variant,
)
from edgeattn.op import AttentionSpec
from edgeattn.op.rounding import ceil_div, round_up

SUBMIT_WORK = 2**32
"""Multiply-adds. A slow phone does them in a tenth of the second or two that watchdogs allow."""
SLICE_BYTES = 2**24

_STAGED_STRIDE = 512


class LayerPages(NamedTuple):
    number: int
    """Its row in the plan's smoothing factors."""
    segments: Sequence[Segment]
    aged_segments: Sequence[Segment]


class Buffers(NamedTuple):
    plan: Buffer
    qkv: Buffer
    result: Buffer
    queries: Buffer
    partials: Buffer
    scores: Buffer


class AttentionKernels:
    """Every kernel that a shape can need is built here, so that no length compiles anything later."""

    def __init__(self, gpu: Gpu, shape: Shape, tiled: Mapping[Role, Tiling] | None) -> None:
        """Without `tiled`, it is the staged pipeline."""
        self._fused = tiled is not None
        self._slice_bytes = min(SLICE_BYTES, gpu.description.buffer_bytes // 4)
        threads, types = plain_threads(gpu.description), page_types(shape.kv)
        self._kernels = {name: gpu.kernel(variant(name, shape, threads)) for name in plain_kernels(shape.kv)}
        readers: dict[tuple[str, bool], Variant]
        if tiled is None:
            readers = {
                (name, aged): variant(name, shape, threads, aged=aged) for name in STAGES for aged in types
            }
            rows, tiles = dict.fromkeys(ROLES, STAGED_ROWS), dict.fromkeys(ROLES, SMALLEST_TILE)
            stride = _STAGED_STRIDE
        else:
            readers = {
                (role, aged): tiled[role].variant(shape, aged=aged) for role in tiled for aged in types
            }
            rows = {role: tiling.rows for role, tiling in tiled.items()}
            tiles = {role: tiling.tile for role, tiling in tiled.items()}
            stride = round_up(2**20 // max(shape.head_dim + shape.value_dim, 128), KEY_GRAIN)
        self._readers = {key: gpu.kernel(each) for key, each in readers.items()}
        """By name, and by whether their pages are aged."""
        self.grain = Grain(shape.page_size, rows, tiles, most_splits(gpu.description), stride, any(types))

    def load(self, spec: AttentionSpec, tokens: int, queries: int, keys: int) -> float:
        """The share of a slice that one sequence takes, by whichever limit it comes closest to."""
        width, rows = spec.head_dim + spec.value_dim, self.grain.rows[role_of(queries)]
        blocks = ceil_div(queries * spec.group, rows)
        splits = self.grain.splits_of(role_of(queries), queries * spec.group)
        row_bytes = _partial_bytes(spec.value_dim) + (0 if self._fused else 4 * self.grain.stride)
        nbytes = 4 * width * (tokens * spec.kv_heads + 2 * queries * spec.heads)
        nbytes += blocks * splits * rows * spec.kv_heads * row_bytes
        if spec.mask is not None:
            nbytes += 4 * keys * spec.mask.shape[1] * min(queries, spec.mask.shape[2])
        work = self.multiplies(spec, queries, keys) / SUBMIT_WORK
        return max(nbytes / self._slice_bytes, work, (tokens + queries * spec.group) / MAX_GROUPS)

    def multiplies(self, spec: AttentionSpec, queries: int, keys: int) -> int:
        """Of one sequence, in one submit."""
        splits = self.grain.splits_of(role_of(queries), queries * spec.group)
        return queries * spec.heads * (spec.head_dim + spec.value_dim) * min(keys, splits * self.grain.stride)

    def scratch_bytes(self, outline: Outline) -> tuple[int, int, int]:
        """Of `queries`, `partials` and `scores`."""
        args = outline.args
        return (
            16 * args.kv_heads * (ceil_div(args.head_dim, 4) + 1) * args.query_rows,
            outline.partial_rows * _partial_bytes(args.value_dim),
            0 if self._fused else 4 * outline.partial_rows * self.grain.stride,
        )

    def submits(self, outline: Outline, buffers: Buffers, layer: LayerPages) -> list[list[Command]]:
        """One list, unless a block has more keys than one dispatch takes."""
        number, segments, aged_segments = layer
        submits = [self._rearrange(outline.args._replace(layer=number), buffers, segments)]
        for launch in outline.launches:
            rows = self.grain.rows[launch.role]
            args = outline.args._replace(tasks_at=launch.tasks_at, block_rows=rows, stride=self.grain.stride)
            for done in range(launch.passes):
                if done:
                    submits.append([])
                for pages, first, end in aged_segments if launch.aged else segments:
                    own = args._replace(
                        skip=done * args.stride, first_page=first, end_page=end, resume=bool(done or first)
                    )
                    submits[-1] += self._attend(launch, own, buffers, pages)
            if launch.merges:
                grid = (min(rows, 4), launch.blocks, args.kv_heads)
                bound = (buffers.plan, buffers.partials, buffers.result)
                submits[-1].append(Dispatch(self._kernels["merge"], bound, args.pack(), grid))
        return submits

    def _rearrange(self, args: Args, buffers: Buffers, segments: Sequence[Segment]) -> list[Command]:
        commands: list[Command] = []
        for pages, first, end in segments:
            if groups := args.tasks + (0 if first else ceil_div(args.query_rows, 4)):
                bound = (buffers.plan, buffers.qkv, pages, buffers.queries)
                packed = args._replace(first_page=first, end_page=end).pack()
                commands.append(
                    Dispatch(self._kernels["rearrange"], bound, packed, (groups, 1, args.kv_heads))
                )
        return commands

    def _attend(self, launch: Launch, args: Args, buffers: Buffers, pages: Buffer) -> list[Command]:
        plan, _, _, queries, partials, scores = buffers
        stages: dict[str, tuple[Buffer, ...]] = {launch.role: (plan, queries, pages, partials)}
        if not self._fused:
            stages = {
                "rearrange_mask": (plan, scores),
                "qk": (plan, queries, pages, scores),
                "softmax": (plan, scores, partials),
                "qkv": (plan, scores, pages, partials),
            }
        grid = (launch.splits, launch.blocks, args.kv_heads)
        return [
            Dispatch(self._readers[name, launch.aged], bound, args.pack(), grid)
            for name, bound in stages.items()
        ]


def _partial_bytes(value_dim: int) -> int:
    return 16 * (ceil_div(value_dim, 4) + 1)


def first_that_builds(gpu: Gpu, shape: Shape, features: Sequence[Feature] | None) -> AttentionKernels:
    """The fused kernels with these features, untuned, or for None the staged pipeline."""
    if features is None:
        return AttentionKernels(gpu, shape, None)

    def first(role: Role) -> Tiling:
        found = tilings(shape, role, gpu.description, features)
        return gpu.first_that_builds({each.variant(shape): each for each in found})

    return AttentionKernels(gpu, shape, {role: first(role) for role in ROLES})
