"""A small program with known answers, on which the self-test and the tuner try a choice of kernels."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from edgeattn.errors import Unsupported
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model.commands import Kernels
from edgeattn.gpu.model.executable import GpuExecutable
from edgeattn.gpu.model.tiling import Tile
from edgeattn.gpu.tiling import Role
from edgeattn.gpu.trial import least_seconds
from edgeattn.op import Array
from edgeattn.op.rounding import ceil_div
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
)
from edgeattn.program.weights import Blocks, Constants, Files, Matrix, TensorRef

_LIMIT = 1e-4


class ProgramTrial:
    def __init__(self, gpu: Gpu, bits: int, tiles: Mapping[Role, Tile]) -> None:
        self._gpu, self._bits = gpu, bits
        self._kernels = Kernels(gpu, {bits: tiles})
        self._random = np.random.default_rng(0)
        self._constants = Constants()

    def check(self, wide: int = 2100, counts: Sequence[int] = (1, 19)) -> None:
        """Every op with every option, on uneven sizes. Raises Unsupported for a wrong result."""
        table, silu = self.matrix(45, 70), Activation("silu")
        gate = (self.matrix(wide, 70), self.matrix(wide, 70))
        ops: dict[str, Op] = {
            "input": Input("x", 70),
            "table": Gather((table, "input"), "indices"),
            "gate": MatMul("table", gate, 1e-5, self._vector(70), self._vector(2 * wide), silu, gated=True),
            "matmul": MatMul(
                "gate", (self.matrix(30, wide, 16), self.matrix(40, wide, 128)), residual="table"
            ),
            "norm": Norm("matmul", 70, 70, 1e-5, True, self._vector(70), self._vector(70), residual="table"),
            "heads": Norm("norm", 20, 40, 1e-6, False),
            "join": Join((("heads", 5, 70), ("table", 0, 5))),
            "head": MatMul("join", (table,), bias=self._vector(45), activation=Activation("tanh", 0.5, 2.0)),
        }
        for name in FUNCTIONS:
            ops[name] = Elementwise(
                "join", Activation(name, 3.0, 0.5), "norm", self._vector(70), self._vector(70)
            )
        with closing(self.compiled(ops, list(ops))) as executable:
            for rows in counts:
                host = {"x": self._normal(3, 70), "indices": self._random.integers(0, 48, rows) * (rows > 1)}
                results = executable.run(0, host, [])
                for name, right in interpret(ops, self._files, host).items():
                    error = np.linalg.norm(results[name] - right) / np.linalg.norm(right)
                    if not error <= _LIMIT:
                        raise Unsupported(
                            f"{name} of {rows} rows with {self._bits}-bit weights is wrong by {error:.2g}, "
                            f"where {_LIMIT:g} is allowed"
                        )

    def seconds(self, role: Role) -> float:
        """Of some layers' matmuls, at a size where they outweigh their launch."""
        small = self._gpu.description.software
        hidden, layers, rows = (512, 1, 32) if small else (1024, 4, 128)
        ops: dict[str, Op] = {"down0": Input("x", hidden)}
        for layer in range(layers):
            x, gate = f"down{layer}", (self.matrix(3 * hidden, hidden), self.matrix(3 * hidden, hidden))
            ops[f"gate{layer}"] = MatMul(
                x, gate, 1e-5, self._vector(hidden), activation=Activation("silu"), gated=True
            )
            ops[f"down{layer + 1}"] = MatMul(f"gate{layer}", (self.matrix(hidden, 3 * hidden),), residual=x)
        host = {"x": self._normal(1 if role == "decode" else rows, hidden)}
        with closing(self.compiled(ops, list(ops)[-1:])) as executable:
            return least_seconds(lambda: executable.run(0, host, []))

    def compiled(self, ops: dict[str, Op], outputs: list[str]) -> GpuExecutable:
        routine = Routine(
            ops, {name: Output(name, "float32", None) for name in outputs}, TensorRef("", 0, "uint8", (0,))
        )
        allocators = (HostAllocator(), HostAllocator())
        return GpuExecutable(self._gpu, self._kernels, Program((routine,)), self._files, [], allocators)

    def matrix(self, outputs: int, inputs: int, block: int = 32) -> Matrix:
        bits, add, size = self._bits, self._constants.add, inputs**-0.5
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
