"""One group's tables as a step will leave them, if it succeeds.

A step writes only where no table reads, with one exception: new smoothing factors change a sequence's earlier
tokens. Spare pages might pass the budget, so those are rewritten in place, and the old bytes are kept to undo
that. The new bytes stand in the pages only while their layer attends, and then from the commit on.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from edgeattn.cache.group import CacheGroup, PageTable
from edgeattn.op import Array
from edgeattn.plugin import SequencePlan, StepPlan


class Draft:
    def __init__(
        self, group: CacheGroup, before: Sequence[PageTable], counts: Sequence[tuple[int, int]]
    ) -> None:
        """`counts` are each sequence's queries and new tokens."""
        self.group, self.before, self._counts = group, before, counts
        self.tables = group.extend([(table, new) for table, (_, new) in zip(before, counts, strict=True)])
        self.plan = self._planned()
        self._rewritten: dict[int, dict[int, Array]] = {}
        """By layer and sequence: the records that its earlier pages get at the commit."""
        self._overwritten: list[tuple[int, Array, Array]] = []
        """A layer, some pages, and the records that they had."""

    @contextmanager
    def rewriting(self, layer: int, sequences: Sequence[int]) -> Iterator[None]:
        """Within the block, these sequences may write all of their pages in `layer`."""
        self._rewritten.pop(layer, None)
        pages = {index: self._take_over(index, layer) for index in sequences}
        try:
            yield
            self._rewritten[layer] = {index: self.group.pool.read(layer, own) for index, own in pages.items()}
        finally:
            self.undo()

    def finish(self, alive: Sequence[bool]) -> None:
        """The last thing before the commit. If that does not follow, `undo` must."""
        for layer, sequences in self._rewritten.items():
            for index, records in sequences.items():
                if alive[index]:
                    self.group.pool.write(layer, self._take_over(index, layer), records)

    def undo(self) -> None:
        while self._overwritten:
            self.group.pool.write(*self._overwritten[-1])
            self._overwritten.pop()

    def _take_over(self, index: int, layer: int) -> Array:
        """The pages of a sequence's earlier tokens, made its own and noted for `undo`."""
        table, count = self.tables[index], len(self.before[index].pages)
        (shared,) = np.nonzero(self.group.is_shared(table.pages[:count]))
        if len(shared):
            pages = table.pages.copy()
            promised = np.concatenate([each.pages for each in self.tables])
            pages[shared] = self.group.space.take(len(shared), promised[promised >= 0])
            for page, copy in zip(table.pages[shared].tolist(), pages[shared].tolist(), strict=True):
                self.group.pool.copy(page, copy)
            self.tables[index] = table = table._replace(pages=pages)
            self.group.mark_written(table, table.start)
            self.plan = self._planned()
        own = table.pages[:count]
        self._overwritten.append((layer, own, self.group.pool.read(layer, own)))
        return own

    def _planned(self) -> StepPlan:
        both = zip(self._counts, self.tables, strict=True)
        return StepPlan(tuple(SequencePlan(queries, new, *table[:3]) for (queries, new), table in both))
