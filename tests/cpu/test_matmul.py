"""The matmul kernels, on each instruction set that this processor runs."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgeattn.program.weights import Blocks, Constants, Files, Matrix
from edgeattn_cpu import library, packing
from matmuls import SAMPLE, MatmulCase, PackedMatmul, check_accuracy, check_same_bits

pytestmark = pytest.mark.native


@pytest.fixture(params=library.instruction_sets())
def isa(request):
    return library.instruction_sets()[request.param]


def test_matmuls_and_unpacked_weights_agree_with_float64(isa):
    for case in SAMPLE:
        check_accuracy(isa, case)


def test_an_output_has_the_same_bits_in_any_company(isa):
    for case in SAMPLE:
        check_same_bits(isa, case)


def test_matrices_of_random_shapes_and_formats(isa):
    random = np.random.default_rng(0)
    for _ in range(60):
        bits, inputs = int(random.choice([4, 4, 8, 8, 16, 32])), int(2 ** random.uniform(0, 12.3))
        block = int(random.choice([16, 32, 32, 64, 128, 256, 1 << 40]))
        flags = (bool(flag and bits <= 8) for flag in random.integers(2, size=4))
        case = MatmulCase(bits, inputs, int(random.integers(1, 70)), block, *flags)
        check_accuracy(isa, case, rows=int(random.integers(1, 20)))
        check_same_bits(isa, case, rows=13, counts=[1, 4], cuts=[(10, 16)])


def constant_matrix(bits, byte, scales, zero):
    """128 inputs in blocks of 32, whose codes are all alike."""
    constants, scales = Constants(), np.asarray(scales, np.float32) * np.ones((16, 4), np.float32)
    codes = constants.add(np.full((16, 16 * bits), byte, np.uint8))
    blocks = Blocks(bits, 32, constants.add(scales), zero)
    return Matrix(codes, 128, 0, 16, blocks=blocks), Files(Path(), constants.data)


@pytest.mark.parametrize("bits", [4, 8])
def test_no_integer_sum_overflows_when_every_byte_is_at_its_limit(isa, bits):
    x = np.array([np.ones(128), -np.ones(128), np.resize([1, 1, -1, 0], 128)])
    for byte, zero in itertools.product([0, 255], [0, 1 << bits - 1, (1 << bits) - 1]):
        matrix, files = constant_matrix(bits, byte, 1, zero)
        np.testing.assert_allclose(
            PackedMatmul(isa, matrix, files, True)(x), x @ matrix.dense(files).T, rtol=0.01
        )


@pytest.mark.parametrize("bits", [4, 8])
def test_int8_activations_cost_under_one_percent_at_any_magnitude(isa, bits):
    random = np.random.default_rng(bits)
    matrix, files = MatmulCase(bits, 512, 64).matrix(random)
    x = random.standard_normal((7, 512)) * 10.0 ** np.arange(-24, 25, 8)[:, None]
    exact = x @ matrix.dense(files).T
    error = np.linalg.norm(PackedMatmul(isa, matrix, files, True)(x) - exact, axis=1) / np.linalg.norm(
        exact, axis=1
    )
    assert error.max() < 0.01 and error.min() > 0.003


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row_only(isa, bad):
    random = np.random.default_rng(0)
    for case in SAMPLE:
        matmul = PackedMatmul(isa, *case.matrix(random), case.int8)
        x = random.standard_normal((5, case.inputs))
        x[2] = 0
        clean = matmul(x)
        x[1, -1] = x[4, 3] = bad
        out = matmul(x)
        assert not np.isfinite(out[[1, 4]]).any() and not out[2].any(), case
        np.testing.assert_array_equal(out[[0, 3]], clean[[0, 3]])


@pytest.mark.parametrize(
    ("last", "size"), [(0.5, 2), (2.0**-24, 2), (65504, 2), (1 + 2.0**-11, 4), (2.0**-25, 4), (65536, 4)]
)
def test_scales_are_float16_only_where_that_changes_none(isa, last, size):
    scales = np.ones((16, 4))
    scales[-1, -1] = last
    matrix, files = constant_matrix(4, 0x3C, scales, 8)
    matmul = PackedMatmul(isa, matrix, files, True)
    assert matmul.packed.nbytes == 16 * (64 + 4 * size)
    np.testing.assert_array_equal(matmul.weights(), matrix.dense(files))


def test_a_matrix_is_packed_alike_in_chunks(isa, monkeypatch):
    monkeypatch.setattr(packing, "CHUNK_BYTES", 1)
    for case in SAMPLE:
        check_accuracy(isa, replace(case, inputs=40, outputs=50), rows=2)
