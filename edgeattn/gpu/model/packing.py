"""Weights as kernels_cl/matrix.h draws them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edgeattn.op import Array
from edgeattn.op.rounding import ceil_div, round_up
from edgeattn.program.weights import Files, Format, Matrix, Rows

PANEL, STEP = 16, 32
PAIR = 2 * PANEL
"""Outputs are padded to a pair of panels, which a thread takes together."""


class Stack(NamedTuple):
    """Matrices of one format, with their outputs end to end, or if `gated` a panel of each of two in turn."""

    matrices: tuple[Matrix, ...]
    gated: bool = False

    @property
    def format(self) -> Format:
        return self.matrices[0].format

    @property
    def inputs(self) -> int:
        return self.matrices[0].inputs

    @property
    def columns(self) -> int:
        """Of the matmul."""
        return sum(each.outputs for each in self.matrices) // (1 + self.gated)

    @property
    def pair_columns(self) -> int:
        return PAIR // (1 + self.gated)

    @property
    def pair_bytes(self) -> tuple[int, int]:
        """Of a pair's chunks, and of its scales."""
        padded, (bits, block) = round_up(self.inputs, STEP), self.format
        return PAIR * padded * bits // 8, 4 * PAIR * ceil_div(padded, block) if block else 0

    def pack(self, files: Files, first: int, end: int) -> tuple[Array, Array]:
        """The chunks and the scales of these columns, as bytes. `first` starts a pair."""
        loaded = [_words(each.load(files), self) for each in self._parts(first, end)]
        chunks, scales = (self.arrange([each[which] for each in loaded]) for which in (0, 1))
        return _by_panel(chunks.view("V16")), _by_panel(scales.view("V4"))

    def arrange(self, parts: Sequence[Array]) -> Array:
        """Arrays with a row for each output of the matrices, as one in the panels' order."""
        if not self.gated:
            return _padded(np.concatenate(parts), PAIR)
        gate, up = (_padded(each, PANEL) for each in parts)
        shape = (len(gate) // PANEL, PANEL, *gate.shape[1:])
        return np.stack([gate.reshape(shape), up.reshape(shape)], axis=1).reshape(2 * len(gate), *shape[2:])

    def _parts(self, first: int, end: int) -> Iterator[Matrix]:
        start = 0
        for matrix in self.matrices:
            if start < end and first < start + matrix.outputs:
                yield matrix.part(max(first - start, 0), min(end - start, matrix.outputs))
            start += 0 if self.gated else matrix.outputs


def _words(rows: Rows, stack: Stack) -> tuple[Array, Array]:
    """The bytes of each output's chunks, and of its scales."""
    widths = [each // PAIR for each in stack.pair_bytes]
    values = np.ascontiguousarray(rows.values).view(np.uint8)
    if rows.scales is None or rows.zeros is None:
        return _fitted(values, widths[0]), values[:, :0]
    # The float nearest to the scale that ends in the zero point's bits: within 2^-16, and exact in one load.
    bits, zeros = rows.scales.view(np.uint32), rows.zeros.astype(np.uint32)
    unit, magnitude = 1 << stack.format.bits, bits & 0x7FFFFFFF
    nearest = (np.maximum(magnitude + unit // 2, zeros) - zeros) // unit * unit + zeros
    scales = np.ascontiguousarray(bits & 0x80000000 | np.where(magnitude == 0, 0, nearest), np.uint32)
    return _fitted(values, widths[0]), _fitted(scales.view(np.uint8), widths[1])


def _fitted(x: Array, width: int) -> Array:
    return x[:, :width] if x.shape[1] >= width else np.pad(x, [(0, 0), (0, width - x.shape[1])])


def _padded(x: Array, multiple: int) -> Array:
    lacking = -len(x) % multiple
    return np.pad(x, [(0, lacking)] + [(0, 0)] * (x.ndim - 1)) if lacking else x


def _by_panel(x: Array) -> Array:
    return x.reshape(len(x) // PANEL, PANEL, x.shape[1]).transpose(0, 2, 1).ravel().view(np.uint8)
