"""The matmul kernels, on each instruction set that this processor runs."""

import pytest

from edgeattn_cpu import library
from matmuls import SAMPLE, check_accuracy, check_same_bits

pytestmark = pytest.mark.native


@pytest.fixture(params=library.instruction_sets())
def isa(request):
    return library.instruction_sets()[request.param]


def test_products_and_unpacked_weights_agree_with_float64(isa):
    for case in SAMPLE:
        check_accuracy(isa, case)


def test_an_output_has_the_same_bits_in_any_company(isa):
    for case in SAMPLE:
        check_same_bits(isa, case)
