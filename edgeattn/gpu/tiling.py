"""How attention is cut into groups and tiles on one device, and which kernels then compute it."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from edgeattn.gpu.device import Description, Feature, Variant
from edgeattn.op import KV, KV_TYPES, STORAGE
from edgeattn.op.rounding import ceil_div, round_up

Role: TypeAlias = Literal["decode", "prefill"]
ROLES: tuple[Role, ...] = ("decode", "prefill")

STAGES = ("rearrange_mask", "qk", "softmax", "qkv")
STAGED_ROWS = 4
KEY_GRAIN = 256  # every tile divides it
SMALLEST_TILE = 64  # every page size divides it

_DECODE_ROWS = 16  # at most
_PREFILL_BAND = 4  # at most: a wider one saves few loads, and halves the waves
_SIZES = ((64, 64), (128, 64), (256, 64), (128, 128), (32, 64))  # threads and tile, the likeliest first
_KV_BITS = {"int8": 8, "float16": 16, "float32": 32}
_DOTS: tuple[Feature, ...] = ("integer_dot", "mixed_dot")  # the better first


class Shape(NamedTuple):
    """All that a choice of kernels depends on. Lengths are not part of it."""

    kv: KV
    page_size: int
    group: int
    head_dim: int
    value_dim: int


class Tiling(NamedTuple):
    """How flash.cl is built."""

    threads: int
    tile: int
    """Keys."""
    rows: int
    band: int
    """The rows of one thread."""
    kept: bool
    """Whether the float queries lie in local memory."""
    parked: bool
    """Whether the values' sums do, between tiles."""
    features: tuple[Feature, ...]

    @property
    def band_threads(self) -> int:
        return self.threads * self.band // self.rows

    def sweeps(self, shape: Shape) -> int:
        """How many quads of a value each thread sums."""
        return ceil_div(_quads(shape.value_dim), self.band_threads)

    def local_bytes(self, shape: Shape) -> int:
        pages, quads = self.tile // shape.page_size, _quads(shape.head_dim)
        of_int8 = (12 * self.tile, 16 * pages * quads, 16 * pages * self.rows)
        arrays = (
            16 * self.threads * self.band,
            16 * (quads * self.rows if self.kept else 1),
            16 * (self.threads * self.band * self.sweeps(shape) if self.parked else 1),
            *((4 * quads * self.rows, 4 * self.rows) if self.features else (4, 4)),
            *(of_int8 if STORAGE[shape.kv].quantized else (16, 16, 4)),
            self.rows * self.tile,
            *(4 * words for words in (4 * self.rows, self.rows, self.rows, self.rows, 2 * pages, 12)),
        )
        return sum(round_up(nbytes, 16) for nbytes in arrays)

    def variant(self, shape: Shape, *, aged: bool = False) -> Variant:
        sizes = {
            "ROWS": self.rows,
            "BAND": self.band,
            "TILE": self.tile,
            "QUADS": _quads(shape.head_dim),
            "VALUE_LANES": min(_power_of_two(_quads(shape.value_dim)), self.band_threads),
            "SWEEPS": self.sweeps(shape),
            "KEPT": int(self.kept),
            "PARKED": int(self.parked),
        }
        plain = variant("flash", shape, self.threads, aged=aged)
        return plain._replace(
            switches=plain.switches + tuple((feature.upper(), 1) for feature in self.features),
            constants=plain.constants + tuple(sizes.items()),
        )


class _Budget(NamedTuple):
    """What one vendor's GPUs run with no spills and many waves, as `.ci/gpu-compilers` checks."""

    band: int = 4
    """With integer dot products."""
    float_band: int = 4
    float32_band: int = 8
    """A further limit with a float32 cache, whose squares take the most registers."""
    sums: int = 8
    """The most quads of values that a thread sums: its band times its sweeps."""
    parks: bool = False
    threads: int = 256
    decode_threads: int = 64
    """The fewest that a decode should have."""
    local_bytes: int = 2**14
    """The most that a group should take."""
    prefill_bands: int = 4
    splits: int = 32


_DESKTOP = _Budget(
    band=8, float_band=8, sums=16, decode_threads=128, local_bytes=24 * 2**10, prefill_bands=8, splits=64
)
_BUDGETS = {
    # Two waves run for each group that fits its 32 KB, and a group of over 64 threads has half the registers.
    "qualcomm": _Budget(threads=64, local_bytes=2**13),
    # A thread has 64 registers, and local memory is ordinary memory.
    "arm": _Budget(float_band=3, float32_band=2, sums=4, parks=True, local_bytes=2**15),
    "amd": _DESKTOP,
    "nvidia": _DESKTOP,
}


