"""Matrices of random numbers in a file, in the converter's formats."""

from typing import BinaryIO

import numpy as np

from edgeattn.op import Array
from edgeattn.program.weights import Blocks, Matrix, TensorRef

FILE = "weights.bin"

_BLOCK = 32
_PATTERN = 2**18 + 1  # numbers that are written over and over. It is odd, so that rows do not repeat soon.
_DEVIATION = 0.02
_ALIGNMENT = 64


class RandomWeights:
    def __init__(self, stream: BinaryIO, weights: str) -> None:
        """`weights` is one of the converter's."""
        self._stream, self._weights = stream, weights
        rng = np.random.default_rng(0)
        self._codes = rng.integers(256, size=_PATTERN, dtype=np.uint8)
        self._normal = rng.standard_normal(_PATTERN, np.float32) * _DEVIATION

    def matrix(self, inputs: int, outputs: int, *, precise: bool = False, blank: bool = False) -> Matrix:
        """A `precise` one has at least 8 bits. A `blank` one is a hole in the file, which reads as zeros."""
        if self._weights.startswith("float"):
            values = self._tensor(self._normal.astype(self._weights), (outputs, inputs), blank)
            return Matrix(values, inputs, 0, outputs)
        bits = 8 if precise else int(self._weights.removeprefix("int"))
        codes = self._tensor(self._codes, (outputs, inputs * bits // 8), blank)
        # Uniform codes deviate by 0.29 of their range, and scales of either sign keep the mean at 0.
        scales = self._tensor(self._normal / np.float32(0.29 * 2**bits), (outputs, inputs // _BLOCK), blank)
        return Matrix(codes, inputs, 0, outputs, blocks=Blocks(bits, _BLOCK, scales, 2 ** (bits - 1)))

    def _tensor(self, pattern: Array, shape: tuple[int, int], blank: bool) -> TensorRef:
        start = self._stream.tell()
        stored = TensorRef(FILE, start, pattern.dtype.name, shape)  # type: ignore[arg-type]
        for done in () if blank else range(0, shape[0] * shape[1], _PATTERN):
            self._stream.write(pattern[: shape[0] * shape[1] - done].data)
        end = start + stored.nbytes + -stored.nbytes % _ALIGNMENT
        self._stream.truncate(end)
        self._stream.seek(end)
        return stored
