"""Round weights to 8 or 4 bits in blocks, in the layout of onnxruntime's MatMulNBits.

A weight is (code - 2**(bits - 1)) * scale. Two 4-bit codes share a byte, the first in its low half.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def quantize(rows: Floats, bits: int, block: int) -> tuple[NDArray[np.uint8], Floats]:
    """(N, K) -> codes (N, blocks, block * bits / 8) and scales (N, blocks). K is padded with zeros."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block))).reshape(-1, block)
    half = 1 << (bits - 1)
    high, low = blocks.max(axis=1), blocks.min(axis=1)
    scales = np.where(high > -low, high, low) / np.float32(-half)
    inverse = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-30)
    codes = (np.clip(np.rint(blocks * inverse[:, None]), -half, half - 1) + half).astype(np.uint8)
    if bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return codes.reshape(len(rows), -1, block * bits // 8), scales.reshape(len(rows), -1)
