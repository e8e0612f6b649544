"""A small program with known answers, on which the self-test and the tuner try a choice of kernels."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.errors import Unsupported
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model.commands import Kernels
from edgeattn.gpu.model.executable import GpuExecutable
from edgeattn.gpu.model.packing import STEP
from edgeattn.gpu.model.tiling import MatMulKind, Tile
from edgeattn.gpu.tiling import Role
from edgeattn.gpu.trial import least_seconds
from edgeattn.op import Array
from edgeattn.op.rounding import ceil_div, round_up
from edgeattn.plugin import HostAllocator
from edgeattn.program.interpreter import interpret
from edgeattn.program.ops import (
    FUNCTIONS,
    Activation,
    Elementwise,
    Gather,
    Input,
    Join,
    MatMul,
    Norm,
    Op,
    Output,
    Program,
    Routine,
    operands,
)
from edgeattn.program.weights import Blocks, Constants, Files, Matrix, TensorRef

_LIMIT = 1e-4
_ROUNDED_LIMIT = 3e-2  # int8 activations cost a third of this
_EXTREMES = np.array([1e9, 1e-9], np.float32)


class ProgramTrial:
    def __init__(self, gpu: Gpu, kind: MatMulKind, tiles: Mapping[Role, Tile]) -> None:
        self._gpu, self._kind = gpu, kind
        self._kernels = Kernels(gpu, {kind: tiles})
        self._rounds = any(tile.arithmetic != "float32" for tile in tiles.values()) and kind.rounds
        self._random = np.random.default_rng(0)
        self._constants = Constants()

    def check(self, wide: int = 2100, counts: Sequence[int] = (1, 67)) -> None:
        """Every op with every option, on uneven sizes. Raises Unsupported for a wrong result."""
        size, wide, block = (96, round_up(wide, STEP), 64) if self._kind.regular else (70, wide | 1, 16)
        table, silu, vector = self.matrix(45, size), Activation("silu"), self._vector
        gate = (self.matrix(wide, size), self.matrix(wide, size))
        down = (self.matrix(30, wide, block), self.matrix(size - 30, wide, 128))
        ops: dict[str, Op] = {
            "input": Input("x", size),
            "extremes": Input("extremes", size),
            "table": Gather((table, "input"), "indices"),
            "gate": self._matmul("table", gate, 1e-5, vector(size), vector(2 * wide), silu, gated=True),
            "matmul": self._matmul("gate", down, residual="table"),
            "norm": Norm("matmul", size, size, 1e-5, True, vector(size), vector(size), residual="table"),
            "heads": Norm("norm", 20, 40, 1e-6, False),
            "join": Join((("heads", 5, size), ("table", 0, 5))),
            "head": self._matmul("join", (table,), bias=vector(45), activation=Activation("tanh", 0.5, 2.0)),
            "beyond float16": self._matmul("extremes", (table,)),
        }
        for name in FUNCTIONS:
            ops[name] = Elementwise("join", Activation(name, 3.0, 0.5), "norm", vector(size), vector(size))
        with closing(self.compiled(ops, list(ops))) as executable:
            for rows in counts:
                host = {
                    "x": self._normal(3, size),
                    "extremes": self._normal(rows, size) * np.resize(_EXTREMES, (rows, 1)),
                    "indices": self._random.integers(0, 48, rows) * (rows > 1),
                }
                results = executable.run(0, host, [])
                for name, op in ops.items():
                    self._compare(name, op, results, host)

    def _compare(self, name: str, op: Op, results: Mapping[str, Array], host: Mapping[str, Array]) -> None:
        """Row by row, and on the device's own operands, so that errors do not add up."""
        given = {each: Input(each, results[each].shape[1]) for each in operands(op)}
        right = interpret({**given, name: op}, self._files, {**results, **host})[name]
        error = np.max(np.linalg.norm(results[name] - right, axis=1) / np.linalg.norm(right, axis=1))
        limit = _ROUNDED_LIMIT if self._rounds and isinstance(op, MatMul) else _LIMIT
        if not error <= limit:
            raise Unsupported(
                f"{name} of {len(right)} rows with {self._kind.bits}-bit weights is wrong by {error:.2g}, "
                f"where {limit:g} is allowed"
            )

    def seconds(self, role: Role) -> float:
        """Of some layers' matmuls, at a size where they outweigh their launch."""
        small = self._gpu.description.software
        hidden, layers, rows = (512, 1, 32) if small else (1024, 4, 128)
        ops: dict[str, Op] = {"down0": Input("x", hidden)}
        hidden += 0 if self._kind.regular else 4
        for layer in range(layers):
            x, gate = f"down{layer}", (self.matrix(3 * hidden, hidden), self.matrix(3 * hidden, hidden))
            ops[f"gate{layer}"] = self._matmul(
                x, gate, 1e-5, self._vector(hidden), activation=Activation("silu"), gated=True
            )
            ops[f"down{layer + 1}"] = self._matmul(
                f"gate{layer}", (self.matrix(hidden, 3 * hidden),), residual=x
            )
        host = {"x": self._normal(1 if role == "decode" else rows, hidden)}
        with closing(self.compiled(ops, list(ops)[-1:])) as executable:
            return least_seconds(lambda: executable.run(0, host, []))

    def compiled(self, ops: dict[str, Op], outputs: list[str]) -> GpuExecutable:
        routine = Routine(
            ops, {name: Output(name, "float32", None) for name in outputs}, TensorRef("", 0, "uint8", (0,))
        )
        allocators = (HostAllocator(), HostAllocator())
        return GpuExecutable(self._gpu, self._kernels, Program((routine,)), self._files, [], allocators)

    def _matmul(self, *fields: Any, **named: Any) -> MatMul:
        return replace(MatMul(*fields, **named), quantizes_activations=self._kind.rounds)

    def matrix(self, outputs: int, inputs: int, block: int = 32) -> Matrix:
        bits, add, size = self._kind.bits, self._constants.add, inputs**-0.5
        if bits > 8:
            return Matrix(
                add((size * self._normal(outputs, inputs)).astype(f"float{bits}")), inputs, 0, outputs
            )
        count = ceil_div(inputs, block)
        codes, zeros = (
            add(self._random.integers(0, 256, (outputs, ceil_div(n * bits, 8)), np.uint8))
            for n in (count * block, count)
        )
        scales = add(size * 2 ** (1 - bits) * self._normal(outputs, count))
        return Matrix(codes, inputs, 0, outputs, blocks=Blocks(bits, block, scales, zeros))

    @property
    def _files(self) -> Files:
        return Files(Path(), bytes(self._constants.data))

    def _vector(self, size: int) -> TensorRef:
        return self._constants.add(self._normal(size))

    def _normal(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, np.float32)
