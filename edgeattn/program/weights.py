"""A program's weights: where their bytes lie, and what numbers they stand for."""

import functools
import hashlib
import math
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op.rounding import ceil_div
from edgeattn.op.spec import Array

_ITEM_BYTES = {"uint8": 1, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class TensorRef:
    file: str
    """One of the model's files of weights, or "" for the program's own constants."""
    offset: int
    dtype: Literal["uint8", "float16", "float32"]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]

    def rows(self, first: int, end: int) -> "TensorRef":
        row_bytes = self.nbytes // self.shape[0]
        return TensorRef(
            self.file, self.offset + first * row_bytes, self.dtype, (end - first, *self.shape[1:])
        )


class Files(NamedTuple):
    folder: Path
    constants: bytes | bytearray
    names: Collection[str] = ()
    """The files in the folder that may be read."""

    def size(self, file: str) -> int:
        """In bytes. `file` is as in TensorRef."""
        with self.errors(file):
            return (self.folder / file).stat().st_size if file else len(self.constants)

    def read(self, stored: TensorRef) -> Array:
        """From a file it is a copy, which no later change to the file can touch."""
        with self.errors(stored.file):
            if not stored.file:
                _require_within(stored, len(self.constants))
                view: Array = np.ndarray(stored.shape, stored.dtype, self.constants, stored.offset)
                return view if view.flags.aligned else view.copy()
            with _path(self.folder, stored.file).open("rb") as file:
                _require_within(stored, os.fstat(file.fileno()).st_size)
                array = np.empty(stored.shape, stored.dtype)
                file.seek(stored.offset)
                if file.readinto(array.data) < stored.nbytes:
                    raise ValueError("it became shorter while it was read")
                return array

    def map(self, stored: TensorRef) -> Array:
        """For reading a few columns: only what is looked at becomes resident, as long as the array lives."""
        if not stored.file:
            return self.read(stored)
        with self.errors(stored.file):
            return np.memmap(self.folder / stored.file, stored.dtype, "r", stored.offset, stored.shape)

    @contextmanager
    def errors(self, file: str) -> Iterator[None]:
        """Around reading it."""
        try:
            if file and file not in self.names:
                raise ValueError("it is not one of the model's files")
            yield
        except (OSError, OverflowError, ValueError) as error:
            where = self.folder / file if file else "the program's constants"
            raise BadInput(f"cannot read weights from {where} ({error}): prepare the model again") from None


@dataclass(frozen=True)
class Blocks:
    """weight = scale * (code - zero), with a scale and a zero for each `size` inputs of each output."""

    bits: int
    size: int
    scales: TensorRef
    zeros: TensorRef | int
    """Packed as the codes are, or one for all."""
    signed: bool = False


class Format(NamedTuple):
    bits: int
    """4 and 8 are codes, 16 and 32 floats."""
    block: int = 0


class Rows(NamedTuple):
    """Some of a matrix's outputs, in memory."""

    values: Array
    """Floats (outputs, inputs), or unsigned codes as uint8 (outputs, bytes), the low bits first."""
    scales: Array | None = None
    """float32 (outputs, blocks)."""
    zeros: Array | None = None
    """uint8 (outputs, blocks)."""


