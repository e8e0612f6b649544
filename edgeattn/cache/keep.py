"""Keeping some ranges of a sequence's tokens, and closing the gaps between them."""

from typing import Any

import numpy as np

from edgeattn.cache.group import PageTable
from edgeattn.cache.repack import repack
from edgeattn.cache.state import CacheState, SequenceState
from edgeattn.errors import BadInput
from edgeattn.op import Array, checks
from edgeattn.op.rounding import ceil_div
from edgeattn.plugin import ageing


def kept_tokens(ranges: Any, length: int) -> Array:
    """The positions that a list of (start, length) covers."""
    try:
        pairs = [(start, count) for start, count in ranges]
    except (TypeError, ValueError):
        raise BadInput(f"keep takes a list of (start, length), not {ranges!r}") from None
    parts, end = [np.empty(0, np.int64)], 0
    for start, count in pairs:
        start, count = (
            checks.count("a range's start", start, least=0),
            checks.count("a range's length", count, least=0),
        )
        if start + count > length:
            raise BadInput(
                f"the range ({start}, {count}) ends at {start + count}, but the cache holds {length} tokens"
            )
        if count and start < end:
            raise BadInput(
                f"the range ({start}, {count}) starts before the one ahead of it ends, at {end}: "
                "ranges must be in order and must not overlap"
            )
        parts.append(np.arange(start, start + count))
        end = start + count if count else end
    return np.concatenate(parts)


def keep(state: CacheState, sequence: SequenceState, kept: Array) -> SequenceState:
    """The sequence of the tokens `kept`. Those that move go to new pages, so the old tables stay whole."""
    unmoved = int(np.count_nonzero(kept == np.arange(len(kept))))
    if unmoved == len(kept):
        return state.truncated(sequence, unmoved)
    state.require_no_states(f"leave out token {unmoved}")
    tables = enumerate(sequence.tables)
    return SequenceState(tuple(_rewritten(state, index, table, kept, unmoved) for index, table in tables))


def _rewritten(state: CacheState, index: int, table: PageTable, kept: Array, unmoved: int) -> PageTable:
    group, page_size = state.groups[index], state.page_size
    length, needed = len(kept), group.first_needed(len(kept))
    held = int(np.searchsorted(kept, table.first))
    if held > min(needed, length - 1):
        raise group.dropped_error(table, f"keep token {kept[min(needed, length - 1)]}")

    # Pages before `rewrite` are shared with the old table. Slots before `held` are filler.
    start = group.first_kept(length) // page_size * page_size
    rewrite = max(start, unmoved // page_size * page_size)
    start = max(start, min(table.start, rewrite))
    shared = table.pages[(start - table.start) // page_size : (rewrite - table.start) // page_size]
    places = np.arange(rewrite, length)
    sources = kept[np.maximum(places, held)]
    from_pages, page_of = np.unique((sources - table.start) // page_size, return_inverse=True)
    picks = page_of * page_size + sources % page_size

    aged = slice(0) if table.smoothing.openings else group.due_to_age(length, rewrite)
    fresh = group.take(ceil_div(len(places), page_size), aged)
    for layer in state.layers:
        if layer.group == index:
            rotation = layer.rotation(places - sources)
            old = ageing.read(group.pool, group.layout, layer.number, table.pages[from_pages])
            own = table.smoothing.factors.get(layer.number)
            new = repack(old, picks, group.layout, rotation, (own, own))
            ageing.write(group.pool, group.layout, layer.number, fresh, new)
    first = max(start, held)
    pages = np.concatenate([shared if rewrite > start else fresh[:0], fresh])
    result = PageTable(length, start, pages, first, table.smoothing.of_tokens(kept))
    group.mark_written(result, rewrite)
    return result
