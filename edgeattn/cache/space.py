"""Which pages of a store are free, and when it grows or shrinks. A page is in use if some table lists it."""

from collections.abc import Callable

import numpy as np

from edgeattn.op import Array
from edgeattn.op.rounding import round_up
from edgeattn.plugin import PageStore

NO_PAGES: Array = np.empty(0, np.int32)


class PageSpace:
    def __init__(self, store: PageStore, chunk_pages: int, listed: Callable[[], Array]) -> None:
        """`listed` gives the store's pages in all tables, once for each table that has them."""
        self.store, self.listed, self._chunk_pages = store, listed, chunk_pages
        self.size = 0
        """Pages in the store."""

    @property
    def nbytes(self) -> int:
        return self.size * self.store.page_nbytes

    def nbytes_for(self, pages: int) -> int:
        return round_up(pages, self._chunk_pages) * self.store.page_nbytes

    def used(self) -> Array:
        used = np.zeros(self.size, bool)
        used[self.listed()] = True
        return used

    def take(self, count: int, promised: Array = NO_PAGES) -> Array:
        """Pages that are neither in use nor `promised`, the lowest first. The store grows if it must."""
        if not count:
            return NO_PAGES
        used = self.used()
        used[promised] = True
        self.reserve(int(used.sum()) + count)
        free = np.concatenate([np.flatnonzero(~used), np.arange(len(used), self.size)])
        return free[:count].astype(np.int32)

    def reserve(self, pages: int) -> None:
        if pages > self.size:
            self.resize(pages)

    def resize(self, pages: int, *, trim: bool = False) -> None:
        """To the fewest chunks that hold `pages`. `trim` lets a pool that stays as large free its scratch."""
        pages = round_up(pages, self._chunk_pages)
        if pages == self.size and not trim:
            return
        # Whenever an interrupt strikes, `size` is no more than the store holds.
        self.size = min(self.size, pages)
        self.store.resize(pages)
        self.size = pages

    def pack(self) -> tuple[int, Array]:
        """Copy the pages in use to the store's front. Returns their count, and each page's new index."""
        used = self.used()
        count = int(used.sum())
        moved = np.arange(self.size, dtype=np.int32)
        sources, targets = count + np.flatnonzero(used[count:]), np.flatnonzero(~used[:count])
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            self.store.copy(source, target)
            moved[source] = target
        return count, moved
