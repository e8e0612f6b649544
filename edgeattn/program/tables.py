"""Large tables stay on disk. A step reads its tokens' rows, and gives those to the backend as an Input.

That suits an input embedding that is not tied to the head, and Gemma 4's embeddings for each layer, which
are half of its file. Rows are read, not mapped: mapped ones would stay resident, and a file that shrinks
would end the process.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from edgeattn.errors import BadInput, memory_errors
from edgeattn.op.spec import Array
from edgeattn.program.given import checked_indices, given_to
from edgeattn.program.ops import Gather, Input, MatMul, Program, require_weights
from edgeattn.program.weights import Files, Matrix, TensorRef

ON_DISK_FROM = 16 * 2**20
"""Bytes of a table's values."""

_CHUNK_FLOATS = 2**16  # dequantized at a time


class DiskTables:
    def __init__(self, program: Program, files: Files) -> None:
        ops = [op for routine in program.routines for op in routine.ops.values()]
        held = {each.values for op in ops if isinstance(op, MatMul) for each in op.matrices}
        self._gathers: list[dict[str, tuple[Gather, list[Matrix]]]] = []
        """For each routine, by the name of the Input that stands in."""
        routines = []
        for routine in program.routines:
            gathers, kept = {}, dict(routine.ops)
            for name, op in routine.ops.items():
                if isinstance(op, Gather) and (tables := _tables_on_disk(op, held)):
                    require_weights([op], files)
                    kept[name] = given = Input(f"the rows of {name}", tables[0].inputs)
                    gathers[given.name] = op, tables
            self._gathers.append(gathers)
            routines.append(replace(routine, ops=kept))
        self.program = Program(tuple(routines))
        """For the backend."""

        self._files = files if any(self._gathers) else files._replace(constants=b"")
        matrices = (x for gathers in self._gathers for _, tables in gathers.values() for x in tables)
        self._open: dict[str, tuple[int, tuple[int, int]]] = {}
        """Each file's descriptor, and the version that it had. It outlives a deletion or a replacement."""
        with ExitStack() as stack:
            for file in {each.file for matrix in matrices for each in matrix.tensors} - {""}:
                with files.errors(file):
                    descriptor = stack.enter_context((files.folder / file).open("rb", buffering=0)).fileno()
                    self._open[file] = descriptor, _version(descriptor)
            self._closing = stack.pop_all()

    def with_rows(self, routine: int, host: Mapping[str, Array]) -> Mapping[str, Array]:
        """`host`, and the Inputs that stand in for Gathers."""
        if not (gathers := self._gathers[routine]):
            return host
        with memory_errors():
            rows = {name: self._gather(op, tables, host) for name, (op, tables) in gathers.items()}
        for file, (descriptor, version) in self._open.items():
            if _version(descriptor) != version:
                raise BadInput(
                    f"{self._files.folder / file} has changed, and the model reads embeddings from it: "
                    "load the model again"
                )
        return {**host, **rows}

    def close(self) -> None:
        self._open = {}
        self._closing.close()

    def _gather(self, op: Gather, tables: list[Matrix], host: Mapping[str, Array]) -> Array:
        indices = np.array(checked_indices(given_to(op, host), sum(x.outputs for x in tables)), np.int64)
        out = np.empty((len(indices), tables[0].inputs), np.float32)
        step = 1 + _CHUNK_FLOATS // out.shape[1]
        for table in tables:
            (own,) = np.nonzero((indices >= 0) & (indices < table.outputs))
            for first in range(0, len(own), step):
                some = own[first : first + step]
                out[some] = self._rows(table, (indices[some] + table.first).tolist())
            indices -= table.outputs
        return out

    def _rows(self, table: Matrix, rows: list[int]) -> Array:
        return table.dequantized(table.rows_from(lambda stored: self._read(stored, rows)), np.float32)

    def _read(self, stored: TensorRef, rows: list[int]) -> Array:
        if not stored.file:
            return self._files.read(stored)[rows]
        if stored.file not in self._open:
            raise BadInput("the model is closed: load it again")
        descriptor, size = self._open[stored.file][0], stored.nbytes // stored.shape[0]
        with self._files.errors(stored.file):
            data = b"".join([os.pread(descriptor, size, stored.offset + row * size) for row in rows])
            if len(data) < len(rows) * size:
                raise ValueError("it has become shorter since the model was loaded")
        return np.frombuffer(data, stored.dtype).reshape(len(rows), -1)


def _tables_on_disk(op: Gather, held: set[TensorRef]) -> list[Matrix]:
    """All its sources, or none. `held` has what some matmul needs in memory anyway."""
    tables = [
        each
        for each in op.sources
        if isinstance(each, Matrix) and each.values.file and each.values not in held and not each.transposed
    ]
    sound = all(each.fits() and each.inputs == tables[0].inputs for each in tables)
    large = sum(each.outputs * each.inputs * each.format.bits // 8 for each in tables) >= ON_DISK_FROM
    return tables if sound and large and len(tables) == len(op.sources) else []


def _version(descriptor: int) -> tuple[int, int]:
    """Not the ctime, which a deletion changes too."""
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
