"""Cut a step into slices, so that neither scratch nor the work of one submit grows with the prompt."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from edgeattn.plugin import SequencePlan, StepPlan


class Part(NamedTuple):
    """One sequence's share of a slice."""

    number: int
    sequence: SequencePlan
    queries: range
    """Among the sequence's, as is `appended`."""
    appended: range
    query_rows: slice
    """Among the step's, as is `key_rows`."""
    key_rows: slice

    @property
    def first_row(self) -> int:
        return int((self.query_rows if self.queries else self.key_rows).start)


def cut(plan: StepPlan, load: Callable[[int, int, int], float], band: int) -> Iterator[list[Part]]:
    """`load(tokens, queries, keys)` is the share of a slice that so much of one sequence takes.

    No slice has rows on both sides of a multiple of `band`. But for that, a sequence that needs several
    slices is cut the same whatever else the step holds.
    """
    if len(plan.sequences) == plan.queries == 1 and plan.appended <= 1:  # nothing to cut, so nothing to weigh
        yield [
            Part(0, plan.sequences[0], range(1), range(plan.appended), slice(0, 1), slice(0, plan.appended))
        ]
        return
    parts: list[Part] = []
    room = 1.0
    for index, (sequence, query_rows, key_rows) in enumerate(plan.rows()):
        for new, asked in _pieces(
            sequence, load, range(-query_rows.start % band or band, sequence.queries, band)
        ):
            needed = load(len(new), len(asked), sequence.length - sequence.start)
            part = Part(index, sequence, asked, new, _within(query_rows, asked), _within(key_rows, new))
            apart = parts and (
                parts[-1].number == index or parts[-1].first_row // band != part.first_row // band
            )
            if apart or (parts and needed > room):
                yield parts
                parts, room = [], 1.0
            parts.append(part)
            room -= needed
    if parts:
        yield parts


def _pieces(
    sequence: SequencePlan, load: Callable[[int, int, int], float], borders: range
) -> list[tuple[range, range]]:
    """Its new tokens and its queries: together if they fit, and otherwise the tokens first."""
    tokens, queries, keys = sequence.appended, sequence.queries, sequence.length - sequence.start
    if not tokens and not queries:
        return []
    if not borders and load(tokens, queries, keys) <= 1:
        return [(range(tokens), range(queries))]
    appends = _ranges(tokens, lambda count: load(count, 0, keys), borders)
    attends = _ranges(queries, lambda count: load(0, count, keys), borders)
    return [(new, range(0)) for new in appends] + [(range(0), asked) for asked in attends]


def _ranges(total: int, load: Callable[[int], float], borders: range) -> list[range]:
    size = 1 << total.bit_length()  # a power of two fills whole blocks
    while size > 1 and load(size) > 1:
        size //= 2
    starts = sorted({*range(0, total, size), *(border for border in borders if border < total)})
    return list(itertools.starmap(range, itertools.pairwise([*starts, total])))


def _within(rows: slice, part: range) -> slice:
    return slice(rows.start + part.start, rows.start + part.stop)
