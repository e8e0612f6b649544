"""Some tokens of some pages, as new pages. Bytes are copied where they can be, else quantized again."""

import numpy as np

from edgeattn.op import STORAGE, Array, Rotation
from edgeattn.op.rounding import ceil_div
from edgeattn.plugin import PageLayout, records

_KEY_FIELDS = ("keys", "key_scales", "key_weights")
_VALUE_FIELDS = ("values", "value_scales")


def repack(
    source: Array,
    picks: Array,
    layout: PageLayout,
    rotation: Rotation | None = None,
    factors: tuple[Array | None, Array | None] = (None, None),
) -> Array:
    """Records (pages, kv_heads) in `layout`, holding the tokens `picks` of `source`, with unused slots zero.

    `rotation` has a row for each pick, and turns its key. `factors` smooth the old keys, and the new.
    An int8 key keeps its bytes if neither changes it, and it comes from the same page as the first token of
    its new page, whose offset that page then takes.
    """
    k, v = (x[picks] for x in records.decode(source))
    changed: Array = np.zeros(len(picks), bool)
    old, new = (np.asarray(1 if each is None else each, np.float32) for each in factors)
    with np.errstate(all="ignore"):  # padding may hold anything
        k = k * old
        if rotation is not None:
            k, changed = rotation.apply(k), np.abs(rotation.sin).max(axis=1) > 0
        k, changed = k / new, changed | np.any(old != new)
    from_page, from_slot = np.divmod(picks, source["keys"].shape[2])
    both_int8 = STORAGE[layout.kv].quantized and source.dtype.names == layout.record.names

    pages = np.zeros((ceil_div(len(picks), layout.page_size), layout.kv_heads), layout.record)
    for index, page in enumerate(pages):
        tokens = np.arange(index * layout.page_size, min((index + 1) * layout.page_size, len(picks)))
        alike = (from_page[tokens] == from_page[tokens[0]]) & ~changed[tokens] & both_int8
        copied, quantized = np.split(tokens, [int(np.cumprod(alike).sum())])
        if len(copied):
            page["key_offset"] = source["key_offset"][from_page[tokens[0]]]
            _copy(page, source, _KEY_FIELDS, from_page[copied], from_slot[copied])
        if len(quantized):
            records.append(page, len(copied), k[quantized], v[quantized])
        if both_int8:
            _copy(page, source, _VALUE_FIELDS, from_page[tokens], from_slot[tokens])
    return pages


def _copy(page: Array, source: Array, fields: tuple[str, ...], from_page: Array, from_slot: Array) -> None:
    for field in fields:
        page[field][:, : len(from_page)] = source[field][from_page, :, from_slot].swapaxes(0, 1)
