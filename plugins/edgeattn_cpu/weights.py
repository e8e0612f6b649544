"""A program's weights in one block of our own memory. Each is read once, and packed for the kernels."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof
from functools import partial
from typing import TypeAlias

import numpy as np

from edgeattn.op import Array
from edgeattn.op.rounding import round_up
from edgeattn.plugin import Allocator, native
from edgeattn.plugin.memory import ALIGNMENT
from edgeattn.program.ops import Gather, MatMul, Op, matrices, vectors
from edgeattn.program.weights import Files, Matrix, TensorRef
from edgeattn_cpu import packing
from edgeattn_cpu.library import Isa
from edgeattn_cpu.packing import PackedMatrix
from edgeattn_cpu.scratch import Scratch

_MOST_THREADS = 4  # each holds a chunk or two of a file, and more would only wait for the GIL

_Use: TypeAlias = tuple[Matrix, bool]
"""A matrix, and whether it meets int8 activations."""


class PackedWeights:
    def __init__(self, isa: Isa, ops: Sequence[Op], files: Files, allocator: Allocator, threads: int) -> None:
        self._isa, self._memory = isa, Scratch(allocator)
        self._packed: dict[_Use, PackedMatrix] = {}
        self._vectors: dict[TensorRef, int] = {}
        try:
            self._load(ops, files, min(threads, _MOST_THREADS))
        except BaseException:
            self.close()
            raise

    def streamed_nbytes(self, ops: Sequence[Op]) -> int:
        """What these ops read whole, which a table is not."""
        uses = (self._use(op, each) for op in ops if isinstance(op, MatMul) for each in op.matrices)
        return sum(self._packed[use].nbytes for use in uses)

    def matrix(self, op: Op, matrix: Matrix) -> int:
        """The address of its `cpu_matrix`."""
        return addressof(self._packed[self._use(op, matrix)])

    def vector(self, stored: TensorRef | None) -> int | None:
        return None if stored is None else self._vectors[stored]

    def close(self) -> None:
        self._memory.release()

    def _use(self, op: Op, matrix: Matrix) -> _Use:
        """A table that is tied to a head shares the head's copy."""
        if isinstance(op, MatMul):
            return matrix, op.quantizes_activations and matrix.blocks is not None
        return matrix, (matrix, True) in self._packed

    def _load(self, ops: Sequence[Op], files: Files, threads: int) -> None:
        fills: list[tuple[int, Callable[[Array], None]]] = []
        for op in sorted(ops, key=lambda op: isinstance(op, Gather)):
            for stored in vectors(op):
                if stored not in self._vectors:
                    self._vectors[stored] = 0
                    fills.append((stored.nbytes, partial(self._copy, files, stored)))
            for matrix in matrices(op):
                if (use := self._use(op, matrix)) not in self._packed:
                    packed = packing.describe(self._isa, matrix, files, int8_activations=use[1])
                    self._packed[use] = packed
                    fills.append((packed.nbytes, partial(packing.pack, self._isa, matrix, files, packed)))

        self._memory.reserve(sum(round_up(nbytes, ALIGNMENT) for nbytes, _ in fills))
        jobs, at = [], 0
        for nbytes, fill in fills:
            assert self._memory.block is not None
            jobs.append((fill, self._memory.block.data[at : at + nbytes]))
            at += round_up(nbytes, ALIGNMENT)
        jobs.sort(key=lambda job: -len(job[1]))  # so that no thread is left alone with the head
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda job: job[0](job[1]), jobs))

    def _copy(self, files: Files, stored: TensorRef, into: Array) -> None:
        into.view(np.float32)[:] = files.read(stored).ravel()
        self._vectors[stored] = native.address(into)
