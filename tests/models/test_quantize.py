import numpy as np
import pytest

from edgeattn_models.quantize import quantize

ROWS = np.random.default_rng(0).normal(0, 0.1, (50, 96)).astype(np.float32)


def round_trip(rows, bits):
    codes, scales = quantize(rows, bits, 32)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(rows), -1, 32)
    return ((codes.astype(np.float32) - 2 ** (bits - 1)) * scales[..., None]).reshape(len(rows), -1)


@pytest.mark.parametrize(("bits", "ratio"), [(8, 1.0), (4, 0.88)])
def test_rounding_beats_scaling_by_the_largest_weight(bits, ratio):
    blocks = ROWS.reshape(-1, 32)
    step = np.abs(blocks).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
    plain = np.linalg.norm(np.rint(blocks / step) * step - blocks)
    assert np.linalg.norm(round_trip(ROWS, bits) - ROWS) < ratio * plain


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("value", [0, 1e-30, -3, 1e30])
def test_even_blocks_of_any_size_are_kept_and_padding_is_zero(bits, value):
    rows = np.full((2, 40), value, np.float32)
    np.testing.assert_allclose(round_trip(rows, bits), np.pad(rows, ((0, 0), (0, 24))), rtol=2**-11)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_scales_of_usual_weights_are_exact_in_float16(bits):
    _, scales = quantize(ROWS, bits, 32)
    assert scales.dtype == np.float32
    assert np.array_equal(scales.astype(np.float16), scales)
