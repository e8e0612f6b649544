"""The pages of the layers that share a window and their sizes: who may write where, and when the pool grows.

There are no reference counts to keep right. A page is in use if some table lists it, tables never change
once made, and a step writes only to slots that no table covers. So a step that fails or is interrupted
has nothing to undo, and a sequence that is dropped has nothing to release. `draft.py` has the one exception.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import Array
from edgeattn.op.rounding import ceil_div, round_up
from edgeattn.plugin import PageLayout, Pool


class Smoothing(NamedTuple):
    """How a sequence's int8 keys are smoothed. Both are by the layer's number in its group."""

    factors: Mapping[int, Array]
    """(kv_heads, head_dim), by which the pages' keys were divided. Only for layers that have outliers."""
    openings: Mapping[int, Array]
    """For layers whose factors are not known yet: the tokens that `opening.py` holds in float."""

    @classmethod
    def of(cls, factors: Mapping[int, Array | None], openings: Mapping[int, Array | None]) -> "Smoothing":
        return cls(*({at: x for at, x in each.items() if x is not None} for each in (factors, openings)))

    def of_tokens(self, kept: range | Array) -> "Smoothing":
        """Of the tokens at these positions, which are in order, once the gaps between them are closed."""
        openings = {}
        for number, held in self.openings.items():
            openings[number] = held = held[np.isin(held["position"], kept)]
            held["position"] = np.searchsorted(kept, held["position"])
        return self._replace(openings=openings)


class PageTable(NamedTuple):
    """Token t, from `start` to `length - 1`, lies in page `pages[(t - start) // page_size]`."""

    length: int
    start: int
    pages: Array
    first: int
    """The earliest token that is truly held: `start`, or later where a page begins with filler."""
    smoothing: Smoothing


NO_PAGES: Array = np.empty(0, np.int32)


class CacheGroup:
    def __init__(
        self,
        pool: Pool,
        layout: PageLayout,
        window: int | None,
        smoothing: Smoothing,
        tables: Callable[[], Iterable[PageTable]],
    ) -> None:
        """`smoothing` is a new sequence's. `tables` gives the table of every sequence that lives."""
        self.empty = PageTable(0, 0, NO_PAGES, 0, smoothing)
        self.pool = pool
        self.layout = layout
        self.window = window
        self._tables = tables
        self.size = 0
        """Pages in the pool."""
        self._written: dict[int, int] = {}
        """How far pages were last written: no table covers more of one."""

    def extend(self, wanted: Sequence[tuple[PageTable, int]]) -> list[PageTable]:
        """Each table with room for that many more tokens, in slots that nothing else covers."""
        page_size = self.layout.page_size
        claimed: set[int] = set()
        parts, total = [], 0
        for table, count in wanted:
            copy = count > 0 and not self._claim_tail(table, claimed)
            need = ceil_div(table.length + count - table.start, page_size) - len(table.pages) + copy
            parts.append((table, count, copy, slice(total, total + need)))
            total += need
        free = self.take(total)

        extended = []
        for (length, start, pages, first, smoothing), count, copy, new in parts:
            if new.stop > new.start:
                if copy:
                    self.pool.copy(pages.item(-1), free.item(new.start))
                pages = np.concatenate([pages[:-1] if copy else pages, free[new]])
            extended.append(PageTable(length + count, start, pages, first, smoothing))
            if count:
                self.mark_written(extended[-1], length)
        return extended

    def take(self, count: int, drafts: Iterable[PageTable] = ()) -> Array:
        """Pages that neither a table nor a draft lists, the lowest first. The pool grows if it must."""
        if not count:
            return NO_PAGES
        used = self._used()
        for draft in drafts:
            used[draft.pages] = True
        self.reserve(int(used.sum()) + count)
        free = np.concatenate([np.flatnonzero(~used), np.arange(len(used), self.size)])
        return free[:count].astype(np.int32)

    def is_shared(self, pages: Array) -> Array:
        """For each of these, whether several tables list it."""
        listed = np.concatenate([NO_PAGES, *(table.pages for table in self._tables())])
        return np.asarray(np.bincount(listed, minlength=self.size)[pages] > 1)

    def mark_written(self, table: PageTable, since: int) -> None:
        page_size = self.layout.page_size
        for index in range((since - table.start) // page_size, len(table.pages)):
            self._written[table.pages.item(index)] = min(
                page_size, table.length - table.start - index * page_size
            )

    def reserve(self, pages: int) -> None:
        if pages > self.size:
            self.resize(pages)

    def resize(self, pages: int, *, trim: bool = False) -> None:
        """To the fewest chunks that hold `pages`. `trim` lets a pool that stays as large free its scratch."""
        pages = round_up(pages, self.layout.chunk_pages)
        if pages == self.size and not trim:
            return
        # Whenever an interrupt strikes, `size` is no more than the pool holds.
        self.size = min(self.size, pages)
        self.pool.resize(pages)
        self.size = pages

    def pack(self) -> tuple[int, Array]:
        """Copy the pages in use to the pool's front. Returns their count, and each page's new index."""
        used = self._used()
        count = int(used.sum())
        moved = np.arange(self.size, dtype=np.int32)
        for source, target in zip(
            count + np.flatnonzero(used[count:]), np.flatnonzero(~used[:count]), strict=True
        ):
            self.pool.copy(int(source), int(target))
            self._written[int(target)] = self._written[int(source)]
            moved[source] = target
        return count, moved

    def first_kept(self, length: int) -> int:
        """Where the window of a sequence of this length begins."""
        return 0 if self.window is None else max(length - self.window, 0)

    def first_needed(self, length: int) -> int:
        """The earliest token that the next one attends to."""
        return self.first_kept(length + 1)

    def behind_window_dropped(self, table: PageTable) -> PageTable:
        dropped = (self.first_kept(table.length) - table.start) // self.layout.page_size
        if dropped <= 0:
            return table
        start = table.start + dropped * self.layout.page_size
        return table._replace(start=start, pages=table.pages[dropped:], first=max(start, table.first))

    def truncated(self, table: PageTable, length: int) -> PageTable:
        if length == 0:
            return self.empty
        if table.first > self.first_needed(length):
            raise self.dropped_error(table, f"go back to {length} tokens")
        pages = table.pages[: ceil_div(length - table.start, self.layout.page_size)]
        return table._replace(length=length, pages=pages, smoothing=table.smoothing.of_tokens(range(length)))

    def dropped_error(self, table: PageTable, wish: str) -> BadInput:
        return BadInput(
            f"cannot {wish}: the layers with a window of {self.window} have dropped all before token "
            f"{table.first}. Truncate to 0 and feed the tokens again"
        )

    def _claim_tail(self, table: PageTable, claimed: set[int]) -> bool:
        """Whether the table may append in place: no other covers the next slots of its last page."""
        slot = table.length % self.layout.page_size
        if slot == 0:
            return True
        page = table.pages.item(-1)
        if page in claimed or (self._written[page] != slot and self._covered(page, table.length)):
            return False
        claimed.add(page)
        return True

    def _covered(self, page: int, token: int) -> bool:
        """Whether some table has `token` in `page`. Those that share a page have it at the same place."""
        page_size = self.layout.page_size
        for length, start, pages, *_ in self._tables():
            if start <= token < length and pages.item((token - start) // page_size) == page:
                return True
        return False

    def _used(self) -> Array:
        used = np.zeros(self.size, bool)
        for pages in {id(table.pages): table.pages for table in self._tables()}.values():
            used[pages] = True
        return used
