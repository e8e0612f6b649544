"""A saved layer in the type, the page size and the smoothing of the manager that loads it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgeattn.cache import opening
from edgeattn.cache.group import CacheGroup
from edgeattn.cache.repack import repack
from edgeattn.cache.state import CacheLayer
from edgeattn.op import Array
from edgeattn.plugin import PageLayout, records


class StoredLayer(NamedTuple):
    pages: Array
    """Records (pages, kv_heads)."""
    factors: Array | None
    opening: Array | None


def converted(
    stored: StoredLayer, group: CacheGroup, layer: CacheLayer, held: range, start: int
) -> StoredLayer:
    """The stored pages hold the tokens `held`. The new ones begin at `start`, which may be earlier."""
    (pages, old, tokens), layout, ours = stored, group.layout, group.empty.smoothing
    new = ours.factors.get(layer.number)
    if layer.number in ours.openings and pages["keys"].dtype == np.int8:
        new = old
    elif layer.number in ours.openings:
        tokens = _last_tokens(pages, layer, held, layout)
        new = opening.factors_of_keys(tokens, layer)
    elif tokens is not None:
        pages, old, tokens = _as_floats(stored, layer, held, layout), None, None

    if pages.dtype != layout.record or not np.array_equal(old, new):  # type: ignore[arg-type]
        pages = repack(pages, np.arange(start - held.start, len(held)).clip(0), layout, factors=(old, new))
    return StoredLayer(pages, new, tokens)


def _last_tokens(pages: Array, layer: CacheLayer, held: range, layout: PageLayout) -> Array:
    """The opening of a sequence that was saved in float. Its queries are gone, so the next ones will tell."""
    positions, size = np.array(held[-opening.MOST_HELD :], np.int64), pages["keys"].shape[2]
    skipped = (len(held) - len(positions)) // size
    k, v = (x[positions - held.start - skipped * size] for x in records.decode(pages[skipped:]))
    return opening.without_queries(k, v, positions, layer, layout)


def _as_floats(stored: StoredLayer, layer: CacheLayer, held: range, layout: PageLayout) -> Array:
    """One long page. The opening's floats are better than pages that had no factors yet."""
    assert stored.opening is not None
    k, v = records.decode(stored.pages)
    k = k if stored.factors is None else k * stored.factors
    tokens = stored.opening[stored.opening["position"] >= held.start]
    at = tokens["position"] - held.start
    k[at], v[at] = layer.turned(tokens["key"], tokens["position"]), tokens["value"]
    page = np.zeros((1, layout.kv_heads), replace(layout, kv="float32", page_size=max(len(k), 1)).record)
    records.append(page[0], 0, k, v)
    return page
