"""Each of a program's ops as dispatches. The arguments mirror the Args of each kernel."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from edgeattn.gpu.attention import SUBMIT_WORK
from edgeattn.gpu.device import Buffer, Command, Copy, Dispatch
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model.tiling import MatMulKind, Tile, kind_of, plain
from edgeattn.gpu.model.weights import GpuWeights, Piece, Vectors
from edgeattn.gpu.tiling import Role, plain_threads
from edgeattn.op.rounding import ceil_div
from edgeattn.program.ops import FUNCTIONS, Activation, Elementwise, Gather, Join, MatMul, Norm, Op

_FEW_ROWS = 3  # up to here, a pass over the weights for each beats a tile that is mostly empty


class Placed(NamedTuple):
    """An op's result."""

    width: int
    bands: Sequence[range]
    buffers: Sequence[Buffer]


class Work(NamedTuple):
    commands: Sequence[Command]
    multiplies: float = 0


class Kernels:
    """Every kernel that these kinds can need is built here, so that no length compiles anything later."""

    def __init__(self, gpu: Gpu, tiles: Mapping[MatMulKind, Mapping[Role, Tile]]) -> None:
        self.threads = threads = plain_threads(gpu.description)
        self.norm, self.elementwise = (gpu.kernel(plain(name, threads)) for name in ("norm", "elementwise"))
        every_bits = {0, *(kind.bits for kind in tiles)}
        self.gather = {bits: gpu.kernel(plain("gather", threads, bits)) for bits in every_bits}
        self.matmul = {
            (kind, role): (tile, gpu.kernel(tile.variant(kind, gpu.description)))
            for kind, by_role in tiles.items()
            for role, tile in by_role.items()
        }


class CommandWriter:
    def __init__(self, kernels: Kernels, weights: GpuWeights, placed: Mapping[str, Placed]) -> None:
        self._kernels, self._weights, self._placed = kernels, weights, placed

    def tokenwise(self, name: str, op: Op) -> Iterator[Work]:
        """For a MatMul, a Norm, an Elementwise or a Join."""
        out = self._placed[name]
        for band, (rows, y) in enumerate(zip(out.bands, out.buffers, strict=True)):
            residual = getattr(op, "residual", None)
            if residual and (start := self._placed[residual].buffers[band]) is not y:
                yield Work([Copy(start, 0, y, 0, 4 * out.width * len(rows))])
            if isinstance(op, MatMul):
                for piece in self._weights.matmul(op):
                    yield from self._matmul(op, piece, band, out)
            elif isinstance(op, Norm):
                yield Work([self._norm(op, band, out)])
            elif isinstance(op, Elementwise):
                yield Work([self._elementwise(op, band, out, 0, range(out.width))])
            elif isinstance(op, Join):
                at = 0
                for source, first, end in op.parts:
                    yield Work([self._elementwise(Elementwise(source), band, out, at, range(first, end))])
                    at += end - first

    def gather(self, name: str, op: Gather, indices: Buffer, indices_at: int) -> Iterator[Work]:
        out, start = self._placed[name], 0
        for source in op.sources:
            parts: list[tuple[int, bytes, int, tuple[Buffer, ...]]] = []
            if isinstance(source, str):
                x = self._placed[source]
                matrix = struct.pack("<4i", 0, 0, x.width, 0)
                parts = [
                    (0, matrix, len(rows), (buffer,)) for rows, buffer in zip(x.bands, x.buffers, strict=True)
                ]
            else:
                for piece in self._weights.table(source):
                    bound: tuple[Buffer, ...] = (self._weights.buffers[piece.buffer],) * 2
                    parts.append((piece.stack.format.bits, _matrix(piece), piece.columns, bound))
            for bits, matrix, count, bound in parts:
                for rows, y in zip(out.bands, out.buffers, strict=True):
                    args = matrix + struct.pack("<3i", indices_at + rows.start, start, start + count)
                    yield Work(
                        [Dispatch(self._kernels.gather[bits], (indices, *bound, y), args, (len(rows), 1, 1))]
                    )
                start += count

    def _matmul(self, op: MatMul, piece: Piece, band: int, out: Placed) -> Iterator[Work]:
        rows, weights = len(out.bands[band]), self._weights.buffers[piece.buffer]
        role: Role = "decode" if rows <= _FEW_ROWS else "prefill"
        tile, kernel = self._kernels.matmul[kind_of(piece.stack.matrices[0], op.quantizes_activations), role]
        x = self._placed[op.x].buffers[band]
        bound = (x, x, weights, weights, out.buffers[band])
        owners = tile.owners(piece.stack, piece.pairs, gain=bool(op.gain))
        epsilon = -1 if op.epsilon is None else op.epsilon
        before = _matrix(piece) + struct.pack(
            "<4if", piece.pairs, op.gated, piece.gain_at, piece.bias_at, epsilon
        )
        after = struct.pack("<i2f", *activation_args(op.activation))
        after += struct.pack("<4i", out.width, piece.first, piece.columns, bool(op.residual))
        after += struct.pack("<2i", owners, tile.threads // owners)

        each = 2 * piece.pairs * piece.stack.inputs
        most = max(SUBMIT_WORK // each // tile.rows, 1) * tile.rows
        for first in range(0, rows, most):
            end = min(first + most, rows)
            args = before + struct.pack("<2i", first, end) + after
            grid = (ceil_div(piece.pairs, owners * tile.pairs), ceil_div(end - first, tile.rows), 1)
            yield Work([Dispatch(kernel, bound, args, grid)], each * (end - first))

    def _norm(self, op: Norm, band: int, out: Placed) -> Dispatch:
        buffer, *places = self._weights.vectors(op)
        args = struct.pack(
            "<4if3i", out.width, op.size, op.columns, op.centered, op.epsilon, *places, bool(op.residual)
        )
        bound = (self._placed[op.x].buffers[band], self._weights.buffers[buffer], out.buffers[band])
        return Dispatch(
            self._kernels.norm, bound, args, (len(out.bands[band]), ceil_div(out.width, op.size), 1)
        )

    def _elementwise(self, op: Elementwise, band: int, out: Placed, at: int, columns: range) -> Dispatch:
        buffer, *places = self._weights.vectors(op) if op.gain or op.bias else Vectors(0, 0, 0)
        x, times = self._placed[op.x], self._placed[op.times or op.x]
        args = struct.pack(
            "<6i2f4i",
            *(len(columns), x.width, columns.start, out.width, at, *activation_args(op.activation)),
            *(bool(op.times), *places, bool(op.residual)),
        )
        bound = (x.buffers[band], times.buffers[band], self._weights.buffers[buffer], out.buffers[band])
        grid = (len(out.bands[band]), ceil_div(len(columns), self._kernels.threads), 1)
        return Dispatch(self._kernels.elementwise, bound, args, grid)


def _matrix(piece: Piece) -> bytes:
    shift = max(piece.stack.format.block.bit_length() - 1, 0)
    return struct.pack("<4i", piece.chunks_at // 4, piece.scales_at, piece.stack.inputs, shift)


def activation_args(activation: Activation | None) -> tuple[int, float, float]:
    activation = activation or Activation()
    return list(FUNCTIONS).index(activation.function), activation.before, activation.after
