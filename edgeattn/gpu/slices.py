"""Cut a step into slices, so that neither scratch nor the work of one submit grows with the prompt."""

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


def cut(plan: StepPlan, load: Callable[[int, int, int], float]) -> Iterator[list[Part]]:
    """`load(tokens, queries, keys)` is the share of a slice that so much of one sequence takes.

    A sequence that needs several slices is cut the same whatever else the step holds.
    """
    parts: list[Part] = []
    room = 1.0
    for index, (sequence, query_rows, key_rows) in enumerate(plan.rows()):
        for new, asked in _pieces(sequence, load):
            needed = load(len(new), len(asked), sequence.length - sequence.start)
            if parts and (needed > room or parts[-1].number == index):
                yield parts
                parts, room = [], 1.0
            parts.append(
                Part(index, sequence, asked, new, _within(query_rows, asked), _within(key_rows, new))
            )
            room -= needed
    if parts:
        yield parts


def _pieces(sequence: SequencePlan, load: Callable[[int, int, int], float]) -> list[tuple[range, range]]:
    """Its new tokens and its queries: together if they fit, and otherwise the tokens first."""
    tokens, queries, keys = sequence.appended, sequence.queries, sequence.length - sequence.start
    if not tokens and not queries:
        return []
    if load(tokens, queries, keys) <= 1:
        return [(range(tokens), range(queries))]
    appends = _ranges(tokens, lambda count: load(count, 0, keys))
    attends = _ranges(queries, lambda count: load(0, count, keys))
    return [(new, range(0)) for new in appends] + [(range(0), asked) for asked in attends]


def _ranges(total: int, load: Callable[[int], float]) -> list[range]:
    size = 1 << total.bit_length()  # a power of two fills whole blocks
    while size > 1 and load(size) > 1:
        size //= 2
    return [range(start, min(start + size, total)) for start in range(0, total, size)]


def _within(rows: slice, part: range) -> slice:
    return slice(rows.start + part.start, rows.start + part.stop)
