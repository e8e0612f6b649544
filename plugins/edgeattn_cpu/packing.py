"""Pack a matrix's weights in the order that the matmul kernels read. `kernels/matmul.h` draws the layout."""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, Structure, c_bool, c_int64, c_void_p

import numpy as np

from edgeattn.op.rounding import ceil_div
from edgeattn.op.spec import Array
from edgeattn.plugin.memory import ALIGNMENT
from edgeattn.program.weights import Files, Matrix
from edgeattn_cpu.library import Isa, load

PANEL = 16
CHUNK_BYTES = 1 << 20
"""How much of a file is resident while it is packed."""


class PackedMatrix(Structure):
    """`cpu_matrix`."""

    _fields_ = (
        *((name, c_int64) for name in ("inputs", "outputs", "bits", "block")),
        *((name, c_int64) for name in ("scale_bytes", "has_zeros", "int8_activations")),
        ("data", c_void_p),
    )

    @property
    def nbytes(self) -> int:
        """A multiple of `ALIGNMENT`."""
        return int(kernels().cpu_packed_bytes(self))

    def prepared_bytes(self, rows: int) -> int:
        return int(kernels().cpu_prepared_bytes(self, rows))


class _Weights(Structure):
    _fields_ = (("values", c_void_p), ("stride", c_int64), ("scales", c_void_p), ("zeros", c_void_p))


@functools.cache
def kernels() -> ctypes.CDLL:
    """The library, with the functions of `kernels/matmul.c` declared."""
    library, isa, matrix = load(), POINTER(Isa), POINTER(PackedMatrix)
    signatures: dict[str, tuple[type | None, ...]] = {
        "cpu_packed_bytes": (c_int64, matrix),
        "cpu_prepared_bytes": (c_int64, matrix, c_int64),
        "cpu_streams": (c_int64, isa),
        "cpu_fit_float16": (c_bool, isa, c_void_p, c_int64),
        "cpu_pack": (None, isa, matrix, POINTER(_Weights), c_int64, c_int64),
        "cpu_dequantize": (None, isa, matrix, c_int64, c_void_p),
        "cpu_prepare": (None, isa, matrix, c_void_p, c_int64, c_void_p),
        "cpu_multiply": (None, isa, matrix, c_void_p, *[c_int64] * 4, c_void_p, c_int64),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, result
    return library


def describe(isa: Isa, matrix: Matrix, files: Files, *, int8_activations: bool) -> PackedMatrix:
    """The packed form of a matrix that `fits`, still without data. Float weights keep float activations."""
    bits, block = matrix.format
    if (blocks := matrix.blocks) is None:
        return PackedMatrix(matrix.inputs, matrix.outputs, bits)
    halves = blocks.scales.dtype == "float16" or all(
        _fit_float16(isa, files.read(blocks.scales.rows(part.first, part.end)))
        for part in _chunks(matrix, blocks.scales.nbytes // blocks.scales.shape[0])
    )
    has_zeros = blocks.zeros != (0 if blocks.signed else 1 << bits - 1)
    block = min(block, max(16, 1 << (matrix.inputs - 1).bit_length()))  # a whole row may say any larger size
    return PackedMatrix(
        matrix.inputs, matrix.outputs, bits, block, 2 if halves else 4, has_zeros, int8_activations
    )


def pack(isa: Isa, matrix: Matrix, files: Files, packed: PackedMatrix, into: Array) -> None:
    """Fills `into`, uint8 (packed.nbytes,) and aligned, and points `packed` at it. The caller keeps it."""
    if into.nbytes < packed.nbytes or into.ctypes.data % ALIGNMENT or not into.flags.c_contiguous:
        raise ValueError(f"a packed matrix needs {packed.nbytes} adjacent bytes, aligned to {ALIGNMENT}")
    packed.data = into.ctypes.data
    if matrix.transposed:
        _pack_transposed(isa, files, matrix, into[: packed.nbytes])
        return
    for part in _chunks(matrix, packed.nbytes // matrix.outputs):
        values, *others = (each if each is None else np.ascontiguousarray(each) for each in part.load(files))
        assert values is not None
        addresses = (each if each is None else each.ctypes.data for each in others)
        weights = _Weights(values.ctypes.data, values.nbytes // len(values), *addresses)
        kernels().cpu_pack(isa, packed, weights, part.first - matrix.first, part.end - matrix.first)


def aligned_bytes(count: int) -> Array:
    memory = np.empty(count + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:count]


def _pack_transposed(isa: Isa, files: Files, matrix: Matrix, into: Array) -> None:
    """Floats that are stored as (inputs, outputs) are read in that order too, and only cut into panels."""
    stored, count = matrix.values, ceil_div(matrix.outputs, PANEL)
    padded = into.view(stored.dtype).reshape(count, -1, PANEL)
    panels, padded[:, matrix.inputs :] = padded[:, : matrix.inputs], 0
    order = np.argsort(np.arange(count) % kernels().cpu_streams(isa), kind="stable")
    step = ceil_div(CHUNK_BYTES * matrix.inputs, stored.nbytes)
    for first in range(0, matrix.inputs, step):
        rows = files.read(stored.rows(first, min(first + step, matrix.inputs)))[:, matrix.first : matrix.end]
        if padding := -matrix.outputs % PANEL:
            rows = np.pad(rows, [(0, 0), (0, padding)])
        panels[:, first : first + step] = rows.reshape(len(rows), count, PANEL).swapaxes(0, 1)[order]


def _chunks(matrix: Matrix, bytes_an_output: int) -> Iterator[Matrix]:
    """Whole panels."""
    step = max(1, CHUNK_BYTES // (bytes_an_output * PANEL)) * PANEL
    for first in range(0, matrix.outputs, step):
        yield matrix.part(first, min(first + step, matrix.outputs))


def _fit_float16(isa: Isa, scales: Array) -> bool:
    scales = np.require(scales, np.float32, ("C", "A"))
    return bool(kernels().cpu_fit_float16(isa, scales.ctypes.data, scales.size))
