"""A saved layer in the type, the page size and the smoothing of the manager that loads it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgeattn.cache import opening
from edgeattn.cache.group import CacheGroup
from edgeattn.cache.repack import repack
from edgeattn.cache.state import CacheLayer
from edgeattn.op import Array
from edgeattn.op.smoothing import find_factors
from edgeattn.plugin import records

_SAMPLE_PAGES = 2


class StoredLayer(NamedTuple):
    pages: Array
    """Records (pages, kv_heads)."""
    factors: Array | None
    opening: Array | None


def converted(
    stored: StoredLayer, group: CacheGroup, layer: CacheLayer, held: range, start: int
) -> StoredLayer:
    """The stored pages hold the tokens `held`. The new ones begin at `start`, which may be earlier."""
    pages, layout, ours = stored.pages, group.layout, group.empty.smoothing
    factors, tokens = ours.factors.get(layer.number), None
    if layer.number in ours.openings and pages["keys"].dtype == np.int8:
        factors, tokens = stored.factors, stored.opening
    elif layer.number in ours.openings:
        factors, tokens = _from_floats(pages, layer, held)
    elif stored.opening is not None:  # its floats are better than pages that had no factors yet
        k, v = (x[held.start :] for x in opening.keys_and_values(stored.opening, layout.head_dim, layer))
        pages = np.zeros((1, layout.kv_heads), replace(layout, kv="float32", page_size=max(len(k), 1)).record)
        records.append(pages[0], 0, k, v)

    gain: Array = np.asarray(1 if stored.factors is None else stored.factors, np.float32)
    gain = gain if factors is None else gain / factors
    unchanged = bool(np.all(gain == 1))
    if pages.dtype != layout.record or not unchanged:
        picks = np.arange(start - held.start, len(held)).clip(0)
        pages = repack(pages, picks, layout, gain=None if unchanged else gain)
    return StoredLayer(pages, factors, tokens)


def _from_floats(pages: Array, layer: CacheLayer, held: range) -> tuple[Array | None, Array | None]:
    """The factors or the opening of a sequence that was saved with neither. Its queries are gone."""
    k, v = (x[: len(held)] for x in records.decode(pages[:_SAMPLE_PAGES]))
    if held.stop < opening.SAMPLE_TOKENS:
        return None, opening.from_keys(k, v, layer)
    return find_factors(None, k, layer.rotation(np.arange(0))), None
