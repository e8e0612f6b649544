"""Even out the columns of matrices, and undo that in the norm or matrix that produces their input.

Training leaves small weights on the channels whose activations are large. Quantizing in blocks loses the
former, and the latter drown their neighbours: moving a factor across helps both.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from edgeattn_models.tensor import Floats, Tensor


class Balance:
    """Tensors are read only when the graph is saved, and by then every reader is known."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._readers: list[Tensor] = []

    def reader(self, matrix: Tensor) -> Tensor:
        self._readers.append(matrix)
        return matrix.map(lambda rows: rows * self._factors) if self._enabled else matrix

    def producer(self, tensor: Tensor) -> Tensor:
        return tensor.divide_rows(lambda: self._factors) if self._enabled else tensor

    @cached_property
    def _factors(self) -> Floats:
        energy = np.zeros(self._readers[0].shape[1])
        for rows in (rows for matrix in self._readers for rows in matrix.rows()):
            squares = np.square(rows)
            energy += (1 / (squares.sum(axis=1) + np.float32(1e-20))) @ squares  # each row counts the same
        relative = np.maximum(energy / (energy.mean() or 1), 1e-3)
        return np.asarray(relative**-0.5, np.float32)


class Balanced(NamedTuple):
    """A value whose channels have been divided by a balance's factors, so that only matmuls may read it."""

    name: str
    balance: Balance
