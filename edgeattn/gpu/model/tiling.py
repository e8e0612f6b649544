"""How a matmul is cut into groups on one device, and the builds of a program's kernels."""

from collections.abc import Iterator
from typing import NamedTuple

from edgeattn.gpu.device import Description, Variant
from edgeattn.gpu.model.packing import PANEL, STEP
from edgeattn.gpu.tiling import Role

BITS = (4, 8, 16, 32)


class Tile(NamedTuple):
    """The constants of matmul.cl."""

    threads: int
    splits: int
    wide: int
    rows: int
    slab: int

    @property
    def panels(self) -> int:
        """Of a group."""
        return self.threads // self.splits // PANEL * self.wide

    @property
    def local_bytes(self) -> int:
        shares = self.threads * self.wide * self.rows if self.splits > 1 else 4
        return 4 * (self.rows * self.slab * STEP + self.threads + max(self.rows, 4) + shares)

    def variant(self, bits: int) -> Variant:
        return Variant(
            "matmul", (("BITS", bits),), tuple(zip(map(str.upper, self._fields), self, strict=True))
        )


# The likeliest first. A group of 8 panels reads x for a twentieth of what it reads of 4-bit weights.
_TILES: dict[Role, list[Tile]] = {
    "decode": [
        *(Tile(256, 4, 2, 1, 64), Tile(128, 8, 2, 1, 64), Tile(128, 4, 2, 1, 64), Tile(128, 2, 2, 1, 64)),
        *(Tile(256, 16, 2, 1, 64), Tile(64, 1, 2, 1, 64), Tile(64, 1, 4, 1, 64), Tile(32, 1, 2, 1, 16)),
    ],
    "prefill": [
        *(Tile(64, 1, 2, 16, 4), Tile(64, 1, 4, 8, 8), Tile(64, 1, 4, 16, 4), Tile(128, 1, 2, 32, 2)),
        *(Tile(32, 1, 2, 16, 4), Tile(32, 1, 2, 8, 2)),
    ],
}


def tiles(role: Role, device: Description) -> list[Tile]:
    """Those that fit the device. A software driver has no idle threads to give a split to."""
    fitting = [x for x in _TILES[role] if x.threads <= device.threads and x.local_bytes <= device.local_bytes]
    return sorted(fitting, key=lambda tile: device.software and tile.splits > 1)


def plain(name: str, threads: int, bits: int | None = None) -> Variant:
    return Variant(name, () if bits is None else (("BITS", bits),), (("THREADS", threads),))


def variants() -> Iterator[Variant]:
    yield from (plain(name, 64) for name in ("norm", "elementwise"))
    yield from (plain("gather", 64, bits) for bits in (0, *BITS))
    yield from (_TILES["decode"][0].variant(bits) for bits in BITS)
