"""One group's tables as a step will leave them, if it succeeds."""

from collections.abc import Sequence

import numpy as np

from edgeattn.cache.group import CacheGroup, PageTable
from edgeattn.plugin import SequencePlan, StepPlan


class Draft:
    def __init__(
        self, group: CacheGroup, before: Sequence[PageTable], counts: Sequence[tuple[int, int]]
    ) -> None:
        """`counts` are each sequence's queries and new tokens."""
        self.group, self.before, self._counts = group, before, counts
        self.tables = group.extend([(table, new) for table, (_, new) in zip(before, counts, strict=True)])
        self.plan = self._planned()
        self._unshared: set[int] = set()

    def unshare(self, index: int) -> None:
        """Give a sequence copies of the pages of its earlier tokens, so that it may write them again."""
        if index in self._unshared:
            return
        table, count = self.tables[index], len(self.before[index].pages)
        copies = self.group.take(count, self.tables)
        for page, copy in zip(table.pages.tolist(), copies.tolist(), strict=False):
            self.group.pool.copy(page, copy)
        self.tables[index] = table = table._replace(pages=np.concatenate([copies, table.pages[count:]]))
        self.group.mark_written(table, table.start)
        self.plan = self._planned()
        self._unshared.add(index)

    def _planned(self) -> StepPlan:
        both = zip(self._counts, self.tables, strict=True)
        return StepPlan(tuple(SequencePlan(queries, new, *table[:3]) for (queries, new), table in both))