@dataclass(frozen=True)
class Matrix:
    """Outputs `first` to `end` of a stored matrix, which has a row for each unless it is `transposed`."""

    values: TensorRef
    inputs: int
    first: int
    end: int
    transposed: bool = False
    blocks: Blocks | None = None

    @property
    def outputs(self) -> int:
        return self.end - self.first

    @property
    def format(self) -> Format:
        if self.blocks is None:
            return Format(8 * _ITEM_BYTES[self.values.dtype])
        return Format(self.blocks.bits, self.blocks.size)

    @property
    def tensors(self) -> list[TensorRef]:
        beside = (self.blocks.scales, self.blocks.zeros) if self.blocks else ()
        return [self.values, *(each for each in beside if isinstance(each, TensorRef))]

    def part(self, first: int, end: int) -> "Matrix":
        return Matrix(
            self.values, self.inputs, self.first + first, self.first + end, self.transposed, self.blocks
        )

    def fits(self) -> bool:
        """Whether its tensors have the sizes that its fields imply."""
        shape, blocks = self.values.shape[:: -1 if self.transposed else 1], self.blocks
        if len(shape) != 2 or not 0 <= self.first < self.end <= shape[0] or self.inputs < 1:
            return False
        if blocks is None:
            return shape[1] == self.inputs and self.values.dtype != "uint8"
        if blocks.size < 16 or blocks.size.bit_count() != 1 or self.values.dtype != "uint8":
            return False
        if self.transposed or blocks.scales.dtype == "uint8":
            return False
        if blocks.bits not in (4, 8) or (isinstance(blocks.zeros, int) and blocks.zeros >> blocks.bits):
            return False
        count = ceil_div(self.inputs, blocks.size)
        zeros = (shape[0], ceil_div(count * blocks.bits, 8))
        return (
            self.inputs * blocks.bits <= 8 * shape[1] <= count * blocks.size * blocks.bits
            and blocks.scales.shape == (shape[0], count)
            and (
                isinstance(blocks.zeros, int) or (blocks.zeros.dtype, blocks.zeros.shape) == ("uint8", zeros)
            )
        )

    def load(self, files: Files) -> Rows:
        if self.transposed:
            return Rows(files.map(self.values).T[self.first : self.end])
        return self.rows_from(lambda stored: files.read(stored.rows(self.first, self.end)))

    def rows_from(self, read: Callable[[TensorRef], Array]) -> Rows:
        """`read` gives the same rows of each of its tensors."""
        values = read(self.values)
        if (blocks := self.blocks) is None:
            return Rows(values)
        scales = read(blocks.scales).astype(np.float32, copy=False)
        if isinstance(blocks.zeros, int):
            zeros: Array = np.full(scales.shape, blocks.zeros, np.uint8)
        else:
            zeros = _unpacked(read(blocks.zeros), blocks.bits)[:, : scales.shape[1]]
        if blocks.signed:  # flipping the sign bit adds the same to a code and to its zero
            values = values ^ (0x88 if blocks.bits == 4 else 0x80)
            zeros = zeros ^ (1 << blocks.bits - 1)
        return Rows(values, scales, zeros)

    def dense(self, files: Files) -> Array:
        """float64 (outputs, inputs)."""
        return self.dequantized(self.load(files), np.float64)

    def dequantized(self, rows: Rows, dtype: type[np.floating]) -> Array:
        """(rows, inputs)."""
        values, scales, zeros = rows
        if scales is None or zeros is None:
            return values.astype(dtype)
        size = min(self.format.block, self.inputs)
        weights = _unpacked(values, self.format.bits)[:, : self.inputs].astype(dtype)
        weights -= zeros.repeat(size, axis=1)[:, : self.inputs]
        weights *= scales.repeat(size, axis=1)[:, : self.inputs]
        return weights


class Constants:
    """Collects what a program needs beyond the model's files. Equal arrays are kept once."""

    def __init__(self, data: bytes = b"") -> None:
        self.data = bytearray(data + bytes(-len(data) % 4))
        self._known: dict[tuple[object, ...], TensorRef] = {}

    def add(self, array: Array) -> TensorRef:
        content = array.tobytes()
        key = (array.dtype, array.shape, hashlib.sha256(content).digest())
        if key not in self._known:
            self._known[key] = TensorRef("", len(self.data), array.dtype.name, array.shape)  # type: ignore[arg-type]
            self.data += content + bytes(-len(content) % 4)
        return self._known[key]

    def get(self, stored: TensorRef) -> Array:
        return Files(Path(), self.data).read(stored).copy()


@functools.lru_cache
def _path(folder: Path, file: str) -> Path:
    """Loading reads hundreds of chunks, and joining paths would be a tenth of its time."""
    return folder / file


def _require_within(stored: TensorRef, size: int) -> None:
    if min(stored.offset, *stored.shape, 0) < 0 or stored.offset + stored.nbytes > size:
        raise ValueError(
            f"it has {size} bytes, and a tensor {stored.shape} is said to start at {stored.offset}"
        )


def _unpacked(codes: Array, bits: int) -> Array:
    if bits == 8:
        return codes
    wide = codes.astype("<u2", order="C")
    return np.asarray((wide | wide << 4) & 0x0F0F, "<u2").view(np.uint8)
