"""int8 pages into and out of `PageLayout.aged_record`, in NumPy. Kernels do the same in their own layouts.

An aged page is an int8 page at half the size: each byte becomes 4 bits, and each float a bfloat16. Two things
make 4 bits enough. The cache's tokens are rotated, so no channel stands out. And a full page can take the
mean direction of its keys as its offset, which leaves less to round than its first key did.

Only that direction is shared between tokens. A key that is not finite, or is padding, has no part in it.
"""

from typing import cast

import numpy as np

from edgeattn.op import Array
from edgeattn.plugin import records
from edgeattn.plugin.interface import AgeingPool, Pool
from edgeattn.plugin.plan import TOKEN_FLOATS, PageLayout


def age(pages: Array, layout: PageLayout) -> Array:
    """Full pages as `layout.record`, of any shape -> the same as `layout.aged_record`."""
    aged = np.empty(pages.shape, layout.aged_record)
    with np.errstate(all="ignore"):  # what is not finite stays so, within its own token
        keys, values = records.dequantized(pages)
        norm2 = np.square(keys).sum(axis=-1, keepdims=True)
        usable = (norm2 > records.OFFSET_NORM2[0]) & (norm2 < records.OFFSET_NORM2[1])
        usable &= pages["key_weights"][..., None] != 0
        aged["key_offset"] = _to_bfloat16(np.where(usable, keys / np.sqrt(norm2), 0).sum(axis=-2))
        offset = _from_bfloat16(aged["key_offset"])[..., None, :]
        weights = (keys * offset).sum(axis=-1) / np.square(offset).sum(axis=-1)
        aged["key_weights"] = _to_bfloat16(np.where(np.isfinite(weights), weights, 0))
        keys -= _from_bfloat16(aged["key_weights"])[..., None] * offset
        aged["keys"], aged["key_scales"] = _quantize(keys)
        aged["values"], aged["value_scales"] = _quantize(values)
    return aged


def widened(aged: Array, layout: PageLayout) -> Array:
    """Aged pages as `layout.record`, which holds them exactly.

    The bytes span int8's range, as a kernel may round the weights of all tokens by their largest scale.
    """
    pages = np.empty(aged.shape, layout.record)
    for name, dim in (("keys", layout.head_dim), ("values", layout.value_dim)):
        pages[name] = 8 * (2 * unpacked(aged[name])[..., :dim].view(np.int8) - 15)
    for name in (*TOKEN_FLOATS, "key_offset"):
        pages[name] = _from_bfloat16(aged[name]) / (8 if name.endswith("scales") else 1)
    return pages


def packed(codes: Array) -> Array:
    """uint8 codes from 0 to 15 -> two in a byte along the last axis, the earlier in the low bits."""
    pairs = codes[..., ::2].copy()
    pairs[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return pairs


def unpacked(pairs: Array) -> Array:
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def read(pool: Pool, layout: PageLayout, layer: int, pages: Array) -> Array:
    """`pool.read`, of pages that may have aged."""
    if not (is_aged := pages < 0).any():
        return pool.read(layer, pages)
    result = np.empty((len(pages), layout.kv_heads), layout.record)
    result[~is_aged] = pool.read(layer, pages[~is_aged])
    result[is_aged] = widened(cast(AgeingPool, pool).aged.read(layer, ~pages[is_aged]), layout)
    return result


def write(
    pool: Pool, layout: PageLayout, layer: int, pages: Array, whole: Array, aged: Array | None = None
) -> None:
    """`pool.write`, likewise. What goes to aged pages is quantized, unless it is given as `aged`."""
    is_aged = pages < 0
    pool.write(layer, pages[~is_aged], whole[~is_aged] if is_aged.any() else whole)
    if is_aged.any():
        aged = age(whole[is_aged], layout) if aged is None else aged
        cast(AgeingPool, pool).aged.write(layer, ~pages[is_aged], aged)


def _quantize(x: Array) -> tuple[Array, Array]:
    """The 16 steps span each row. Its scale then keeps the row's product with itself, so nothing shrinks."""
    step = np.abs(x).max(axis=-1, keepdims=True) / np.float32(8)
    steps = np.nan_to_num(x / step, posinf=0, neginf=0)
    codes = np.floor(steps).clip(-8, 7) + 8
    overlap = (steps * (2 * codes - 15)).sum(axis=-1)
    scales = step[..., 0] * (np.square(steps).sum(axis=-1) / np.maximum(overlap, 1))
    return packed(codes.astype(np.uint8)), _to_bfloat16(scales)


def _to_bfloat16(x: Array) -> Array:
    """The upper half of a float32's bits, rounded."""
    return np.where(np.isnan(x), 0x7FC0, (x.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def _from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)
