"""How a matmul is cut into groups on one device, and the builds of a program's kernels."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias, get_args

from edgeattn.gpu.device import Description, Variant, Vendor
from edgeattn.gpu.model.packing import PANEL, STEP, Stack
from edgeattn.gpu.tiling import Role
from edgeattn.op.rounding import round_up
from edgeattn.program.weights import Matrix

Arithmetic: TypeAlias = Literal["cooperative_matrix", "mixed_dot", "integer_dot", "fp16", "float32"]
"""Each but float32 needs the device's feature of that name."""

BITS = (4, 8, 16, 32)
_X_SHARE = 0.28  # the most that a decode's group reads of x and its gain, against its weights


class MatMulKind(NamedTuple):
    """Matmuls of one kind share their kernels."""

    bits: int
    regular: bool
    """The inputs are whole steps, and no step has two blocks."""
    rounds: bool
    """Whether x may be rounded."""

    def __str__(self) -> str:
        return f"{self.bits}-bit matmuls"


KINDS = [
    MatMulKind(bits, regular, rounds)
    for bits in BITS
    for rounds in (True, False)[bits > 8 :]
    for regular in (True, False)
]


def kind_of(matrix: Matrix, quantizes_activations: bool) -> MatMulKind:
    bits, block = matrix.format
    return MatMulKind(bits, not (matrix.inputs % STEP or block % STEP), quantizes_activations and bits <= 8)


