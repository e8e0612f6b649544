"""The pages of the layers that share a window and their sizes: who may write where, and when the pool grows.

There are no reference counts to keep right. A page is in use if some table lists it, tables never change
once made, and a step writes only to slots that no table covers. So a step that fails or is interrupted
has nothing to undo, and a sequence that is dropped has nothing to release. `draft.py` has the one exception.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgeattn.cache.space import NO_PAGES, PageSpace
from edgeattn.errors import BadInput, Unsupported
from edgeattn.op import STORAGE, Array
from edgeattn.op.rounding import ceil_div
from edgeattn.plugin import AgeingPool, PageLayout, Pool, ageing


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
    """Token t, from `start` to `length - 1`, lies in page `pages[(t - start) // page_size]`.

    As in a plan, `~n` is page n of those that have aged into 4 bits.
    """

    length: int
    start: int
    pages: Array
    first: int
    """The earliest token that is truly held: `start`, or later where a page begins with filler."""
    smoothing: Smoothing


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
        self.space = PageSpace(pool, layout.chunk_pages, lambda: _not_negative(self._listed()))
        self.spaces = [self.space]
        """The pool's own pages, then any aged ones."""
        self.aged: PageSpace | None = None
        if STORAGE[layout.kv].ages:
            if not isinstance(pool, AgeingPool):
                pool.close()
                raise Unsupported(f"the backend's pool has no 4-bit pages, which kv={layout.kv} needs")
            self.aged = PageSpace(pool.aged, layout.chunk_pages, lambda: _not_negative(~self._listed()))
            self.spaces.append(self.aged)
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
        free = self.space.take(total)

        extended = []
        for (length, start, pages, first, smoothing), count, copy, new in parts:
            if new.stop > new.start:
                if copy:
                    self._copy(pages.item(-1), free.item(new.start))
                pages = np.concatenate([pages[:-1] if copy else pages, free[new]])
            extended.append(PageTable(length + count, start, pages, first, smoothing))
            if count:
                self.mark_written(extended[-1], length)
        return extended

    def due_to_age(self, length: int, start: int) -> slice:
        """The pages of a table that should have 4 bits."""
        due, skipped = self.layout.due_to_age(length), start // self.layout.page_size
        return slice(max(due.start - skipped, 0), max(due.stop - skipped, 0))

    def pages_for(self, length: int) -> list[int]:
        """What a sequence takes of each space, in the step of one token that gives it this length."""
        pages, layout = ceil_div(length, self.layout.page_size), self.layout
        if self.aged is None:
            return [pages]
        return [pages - len(layout.due_to_age(length - 1)), len(layout.due_to_age(length))]

    def take(self, count: int, aged: slice) -> Array:
        """Free pages for a table, of which the part `aged` has 4 bits."""
        pages, is_aged = np.empty(count, np.int32), np.zeros(count, bool)
        is_aged[aged] = True
        pages[~is_aged] = self.space.take(count - int(is_aged.sum()))
        if self.aged is not None:
            pages[is_aged] = ~self.aged.take(int(is_aged.sum()))
        return pages

    def is_shared(self, pages: Array) -> Array:
        """For each of these, none of them aged, whether several tables list it."""
        return np.asarray(np.bincount(self.space.listed(), minlength=self.space.size)[pages] > 1)

    def mark_written(self, table: PageTable, since: int) -> None:
        page_size = self.layout.page_size
        for index in range((since - table.start) // page_size, len(table.pages)):
            self._written[table.pages.item(index)] = min(
                page_size, table.length - table.start - index * page_size
            )

    def pack(self, space: PageSpace) -> tuple[int, Callable[[PageTable], PageTable]]:
        """Copy the pages in use to the front of a space. Returns their count, and how a table changes."""
        count, moved = space.pack()
        if space is self.space:
            for page in np.flatnonzero(moved != np.arange(len(moved))).tolist():
                self._written[moved.item(page)] = self._written[page]

        def repaged(table: PageTable) -> PageTable:
            flip = 0 if space is self.space else -1  # n ^ -1 is ~n
            pages = table.pages ^ flip
            pages[pages >= 0] = moved[pages[pages >= 0]]
            return table._replace(pages=pages ^ flip)

        return count, repaged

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
        if page < 0:  # the table was truncated to the middle of an aged page
            return False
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

    def _copy(self, source: int, target: int) -> None:
        """To a page that can be appended to."""
        if source >= 0:
            self.pool.copy(source, target)
            return
        for layer in range(self.layout.layers):
            widened = ageing.read(self.pool, self.layout, layer, np.array([source], np.int32))
            self.pool.write(layer, np.array([target], np.int32), widened)

    def _listed(self) -> Array:
        return np.concatenate([NO_PAGES, *(table.pages for table in self._tables())])


def _not_negative(pages: Array) -> Array:
    return np.asarray(pages[pages >= 0])
