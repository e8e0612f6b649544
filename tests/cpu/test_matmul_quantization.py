"""Matmuls with int8 activations, at the edges of what their integers hold."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from edgeattn.program.weights import Blocks, Constants, Files, Matrix
from edgeattn_cpu import library
from matmuls import PackedMatmul

pytestmark = [pytest.mark.native, pytest.mark.parametrize("bits", [4, 8])]


@pytest.fixture(params=library.instruction_sets())
def kernels(request):
    return library.instruction_sets()[request.param]


def matmul_of(kernels, bits, codes):
    """Of (outputs, 64) codes with scales of 1, and the float64 (64, outputs) that they stand for."""
    constants, zero = Constants(), 1 << bits - 1
    packed = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    blocks = Blocks(bits, 32, constants.add(np.ones((len(codes), 2), np.float32)), zero, False)
    matrix = Matrix(constants.add(packed.astype(np.uint8)), 64, 0, len(codes), False, blocks)
    return PackedMatmul(kernels, matrix, Files(Path(), constants.data), True), codes.T - float(zero)


@pytest.mark.parametrize("rows", [1, 8])
def test_the_largest_codes_and_inputs_overflow_no_sum(kernels, bits, rows):
    extremes = np.array(list(itertools.product([0, 2**bits - 1], repeat=4)))
    matmul, weights = matmul_of(kernels, bits, np.tile(extremes, 16))
    for signs in itertools.product([1, -1], repeat=4):
        x = np.resize(signs, (rows, 64))
        np.testing.assert_allclose(matmul(x), x @ weights, rtol=0.01, atol=1e-3)  # AVX2 may round a 1


def test_an_input_rounds_to_the_nearest_step_and_zeros_stay_zeros(kernels, bits):
    matmul, _ = matmul_of(kernels, bits, np.eye(64, dtype=int) + (1 << bits - 1))
    x = np.random.default_rng(0).uniform(-1, 1, (3, 64))
    x[:, ::32], x[:, 1::32], x[1] = 127, 0, 0
    x[::2, 2:32] *= 60
    np.testing.assert_allclose(matmul(x), np.rint(x), atol=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_all_of_its_own_row_and_no_other(kernels, bits, value):
    random = np.random.default_rng(0)
    matmul, _ = matmul_of(kernels, bits, random.integers(2**bits, size=(16, 64)))
    x = random.standard_normal((8, 64))
    x[1, 40] = value
    finite = np.isfinite(matmul(x))
    assert np.delete(finite, 1, axis=0).all() and not finite[1].any()