def variant(name: str, shape: Shape, threads: int, *, aged: bool = False) -> Variant:
    """Of a kernel that needs no tiling. With `aged`, it reads 4-bit pages."""
    element, quantized, rotates = STORAGE[shape.kv]
    switches = {"KV_BITS": 4 if aged else _KV_BITS[element]}
    constants = {"THREADS": threads, "PAGE": shape.page_size}
    if name in ("merge", "softmax"):  # they read no page, so one build serves all
        switches["KV_BITS"], constants["PAGE"] = 32, 64
    elif name == "rearrange_mask":
        switches["KV_BITS"] = 32
    if rotates and name in ("rearrange", "merge"):
        switches["ROTATES"], constants["QUADS"] = 1, _quads(max(shape.head_dim, shape.value_dim))
    elif name in ("rearrange", "merge", "age"):
        constants["QUADS"] = _quads(shape.head_dim) if quantized and name != "merge" else 1
    return Variant(name, tuple(switches.items()), tuple(constants.items()))


def page_types(kv: KV) -> tuple[bool, ...]:
    """For each type of page that such a cache has, whether it is aged."""
    return (False, True) if STORAGE[kv].ages else (False,)


def plain_kernels(kv: KV) -> tuple[str, ...]:
    """Those that serve both the fused kernel and the staged pipeline."""
    return ("rearrange", "merge", *["age"] * STORAGE[kv].ages)


def variants() -> Iterator[Variant]:
    for kv in KV_TYPES:
        shape = Shape(kv, 64, 1, 64, 64)
        yield from (variant(name, shape, 64) for name in plain_kernels(kv))
        for aged in page_types(kv):
            yield from (variant(name, shape, 64, aged=aged) for name in STAGES)
            for features in arithmetics(_DOTS, kv):
                yield Tiling(64, 64, 1, 1, True, False, features).variant(shape, aged=aged)


def role_of(queries: int) -> Role:
    return "decode" if queries == 1 else "prefill"


def most_splits(device: Description) -> dict[Role, int]:
    """Of one block's keys. merge.cl has room for a quarter of its rows times these."""
    return {"decode": _BUDGETS.get(device.vendor, _Budget()).splits, "prefill": 32}


def plain_threads(device: Description) -> int:
    return min(64, 2 ** (device.threads.bit_length() - 1))


def arithmetics(features: Sequence[Feature], kv: KV) -> list[tuple[Feature, ...]]:
    """The best first: each integer dot product, for int8 or int4, then float32. float16 is too coarse."""
    return [*((dot,) for dot in _DOTS if dot in features and STORAGE[kv].quantized), ()]


def tilings(shape: Shape, role: Role, device: Description, features: Sequence[Feature]) -> list[Tiling]:
    """The default for this device's vendor, and then its rivals. There may be none."""
    budget, dots = _BUDGETS.get(device.vendor, _Budget()), arithmetics(features, shape.kv)[0]

    def fits(tiling: Tiling) -> bool:
        return (
            tiling.tile // 4 <= tiling.band_threads
            and tiling.threads <= min(budget.threads, device.threads)
            and tiling.band * tiling.sweeps(shape) <= budget.sums
            and tiling.local_bytes(shape) <= device.local_bytes
        )

    def drawbacks(tiling: Tiling) -> tuple[bool, ...]:
        large = tiling.local_bytes(shape) > budget.local_bytes
        few_threads = role == "decode" and tiling.threads < budget.decode_threads
        return large or tiling.sweeps(shape) > 1, large and tiling.kept, few_threads

    band, rows = budget.band if dots else budget.float_band, min(shape.group, _DECODE_ROWS)
    if shape.kv == "float32":
        band = min(band, budget.float32_band)
    if role == "prefill":
        band = min(band, _PREFILL_BAND)
        rows = band * budget.prefill_bands
    # Integer dots need the float queries only for the keys' offsets, which a prefill hardly notices.
    keeps = (False,) if dots and role == "prefill" else (True, False)
    found: list[Tiling] = []
    for widest, count in ((band, 3), (ceil_div(band, 2), 2)):
        candidates = (
            Tiling(threads, tile, *block, kept, budget.parks, dots)
            for block in _blocks(rows, widest)
            for threads, tile in _SIZES
            for kept in keeps
        )
        found += sorted(filter(fits, candidates), key=drawbacks)[:count]
    return list(dict.fromkeys(found))


def _blocks(rows: int, widest: int) -> Iterator[tuple[int, int]]:
    """So many rows and then fewer, each with its band. Bands come in powers of two, as threads do."""
    bands = _power_of_two(ceil_div(rows, widest))
    band = ceil_div(rows, bands)
    while bands:
        yield bands * band, band
        bands //= 2


def _quads(dim: int) -> int:
    """Rounded up, so that heads of many sizes share a build."""
    return round_up(ceil_div(dim, 4), 16)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
