"""What the cache manager tells a pool: the shape of its pages, and which pages each step uses."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import KV, STORAGE, Array
from edgeattn.op.rounding import ceil_div

PAGE_SIZES = (16, 32, 64)
# The tokens that never age, in whole pages of any size. Most of a model's attention goes to them.
FIRST_TOKENS, LATEST_TOKENS = 64, 128
TOKEN_FLOATS = ("key_scales", "key_weights", "value_scales")
"""The fields of a quantized page that have a float for each token."""


@dataclass(frozen=True)
class PageLayout:
    layers: int
    kv_heads: int
    head_dim: int
    value_dim: int
    kv: KV
    page_size: int = 64
    """Tokens in a page: one of PAGE_SIZES."""
    chunk_pages: int = 1
    """The pool grows and shrinks by multiples of this."""

    @cached_property
    def record(self) -> np.dtype[np.void]:
        """One kv head of one page of one layer, in the form that backends and files exchange.

        In int8 and int4, with t a token of the page (`edgeattn.plugin.records` writes and reads it):

            key[t]   = key_scales[t] * keys[t] + key_weights[t] * key_offset
            value[t] = value_scales[t] * values[t]

        In int4 those are the key and value after `edgeattn.op.hadamard.rotate`. An empty field says so.
        """
        element = np.dtype(STORAGE[self.kv].element).newbyteorder("<")
        fields: list[tuple[str, np.dtype[np.generic] | str, tuple[int, ...]]] = [
            ("keys", element, (self.page_size, self.head_dim)),
            ("values", element, (self.page_size, self.value_dim)),
        ]
        if STORAGE[self.kv].quantized:
            fields += [(name, "<f4", (self.page_size,)) for name in TOKEN_FLOATS]
            fields += [("key_offset", "<f4", (self.head_dim,))]
        if STORAGE[self.kv].ages:
            fields += [("rotated", "u1", (0,))]
        return np.dtype(fields)

    @cached_property
    def aged_record(self) -> np.dtype[np.void]:
        """The same of a page that has aged (`edgeattn.plugin.ageing` writes and reads it).

        The floats are bfloat16. Channel c has a 4-bit code in byte c // 2, in the low bits if c is even, and
        `2 * code - 15` stands where int8 has its byte.
        """
        tokens = self.page_size
        return np.dtype(
            [
                ("keys", "u1", (tokens, ceil_div(self.head_dim, 2))),
                ("values", "u1", (tokens, ceil_div(self.value_dim, 2))),
                *((name, "<u2", (tokens,)) for name in TOKEN_FLOATS),
                ("key_offset", "<u2", (self.head_dim,)),
            ]
        )

    def due_to_age(self, length: int) -> range:
        """Which pages of a sequence of this length should have 4 bits, counted from its token 0."""
        first = FIRST_TOKENS // self.page_size
        end = (length - LATEST_TOKENS) // self.page_size if STORAGE[self.kv].ages else 0
        return range(first, max(first, end))


class SequencePlan(NamedTuple):
    """One sequence's part in a step. Token t lies in page `pages[(t - start) // page_size]`."""

    queries: int
    """Its rows of q, which stand at the last positions. May be 0, or more than `length`."""
    appended: int
    """Its rows of k and v, which become tokens `length - appended` to `length - 1`. May be 0."""
    length: int
    start: int
    """A multiple of the page size. Earlier tokens were dropped, and lie behind the window of every query."""
    pages: Array
    """int32. In an `AgeingPool` some are negative: `~n` is aged page n. Those follow each other."""


class StepPlan:
    """Made once a step. Every layer of a pool gets the same object, so identity tells that a step is new.

    Sequences may share pages, but never a page that one of them appends to at a slot that another reads.
    """

    def __init__(self, sequences: tuple[SequencePlan, ...]) -> None:
        self.sequences = sequences
        self.queries = self.appended = 0
        for sequence in sequences:
            self.queries += sequence.queries
            self.appended += sequence.appended

    @cached_property
    def without_appends(self) -> "StepPlan":
        """For an attention that shares the keys and values which another has just appended."""
        return StepPlan(tuple(each._replace(appended=0) for each in self.sequences))

    def for_last_rows(self, rows: Sequence[int]) -> "StepPlan":
        """`without_appends`, with only these rows of q. They are in order, and end their sequences."""
        if len(rows) == self.queries:
            return self.without_appends
        sequences, first = [], 0
        for sequence, own, _ in self.rows():
            end = bisect_left(rows, own.stop)
            if list(rows[first:end]) != [*range(own.stop - end + first, own.stop)]:
                raise BadInput("this model gives logits only for the last tokens of each sequence in a step")
            sequences.append(sequence._replace(queries=end - first, appended=0))
            first = end
        return StepPlan(tuple(sequences))

    def rows(self) -> Iterator[tuple[SequencePlan, slice, slice]]:
        """Each sequence with its rows of q, and of k and v."""
        query = new = 0
        for sequence in self.sequences:
            yield sequence, slice(query, query + sequence.queries), slice(new, new + sequence.appended)
            query += sequence.queries
            new += sequence.appended
