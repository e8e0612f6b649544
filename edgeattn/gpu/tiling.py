"""How attention is cut into groups and tiles on one device, and which kernels then compute it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

from edgeattn.gpu.device import Description, Feature, Variant
from edgeattn.op import KV, KV_TYPES
from edgeattn.op.rounding import ceil_div, round_up

Role: TypeAlias = Literal["decode", "prefill"]
ROLES: tuple[Role, ...] = ("decode", "prefill")

PREFILL_ROWS = 32
STAGES = ("rearrange_mask", "qk", "softmax", "qkv")
STAGED_ROWS = 4
KEY_GRAIN = 256  # every tile divides it

_KV_BITS = {"int8": 8, "float16": 16, "float32": 32}
_NARROW: dict[KV, Feature] = {"int8": "integer_dot", "float16": "fp16"}


class Shape(NamedTuple):
    """All that a choice of kernels depends on. Lengths are not part of it."""

    kv: KV
    page_size: int
    group: int
    head_dim: int
    value_dim: int


class Tiling(NamedTuple):
    """The constants of flash.cl."""

    threads: int
    keys: int
    rows: int
    channels: int
    slab: int
    features: tuple[Feature, ...]

    def local_bytes(self, shape: Shape) -> int:
        tile, quads = self.threads * self.keys, self.slab * self.rows
        pages = tile // shape.page_size
        arrays = (
            16 * (1 if "fp16" in self.features else quads),
            _KV_BITS[shape.kv] // 2 * (quads if _NARROW.get(shape.kv) in self.features else 1),
            16 * (pages * self.slab if shape.kv == "int8" else 1),
            *(4 * words for words in (pages * self.rows, self.rows * (tile + 4), tile, 2 * pages)),
            *(4 * words for words in (4 * self.rows, self.rows, self.rows, 12)),
        )
        return sum(round_up(nbytes, 16) for nbytes in arrays)

    def variant(self, shape: Shape) -> Variant:
        sizes = {"ROWS": self.rows, "KEYS": self.keys, "CHANNELS": self.channels, "SLAB": self.slab}
        plain = variant("flash", shape, self.threads)
        return plain._replace(
            switches=plain.switches + tuple((feature.upper(), 1) for feature in sorted(self.features)),
            constants=plain.constants + tuple(sizes.items()),
        )


def variant(name: str, shape: Shape, threads: int) -> Variant:
    """Of a kernel that needs no tiling."""
    if name in ("merge", "softmax"):  # they read no page, so one build serves all
        shape = shape._replace(kv="float32", page_size=64)
    elif name == "rearrange_mask":
        shape = shape._replace(kv="float32")
    return Variant(
        name, (("KV_BITS", _KV_BITS[shape.kv]),), (("THREADS", threads), ("PAGE", shape.page_size))
    )


def variants() -> Iterator[Variant]:
    for kv in KV_TYPES:
        shape = Shape(kv, 64, 1, 64, 64)
        yield from (variant(name, shape, 64) for name in ("rearrange", "merge", *STAGES))
        features = useful(get_args(Feature), kv, "decode")
        for count in range(len(features) + 1):
            for some in itertools.combinations(features, count):
                yield Tiling(64, 1, 1, 1, 16, some).variant(shape)


def role_of(queries: int) -> Role:
    return "decode" if queries == 1 else "prefill"


def splits_of(blocks: int) -> int:
    """The most that each of a sequence's blocks has. Few blocks alone would leave the device idle."""
    return max(32 // max(blocks, 1), 1)


def plain_threads(device: Description) -> int:
    return min(64, 2 ** (device.threads.bit_length() - 1))


def useful(features: Sequence[Feature], kv: KV, role: Role) -> tuple[Feature, ...]:
    """A subgroup's reductions pay for a few rows. For many, threads that share a row do less in all."""
    wanted = (_NARROW.get(kv), "subgroups" if role == "decode" else None)
    return tuple(feature for feature in features if feature in wanted)


def tilings(shape: Shape, role: Role, device: Description, features: Sequence[Feature]) -> Iterator[Tiling]:
    """Those that fit the device, the likeliest first. There may be none."""
    rows = PREFILL_ROWS if role == "prefill" else _decode_rows(shape.group)
    sizes = ((64, 1), (32, 2), (64, 2), (128, 1), (32, 4), (64, 4), (128, 2), (256, 1), (32, 1))
    for threads, keys in sizes:
        if not rows <= threads <= device.threads or threads * keys % shape.page_size:
            continue
        channels = _power_of_two(ceil_div(shape.value_dim, threads))
        slab = max(_power_of_two(ceil_div(shape.head_dim, 4)), 16)
        tiling = Tiling(threads, keys, rows, channels, slab, useful(features, shape.kv, role))
        while tiling.slab > 4 and tiling.local_bytes(shape) > device.local_bytes:
            tiling = tiling._replace(slab=tiling.slab // 2)
        if tiling.local_bytes(shape) <= device.local_bytes:
            yield tiling


def _decode_rows(group: int) -> int:
    return group if group <= 8 else min(_power_of_two(group), PREFILL_ROWS)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
