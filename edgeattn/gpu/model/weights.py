"""A program's weights on the device. They stream from their files into a few large buffers, each once."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from edgeattn.errors import OutOfMemory
from edgeattn.gpu.device import Buffer
from edgeattn.gpu.memory import Memory
from edgeattn.gpu.model.packing import PAIR, PANEL, STEP, Stack
from edgeattn.op import Array
from edgeattn.op.rounding import ceil_div, round_up
from edgeattn.plugin.memory import format_bytes
from edgeattn.program.ops import Elementwise, MatMul, Norm, Op, matrices
from edgeattn.program.weights import Files, Matrix, TensorRef

_BUFFER_BYTES = 2**28  # a driver finds room for these more easily than for gigabytes in one piece
_STREAM_BYTES = 2**21
_START = 16  # so that a place of 0 can mean none

_Content: TypeAlias = Callable[[], Iterable[tuple[int, Array]]]
"""Arrays, each with the byte at which it goes."""


class Piece(NamedTuple):
    """Some columns of a matmul, which one dispatch can reach. Places are in words of 4 bytes."""

    stack: Stack
    buffer: int
    first: int
    """Among all the matmul's columns."""
    columns: int
    chunks_at: int
    scales_at: int
    gain_at: int
    bias_at: int

    @property
    def pairs(self) -> int:
        """Of outputs, with the padding."""
        return PANEL * ceil_div(self.columns, self.stack.pair_columns)


class Vectors(NamedTuple):
    buffer: int
    gain_at: int
    bias_at: int


class GpuWeights:
    def __init__(self, memory: Memory, ops: Iterable[Op], files: Files) -> None:
        self._files = files
        self._limit = min(memory.buffer_bytes, _BUFFER_BYTES)
        self._sizes = [_START]
        self._contents: list[tuple[int, _Content]] = []
        self._matmuls: dict[tuple[object, ...], list[Piece]] = {}
        self._tables: dict[Matrix, list[Piece]] = {}
        self._vectors: dict[tuple[TensorRef | None, ...], Vectors] = {}
        # Matmuls come first, so that a table finds the head that it is tied to.
        for op in sorted(ops, key=lambda op: not isinstance(op, MatMul)):
            if isinstance(op, MatMul):
                self.matmul(op)
            elif isinstance(op, Norm | Elementwise):
                self.vectors(op)
            else:
                for matrix in matrices(op):
                    self.table(matrix)
        self.nbytes = sum(self._sizes)
        self.buffers = self._upload(memory)
        del self._files  # of a model that came as bytes, its constants hold every weight

    def matmul(self, op: MatMul) -> list[Piece]:
        key = (op.matrices, op.gated, op.gain, op.bias)
        if key not in self._matmuls:
            self._matmuls[key] = pieces = list(self._place(op))
            if len(op.matrices) == 1:
                self._tables[op.matrices[0]] = pieces
        return self._matmuls[key]

    def table(self, matrix: Matrix) -> list[Piece]:
        return self._tables.get(matrix) or self.matmul(MatMul("", (matrix,)))

    def vectors(self, op: Norm | Elementwise) -> Vectors:
        key = (op.gain, op.bias)
        if key not in self._vectors:
            buffer = self._room(sum(each.nbytes + 16 for each in key if each))
            places = (self._add(self._files.read(each) if each else None) for each in key)
            self._vectors[key] = Vectors(buffer, *places)
        return self._vectors[key]

    def _place(self, op: MatMul) -> Iterator[Piece]:
        inputs, start = op.matrices[0].inputs, 0
        gain = np.pad(self._files.read(op.gain), (0, -inputs % STEP)) if op.gain else None
        for _, alike in itertools.groupby(op.matrices, lambda each: each.format):
            stack = Stack(tuple(alike), op.gated)
            pair, besides = sum(stack.pair_bytes) + 4 * PAIR, _START + 4 * round_up(inputs, STEP)
            most = max((self._limit - besides) // pair, 1) * stack.pair_columns
            for first in range(0, stack.columns, most):
                end = min(first + most, stack.columns)
                pairs = ceil_div(end - first, stack.pair_columns)
                buffer, bias = self._room(pairs * pair + besides - _START), None
                if op.bias:
                    halves = self._files.read(op.bias).reshape(1 + op.gated, -1)
                    bias = stack.arrange(list(halves[:, start + first : start + end]))
                places = [self._take(pairs * nbytes) for nbytes in stack.pair_bytes]
                self._contents.append((buffer, partial(self._streamed, stack, first, end, places)))
                words = (places[0] // 4, places[1] // 4, self._add(gain), self._add(bias))
                yield Piece(stack, buffer, start + first, end - first, *words)
            start += stack.columns

    def _streamed(self, stack: Stack, first: int, end: int, places: list[int]) -> Iterator[tuple[int, Array]]:
        count = max(_STREAM_BYTES // sum(stack.pair_bytes), 1) * stack.pair_columns
        for start in range(first, end, count):
            pairs = (start - first) // stack.pair_columns
            packed = stack.pack(self._files, start, min(start + count, end))
            for at, nbytes, content in zip(places, stack.pair_bytes, packed, strict=True):
                yield at + pairs * nbytes, content

    def _room(self, nbytes: int) -> int:
        """The buffer in which the next `nbytes` will lie."""
        if self._sizes[-1] > _START and self._sizes[-1] + nbytes > self._limit:
            self._sizes.append(_START)
        return len(self._sizes) - 1

    def _take(self, nbytes: int) -> int:
        at = self._sizes[-1]
        self._sizes[-1] += round_up(nbytes, 16)
        return at

    def _add(self, vector: Array | None) -> int:
        if vector is None:
            return 0
        at = self._take(vector.nbytes)
        self._contents.append((len(self._sizes) - 1, lambda: [(at, vector.view(np.uint8))]))
        return at // 4

    def _upload(self, memory: Memory) -> list[Buffer]:
        device = memory.gpu.description
        try:
            if self.nbytes > device.memory_bytes:  # some drivers would take it, and end the process later
                raise OutOfMemory(f"it has {format_bytes(device.memory_bytes)}")
            buffers = [memory.allocate(size) for size in self._sizes]
            while self._contents:
                buffer, content = self._contents.pop()
                for at, data in content():
                    if len(data):
                        with memory.mapped(buffers[buffer], at, len(data), write=True) as view:
                            view[...] = data
        except MemoryError as error:
            raise OutOfMemory(
                f"the model's weights need {format_bytes(self.nbytes)} on {device.name} "
                f"({str(error).partition(': ')[0]}): use fewer bits a weight, another backend, "
                "or EDGEATTN_GPU_OFFLOAD=attention"
            ) from error
        return buffers
