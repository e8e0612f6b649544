"""How long a sequence may get, and what happens to one that is longer: an error, or a slide."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Protocol, runtime_checkable

from edgeattn.decode import slide
from edgeattn.decode.decoder import Decoder
from edgeattn.decode.prefix_cache import CachedSequence
from edgeattn.errors import ContextFull, OutOfMemory, OverBudget
from edgeattn.op import Array
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin.memory import format_bytes

_log = logging.getLogger("edgeattn")


@runtime_checkable
class SizesSteps(Protocol):
    """A pool that knows what a step takes beside its pages."""

    def working_memory(self, keys: int) -> dict[object, int]:
        """The most bytes for a step like the last, if its one token saw that many keys.

        They are by their holder, which pools may share.
        """


def sliding_room(decoder: Decoder, budget: int, most: int) -> int:
    """How many tokens, up to `most`, leave room in the budget for a step of one token.

    Any prompt can be read in such steps, so a lone sequence slides here however it is fed.
    """
    manager, layers = decoder.manager, decoder.manifest.attentions
    windows = {manager.pool(each.layer)[0]: each.window for each in layers if not each.shared}

    def nbytes(tokens: int) -> int:
        pages, working = manager.nbytes_for(tokens), dict[object, int]()
        for pool, window in windows.items():
            if window and tokens > window:
                pages += pool.page_nbytes  # a window seldom starts where a page does
            if isinstance(pool, SizesSteps):
                # Twice a window's keys span as many of a kernel's blocks as it does, wherever it starts.
                working |= pool.working_memory(min(tokens, 2 * (window or tokens)))
        return pages + sum(working.values())

    if sized := any(isinstance(pool, SizesSteps) for pool in windows):
        with suppress(MemoryError), closing(manager.new()) as cache:
            decoder.forward([(cache, [0])])
    room = bisect_right(range(1, most + 1), budget, key=nbytes)
    if sized:
        manager.trim()
    return room if room >= slide.LEAST_LIMIT else most


class Capacity:
    def __init__(
        self, context: int | None, budget: int | None, slides: bool, nbytes_for: Callable[[int], int]
    ) -> None:
        """`nbytes_for` gives what the cache of that many tokens takes."""
        self.context, self.slides = context, slides
        self._budget, self._nbytes_for = budget, nbytes_for
        self.tokens = context or MAX_TOKENS
        """How many both the context and the budget hold."""
        if budget is not None:
            self.tokens = bisect_right(range(1, self.tokens + 1), budget, key=nbytes_for)

    def require(self, tokens: int) -> None:
        """Refuse at once what can never fit."""
        if self.slides:
            return
        if self.context is not None and tokens > self.context:
            raise ContextFull(
                f"{tokens} tokens are beyond the model's context of {self.context}: shorten the prompt"
                + ", or set on_full to slide" * slide.keeps_most(tokens, self.tokens),
                about="on_full",
            )
        if self._budget is not None and self._nbytes_for(tokens) > self._budget:
            why = f"which passes the budget of {format_bytes(self._budget)}"
            raise self._full(tokens, self.tokens, why, OverBudget)

    def exhausted(self, tokens: int, held: int, cause: MemoryError) -> OutOfMemory:
        """The error for a sequence of which memory held only so much."""
        kind = OverBudget if isinstance(cause, OverBudget) else OutOfMemory
        error = self._full(tokens, held, f"but {str(cause).partition(': ')[0]}", kind)
        error.__cause__ = cause
        return error

    def window(self, sequence: CachedSequence, tokens: Array, position: int) -> slide.Window:
        return slide.window(tokens, position, sequence.head, self._limit(sequence))

    def shorten(self, sequence: CachedSequence, held: int) -> bool:
        """Slide from now on at the length that memory did hold, if that is allowed."""
        if not self.slides or held < slide.LEAST_LIMIT:
            return False
        sequence.limit = held
        return True

    def count_dropped(self, sequence: CachedSequence, length: int) -> None:
        """Warn at a sequence's first slide, and again where one text pushes out more than a slide's worth."""
        if not (limit := self._limit(sequence)):
            return
        before, sequence.dropped = sequence.dropped, slide.skipped(length - 1, sequence.head, limit)
        if sequence.dropped - before > (limit // 2 if before else 0):
            _log.warning(
                f"the cache is full: a slide dropped {sequence.dropped} of {length} tokens, "
                "and the model sees only the first and the latest"
            )

    def _limit(self, sequence: CachedSequence) -> int | None:
        return (sequence.limit or self.tokens) if self.slides else None

    def _full(self, tokens: int, room: int, why: str, kind: type[OutOfMemory]) -> OutOfMemory:
        """`room` is how many tokens fit."""
        needed = format_bytes(self._nbytes_for(tokens))
        first = "raise the budget" if kind is OverBudget else "free some memory"
        second = "set on_full to slide" if slide.keeps_most(tokens, room) else "shorten the prompt"
        if self.slides:
            second = "close a conversation"
        return kind(f"{tokens} tokens need {needed} of cache, {why}: {first}, or {second}", about="on_full")
