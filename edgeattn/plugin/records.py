"""Keys and values into and out of `PageLayout.record`, in NumPy. Kernels do the same in their own layouts.

Some models add hundreds to a few channels of every key, which would leave eight bits nothing for the rest.
So an int8 page keeps one key in float, its offset, and each key stores only what is left after its
projection on that offset. The offset is the page's first key that is usable: of a sane size, and not
padding. Keys before it have weight 0, so the weights also tell whether a page has its offset yet.
A token's bytes depend on that key and itself alone, never on how a prompt was cut into steps.
"""

import numpy as np

from edgeattn.op import Array, hadamard

OFFSET_NORM2 = (1e-30, 1e30)  # a usable offset's squared norm: nothing made from it overflows
HIDDEN_BELOW = -1e3  # an additive mask marks padding with -inf, the lowest float, or just -10000


def decode(records: Array) -> tuple[Array, Array]:
    """(pages, kv_heads) -> keys and values, float32 (tokens, kv_heads, dim)."""
    with np.errstate(all="ignore"):  # unused slots hold anything
        keys, values = dequantized(records)
        if _is_rotated(records):
            keys, values = hadamard.rotate_back(keys), hadamard.rotate_back(values)
    return _by_token(keys), _by_token(values)


def dequantized(records: Array) -> tuple[Array, Array]:
    """Keys and values as the pages hold them, float32 (..., page_size, dim)."""
    keys, values = records["keys"].astype(np.float32), records["values"].astype(np.float32)
    if records["keys"].dtype == np.int8:
        keys *= records["key_scales"][..., None]
        keys += records["key_weights"][..., None] * records["key_offset"][..., None, :]
        values *= records["value_scales"][..., None]
    return keys, values


def append(page: Array, slot: int, k: Array, v: Array, padding: Array | None = None) -> None:
    """Put k and v (tokens, kv_heads, dim) into one page (kv_heads,), from `slot` on.

    `padding` is bool (kv_heads, tokens).
    """
    k, v = k.transpose(1, 0, 2), v.transpose(1, 0, 2)
    slots = slice(slot, slot + k.shape[1])
    with np.errstate(all="ignore"):  # what is not finite stays so, within its own token
        if _is_rotated(page):
            k, v = hadamard.rotate(k), hadamard.rotate(v)
        if page["keys"].dtype == np.int8:
            weights = page["key_weights"][:, slots] = _project(page, slot, k, padding)
            k, page["key_scales"][:, slots] = _quantize(k - weights[..., None] * page["key_offset"][:, None])
            v, page["value_scales"][:, slots] = _quantize(v)
        page["keys"][:, slots] = k
        page["values"][:, slots] = v


def padding(mask: Array, kv_heads: int) -> Array | None:
    """For `append`: the keys that `mask` (heads or 1, queries, keys) hides from every query of a group."""
    heads, queries, keys = mask.shape
    if not queries:
        return None
    seen = (mask if mask.dtype == bool else mask > HIDDEN_BELOW).any(axis=1)
    groups = min(heads, kv_heads)
    return np.broadcast_to(~seen.reshape(groups, heads // groups, keys).any(axis=1), (kv_heads, keys))


def _is_rotated(records: Array) -> bool:
    return "rotated" in (records.dtype.names or ())


def _project(page: Array, slot: int, k: Array, padding: Array | None) -> Array:
    """The weights of k (kv_heads, tokens, dim), choosing the offset where the page has none yet."""
    norm2 = np.square(k).sum(axis=-1)
    usable = (norm2 > OFFSET_NORM2[0]) & (norm2 < OFFSET_NORM2[1])
    if padding is not None:
        usable &= ~padding
    weights = np.zeros(k.shape[:2], np.float32)
    for head, offset in enumerate(page["key_offset"]):
        first = 0
        if not page["key_weights"][head, :slot].any():
            if not usable[head].any():
                offset[:] = 0
                continue
            first = int(usable[head].argmax())
            offset[:] = k[head, first]
        weights[head, first:] = (k[head, first:] * offset).sum(axis=-1) / np.square(offset).sum()
    return np.where(np.isfinite(weights), weights, 0)


def _quantize(x: Array) -> tuple[Array, Array]:
    scales = np.abs(x).max(axis=-1) / np.float32(127)
    steps = np.nan_to_num(x / scales[..., None], posinf=0, neginf=0)
    return np.rint(steps).clip(-127, 127), scales


def _by_token(x: Array) -> Array:
    pages, kv_heads, page_size, dim = x.shape
    return x.transpose(0, 2, 1, 3).reshape(pages * page_size, kv_heads, dim)