class Tile(NamedTuple):
    """The constants of matmul.cl or matmul_cooperative.cl."""

    arithmetic: Arithmetic
    threads: int
    rows: int
    slab: int
    pairs: int = 1
    groups: int = 1
    """How many a decode needs to keep the device busy."""

    @property
    def shares_outputs(self) -> bool:
        return self.groups > 1

    def owners(self, stack: Stack, pairs: int, *, gain: bool) -> int:
        """The threads of a group that have pairs of their own, for a matrix with so many.

        In a decode, the others share those pairs. That makes more groups, but each group reads all of x.
        """
        if not self.shares_outputs:
            return self.threads // (2 if self.arithmetic == "cooperative_matrix" else 1)
        pair_bytes = sum(stack.pair_bytes) / PANEL
        least = round_up(int(4 * stack.inputs * (1 + gain) / (_X_SHARE * pair_bytes)) + 1, PANEL // 2)
        wanted = 1 << max(pairs // self.groups, PANEL).bit_length() - 1
        return min(max(least, wanted) // self.pairs, self.threads)

    def local_bytes(self, kind: MatMulKind, device: Description) -> int:
        if self.arithmetic == "cooperative_matrix":
            staged = (self.rows * (1 + (kind.bits == 16)) + self.threads) * 16 * (4 * self.slab + 1)
            return staged + 4 * (self.rows + self.threads * (3 + device.matrix_size))
        spans = 2 - kind.regular
        step = {"float32": 4 * STEP, "fp16": 2 * STEP + 4 * spans}.get(self.arithmetic, STEP + 8 * spans)
        shares = 2 * self.pairs * self.threads if self.shares_outputs else 4
        return self.rows * self.slab * step + 4 * (self.threads + max(self.rows, 4) + shares)

    def variant(self, kind: MatMulKind, device: Description) -> Variant:
        constants = {
            "THREADS": self.threads,
            "ROWS": self.rows,
            "SLAB": self.slab,
            "REGULAR": int(kind.regular),
        }
        if self.arithmetic == "cooperative_matrix":
            constants |= {"SIDE": device.matrix_size, "SUBGROUP": device.subgroup_size}
        else:
            constants |= {"PAIRS": self.pairs, "SHARING": int(self.shares_outputs)}
        return _source(kind.bits, self.arithmetic)._replace(constants=tuple(constants.items()))


def arithmetics(kind: MatMulKind, device: Description) -> list[Arithmetic]:
    """Those that the device has, the likeliest to be fastest first. Only the tuner looks past float32."""
    order: list[Arithmetic] = ["mixed_dot", "integer_dot", "fp16", "float32"]
    if device.vendor == "qualcomm":  # it takes halves one at a time, and needs more instructions for them
        order[2:] = ["float32", "fp16"]
    order.insert(0 if device.vendor in _DESKTOPS else len(order), "cooperative_matrix")
    return [each for each in order if _suits(each, kind) and each in (*device.features, "float32")]


def tiles(kind: MatMulKind, role: Role, device: Description) -> list[Tile]:
    """Those that fit the device: its default, and then the others that the tuner may try."""
    return [
        tile
        for arithmetic in arithmetics(kind, device)
        for tile in dict.fromkeys((_decode if role == "decode" else _prefill)(arithmetic, device))
        if tile.threads <= device.threads and tile.local_bytes(kind, device) <= device.local_bytes
    ]


_DESKTOPS: tuple[Vendor, ...] = ("amd", "nvidia", "intel")
_NARROWING: dict[Arithmetic, int] = {"mixed_dot": 4, "integer_dot": 4, "fp16": 2, "float32": 1}
"""How many inputs of the slab take the room of one float."""


def _decode(arithmetic: Arithmetic, device: Description) -> Iterator[Tile]:
    if arithmetic == "cooperative_matrix":
        return
    sizes = [(128, 64), (256, 64), (128, 256), (256, 256), (64, 64), (32, 64)]  # threads, groups
    if device.software:  # it has no idle threads to give a share to
        sizes.insert(0, (64, 1))
    elif device.vendor in _DESKTOPS:
        sizes.insert(0, (256, 256))
    for threads, groups in sizes:
        yield Tile(arithmetic, threads, 1, threads * _NARROWING[arithmetic] // 4, 1, groups)


def _prefill(arithmetic: Arithmetic, device: Description) -> Iterator[Tile]:
    if arithmetic == "cooperative_matrix":
        yield from (Tile(arithmetic, 128, rows, slab) for rows, slab in ((64, 1), (32, 1), (64, 2)))
        return
    sizes = [(128, 8, 1), (64, 8, 1), (128, 4, 1), (32, 4, 1)]  # threads, rows, pairs
    if device.software or device.vendor in _DESKTOPS:  # with registers for more sums
        larger = [(128, 16, 1), (64, 16, 1), (64, 8, 2)]
        sizes[:0] = reversed(larger) if device.software else larger
    elif arithmetic == "fp16":  # which has a second set of sums
        sizes = sizes[2:] if device.vendor == "arm" else sizes[1:]
    for threads, rows, pairs in sizes:
        yield Tile(arithmetic, threads, rows, threads * _NARROWING[arithmetic] // 4 // rows, pairs)


def _suits(arithmetic: Arithmetic, kind: MatMulKind) -> bool:
    return kind.rounds or arithmetic == "float32" or (arithmetic, kind.bits) == ("cooperative_matrix", 16)


def _source(bits: int, arithmetic: Arithmetic) -> Variant:
    if arithmetic == "cooperative_matrix":
        return Variant("matmul_cooperative", (("BITS", bits), ("FP16", 1), ("COOPERATIVE_MATRIX", 1)), ())
    feature = () if arithmetic == "float32" else ((arithmetic.upper(), 1),)
    return Variant("matmul", (("BITS", bits), *feature), ())


def plain(name: str, threads: int, bits: int | None = None) -> Variant:
    return Variant(name, () if bits is None else (("BITS", bits),), (("THREADS", threads),))


def variants() -> Iterator[Variant]:
    yield from (plain(name, 64) for name in ("norm", "elementwise"))
    yield from (plain("gather", 64, bits) for bits in (0, *BITS))
    yield from (_source(kind.bits, x) for kind in KINDS for x in get_args(Arithmetic) if _suits(x, kind))
