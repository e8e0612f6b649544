"""Checks of the matmul kernels on one instruction set. As a script, it runs a sample on the fastest set."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeattn.program.weights import Blocks, Constants, Files, Matrix
from edgeattn_cpu import library, packing


@dataclass(frozen=True)
class MatmulCase:
    bits: int
    inputs: int
    outputs: int
    block: int = 32
    int8: bool = False
    zeros: bool = False
    halves: bool = True
    signed: bool = False
    transposed: bool = False

    def matrix(self, random):
        """Its first two outputs are left out, as another matrix's."""
        constants, outputs = Constants(), self.outputs + 2
        if self.bits > 8:
            values, blocks = random.standard_normal((outputs, self.inputs)).astype(f"f{self.bits // 8}"), None
        else:
            count = -(-self.inputs // self.block)
            values = random.integers(256, size=(outputs, -(-self.inputs * self.bits // 8)), dtype=np.uint8)
            scales = random.standard_normal((outputs, count)).astype("f2" if self.halves else "f4")
            zeros = random.integers(256, size=(outputs, -(-count * self.bits // 8)), dtype=np.uint8)
            zero = constants.add(zeros) if self.zeros else 0 if self.signed else 1 << self.bits - 1
            blocks = Blocks(self.bits, self.block, constants.add(scales.astype("f4")), zero, self.signed)
        stored = constants.add(np.ascontiguousarray(values.T) if self.transposed else values)
        return Matrix(stored, self.inputs, 2, outputs, self.transposed, blocks), Files(Path(), constants.data)


class PackedMatmul:
    """Its buffers start as garbage, as an arena's do."""

    def __init__(self, isa, matrix, files, int8):
        self.isa, self.packed = isa, packing.describe(isa, matrix, files, int8_activations=int8)
        self._memory = _garbage(self.packed.nbytes)
        packing.pack(isa, matrix, files, self.packed, self._memory)

    def weights(self):
        weights = np.empty((self.packed.outputs, self.packed.inputs), np.float32)
        for output, row in enumerate(weights):
            packing.kernels().cpu_dequantize(self.isa, self.packed, output, row.ctypes.data)
        return weights

    def __call__(self, x, rows_a_call=1 << 20, outputs_a_call=1 << 20):
        kernels, rows, outputs = packing.kernels(), len(x), self.packed.outputs
        x, prepared = np.ascontiguousarray(x, np.float32), _garbage(self.packed.prepared_bytes(rows))
        kernels.cpu_prepare(self.isa, self.packed, x.ctypes.data, rows, prepared.ctypes.data)
        width = -(-outputs // packing.PANEL) * packing.PANEL
        out = np.full((rows + 1, width + 1), 7, np.float32)
        for row in range(0, rows, rows_a_call):
            for first in range(0, outputs, outputs_a_call):
                spans = row, min(row + rows_a_call, rows), first, min(first + outputs_a_call, outputs)
                at = out[row, first:].ctypes.data
                kernels.cpu_multiply(self.isa, self.packed, prepared.ctypes.data, *spans, at, width + 1)
        assert (out[-1] == 7).all() and (out[:, -1] == 7).all(), "it wrote outside its block"
        return out[:rows, :outputs]


def _garbage(count):
    memory = packing.aligned_bytes(count)
    memory[:] = 0xFF
    return memory


def whole_steps(random, rows, case):
    """Activations that int8 holds exactly: each 16 have one peak of 127 steps, beside a zero."""
    steps = random.integers(-63, 64, size=(rows, case.inputs))
    steps[:, ::16], steps[:, 1::16] = 127 * random.choice([-1, 1], steps[:, ::16].shape), 0
    step = np.exp(random.standard_normal((rows, case.inputs))).astype(np.float16)
    group = min(case.block, 32)
    return (steps * step[:, np.arange(case.inputs) // group].astype(np.float64)).astype(np.float32)


def check_accuracy(isa, case, rows=15):
    random = np.random.default_rng(case.inputs)
    matrix, files = case.matrix(random)
    matmul, dense = PackedMatmul(isa, matrix, files, case.int8), matrix.dense(files)
    np.testing.assert_array_equal(matmul.weights(), dense.astype(np.float32), str(case))

    x = whole_steps(random, rows, case) if case.int8 else random.standard_normal((rows, case.inputs), "f4")
    size = np.outer(np.linalg.norm(x, axis=1), np.abs(dense).max(axis=1))
    error = np.abs(matmul(x) - np.einsum("rk,ok->ro", x, dense))
    assert (error <= 1e-5 * size + 1e-5 * size.mean(axis=1, keepdims=True)).all(), case


def check_same_bits(isa, case, rows=29, counts=range(1, 15), cuts=((2, 16), (8, 48), (14, 32))):
    random = np.random.default_rng(case.outputs)
    matmul = PackedMatmul(isa, *case.matrix(random), case.int8)
    x = random.standard_normal((rows, case.inputs), np.float32)
    whole = matmul(x).view(np.uint32)
    for count in counts:
        picked = random.permutation(rows)[:count]
        np.testing.assert_array_equal(matmul(x[picked]).view(np.uint32), whole[picked], f"{count} of {case}")
    for cut in cuts:
        np.testing.assert_array_equal(matmul(x, *cut).view(np.uint32), whole, f"{cut} of {case}")


# Between them: every kernel, and ends that fill no unit, group or panel.
SAMPLE = [
    *(MatmulCase(bits, 291, 83, transposed=bits == 32) for bits in (16, 32)),
    *(
        case
        for bits in (4, 8)
        for int8 in (True, False)
        for case in (
            MatmulCase(bits, 1091 if int8 else 291, 83, 32, int8),
            MatmulCase(bits, 75, 35, 16, int8, zeros=True, halves=False),
            MatmulCase(bits, 200, 17, 128, int8, zeros=True, signed=True),
        )
    ),
]

if __name__ == "__main__":
    fastest = library.chosen_isa()
    for each in SAMPLE:
        check_accuracy(fastest, each, rows=3)
        check_same_bits(fastest, each, rows=11, counts=[1, 3], cuts=[(8, 48)])
    print(fastest.name.decode())
