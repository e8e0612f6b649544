"""The end of a step in an int4 cache: pages that are no longer among a sequence's latest move into 4 bits.

An aged page is a new page, which no table lists before the commit. So a step that fails has aged nothing, and
a fork keeps the int8 page until it steps itself. Which pages age follows from a sequence's length alone.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np

from edgeattn.cache.group import CacheGroup, PageTable
from edgeattn.cache.opening import MOST_HELD
from edgeattn.cache.space import NO_PAGES
from edgeattn.op import Array
from edgeattn.plugin import AgeingPool

_SPARE_TOKENS = 256  # a slice of a prompt, so that the int8 pages need not shrink and grow for each


class Ageing:
    """One group's part. Making it reserves the pages, so that a lack of memory shows before the work."""

    def __init__(self, group: CacheGroup, tables: Sequence[PageTable]) -> None:
        """`tables` have the step's tokens."""
        self._group = group
        self._due = [_not_yet_aged(group, group.behind_window_dropped(table)) for table in tables]
        self._targets = group.aged.take(sum(map(len, self._due))) if group.aged else NO_PAGES

    def finish(self, tables: Sequence[PageTable], alive: Sequence[bool]) -> list[PageTable]:
        """The tables to commit. Those given have dropped what lies behind their window."""
        finished = list(tables)
        sources: list[int] = []
        for index, (table, due) in enumerate(zip(finished, self._due, strict=True)):
            if len(due) and alive[index] and _knows_its_factors(table):
                pages = table.pages.copy()
                pages[due] = ~self._targets[len(sources) : len(sources) + len(due)]
                sources += table.pages[due].tolist()
                finished[index] = table._replace(pages=pages, smoothing=table.smoothing._replace(openings={}))
        if sources:
            cast(AgeingPool, self._group.pool).age(np.array(sources, np.int32), self._targets[: len(sources)])
        return finished

    @property
    def leaves_too_much(self) -> bool:
        """After the commit: whether more int8 pages are free than the next step is likely to want."""
        if not len(self._targets):
            return False
        space, layout = self._group.space, self._group.layout
        wanted = max(_SPARE_TOKENS // layout.page_size, len(self._due))
        return space.nbytes > space.nbytes_for(int(space.used().sum()) + wanted)


def _not_yet_aged(group: CacheGroup, table: PageTable) -> Array:
    """Indexes into the table."""
    due = group.due_to_age(table.length, table.start)
    if due.start == due.stop or table.pages.item(due.stop - 1) < 0:
        return NO_PAGES
    return np.asarray(due.start + np.flatnonzero(table.pages[due] >= 0))


def _knows_its_factors(table: PageTable) -> bool:
    """An aged page is never rewritten, so ageing ends the opening. It waits until that has given factors."""
    return all(len(held) >= MOST_HELD for held in table.smoothing.openings.values())
