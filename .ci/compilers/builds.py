"""Every build that a default or the tuner can choose on a device, from the product's own selection code.

A kernel with no function here is compiled as `every_variant` gives it. One that has sizes joins `SOURCES`.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, get_args

from edgeattn.gpu import tiling
from edgeattn.gpu.device import Description, Feature, Variant
from edgeattn.gpu.model import recurrent_tiling
from edgeattn.gpu.model import tiling as model_tiling
from edgeattn.gpu.selection import every_variant
from edgeattn.op import KV_TYPES, STORAGE

# The query heads to a key head, and a head's size. The last two are Gemma's.
HEADS = (*itertools.product(range(1, 9), (64, 128)), (4, 256), (8, 512))
TAPS = (3, 4, 16)  # LFM2, Qwen3.5, and the most that a program may have
STATE_KEYS = (16, 32, 64, 128, 256)  # every build of the delta rule. Qwen3.5 has 128


class Build(NamedTuple):
    label: str
    variant: Variant
    default: bool = True
    """Otherwise only the tuner, or a failure of the default, leads to it."""
    held: bool = True
    """To the limits. Otherwise it is only reported."""
    most_per_multiply_add: float | None = None
    useful: float = 1
    """The share of its inner loop's multiply-adds that do not just scale a weight."""


def attention(device: Description) -> Iterator[Build]:
    for kv in KV_TYPES:
        for group, size in HEADS:
            shape, name, held = tiling.Shape(kv, 64, group, size, size), f"{kv} {group}x{size}", size <= 128
            aged = STORAGE[kv].ages  # int4's other pages have int8's builds
            for role in tiling.ROLES:
                for rank, features in enumerate(tiling.arithmetics(device.features, kv)):
                    for place, each in enumerate(tiling.tilings(shape, role, device, features)):
                        variant = each.variant(shape, aged=aged)
                        yield Build(f"flash {role} {name}", variant, not (rank or place), held)
            for kernel in (*tiling.plain_kernels(kv), *tiling.STAGES):
                threads = tiling.plain_threads(device)
                variant = tiling.variant(kernel, shape, threads, aged=aged and kernel in tiling.STAGES)
                yield Build(f"{kernel} {name}", variant, kernel not in tiling.STAGES, held)


def matmuls(device: Description) -> Iterator[Build]:
    for kind in model_tiling.KINDS:
        name = f"{kind.bits}-bit{' rounded' * kind.rounds}{' irregular' * (not kind.regular)}"
        for role, most in {"decode": 1.5, "prefill": 0.75}.items():
            for place, tile in enumerate(model_tiling.tiles(kind, role, device)):
                counted = kind.bits == 4 and kind.regular and tile.arithmetic.endswith("dot") and not place
                useful = tile.rows / (tile.rows + (kind.bits <= 8 and tile.arithmetic == "float32"))
                variant, limit = tile.variant(kind, device), most if counted else None
                yield Build(f"matmul {role} {name}", variant, not place, True, limit, useful)


def recurrent(device: Description) -> Iterator[Build]:
    for taps in TAPS:
        yield Build(f"convolve {taps} taps", recurrent_tiling.convolve(taps, device))
    for size in STATE_KEYS:
        yield Build(f"delta_rule keys of {size}", recurrent_tiling.delta_rule(size, device))


SOURCES = (attention, matmuls, recurrent)


def builds(device: Description) -> list[Build]:
    """Each variant once, as a default if it ever is one."""
    found = [build for source in SOURCES for build in source(device)]
    sized = {build.variant.name for build in found}
    found += [
        Build(each.name, each) for each in every_variant() if each.name not in sized and _runs(each, device)
    ]
    chosen: dict[Variant, Build] = {}
    for build in sorted(found, key=lambda each: (not each.held, not each.default)):
        chosen.setdefault(build.variant, build)
    return [build for build in dict.fromkeys(found) if chosen[build.variant] == build]


def _runs(variant: Variant, device: Description) -> bool:
    lacking = set(get_args(Feature)) - set(device.features)
    return not any(name.lower() in lacking and on for name, on in variant.switches)
