"""Quantize weights to 8 or 4 bits in blocks, in the layout of onnxruntime's MatMulNBits.

A weight is (code - 2**(bits - 1)) * scale. Two 4-bit codes share a byte, the first in its low half.
There are no zero points: they slow onnxruntime's 4-bit decode by a third.
"""

import numpy as np
from numpy.typing import NDArray

from edgeattn_models.tensor import Floats

# Where a block's largest weight may land. It gets the negative side, which has one more code.
_PEAKS = {8: (-127.0,), 4: (-8.0, -7.0, -7.5, -8.5, -9.0)}


def quantize(rows: Floats, bits: int, block: int) -> tuple[NDArray[np.uint8], Floats]:
    """(N, K) -> codes (N, blocks, block * bits / 8) and scales (N, blocks). K is padded with zeros."""
    # One block a column: NumPy reduces down long rows far faster than along short ones.
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block))).reshape(-1, block).T.copy()
    high, low = blocks.max(axis=0), blocks.min(axis=0)
    peak = np.where(high > -low, high, low)
    blocks /= np.where(peak == 0, np.float32(1), peak)

    half, peaks = 1 << (bits - 1), np.array(_PEAKS[bits], np.float32)
    best = peaks[np.argmax([_fit(blocks, at, half)[2] for at in peaks], axis=0)] if len(peaks) > 1 else peaks
    levels, scales, _ = _fit(blocks, best, half)

    codes = (levels + half).astype(np.uint8)
    if bits == 4:
        codes = codes[::2] | np.left_shift(codes[1::2], 4, dtype=np.uint8)
    return codes.T.reshape(len(rows), -1, block * bits // 8), _short(scales * peak).reshape(len(rows), -1)


def _short(scales: Floats) -> Floats:
    """Rounded to float16 where that has the range, so that a runtime can keep them in half the bytes."""
    with np.errstate(over="ignore"):
        short = scales.astype(np.float16).astype(np.float32)
    return np.where(np.abs(short - scales) <= np.abs(scales) / 256, short, scales)


def _fit(blocks: Floats, stretch: Floats, half: int) -> tuple[Floats, Floats, Floats]:
    """The nearest levels, their least-squares scale, and how much of each block's energy they explain."""
    levels = blocks * stretch
    np.clip(np.rint(levels, out=levels), -half, half - 1, out=levels)
    overlap = np.einsum("ij,ij->j", levels, blocks)
    scales = overlap / np.maximum(np.einsum("ij,ij->j", levels, levels), 1)
    return levels, scales, scales * overlap
