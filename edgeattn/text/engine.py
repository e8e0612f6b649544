"""The logits that follow some tokens, whatever it takes: reuse, smaller slices, another backend, a slide."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import NamedTuple, TypeAlias

import numpy as np

from edgeattn import forks
from edgeattn.cache import KVCache
from edgeattn.errors import BadInput, DeviceLost, OutOfMemory, OverBudget
from edgeattn.op import Array
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin.memory import format_bytes
from edgeattn.text import slide
from edgeattn.text.runner import Runner
from edgeattn.text.slots import Held, Slot, Slots, drop

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with what is being done, how much of it is, and how much there is."""

_log = logging.getLogger("edgeattn")
_SPARE_TOKENS = 8192
_SMALL_SLICE = 128


class _Work(NamedTuple):
    cache: KVCache
    tokens: Array
    """What the cache lacks."""
    unwanted: int
    """How many of them come before the first whose logits are wanted."""
    length: int
    """The sequence's, once they are all in."""


class Engine:
    def __init__(
        self, runner: Runner, context: int | None, budget: int | None, slides: bool, progress: Progress | None
    ) -> None:
        self.runner = runner
        self.slots = Slots(_SPARE_TOKENS, runner.decoder.rope_switch)
        self.lock = forks.lock()
        self.context, self.slides = context, slides
        self._budget = budget
        self._progress = progress and partial(progress, "Reading the prompt")
        self._room = context or MAX_TOKENS
        """How many tokens both the context and the budget hold."""
        if budget is not None:
            lengths = range(1, self._room + 1)
            self._room = bisect_right(lengths, budget, key=runner.decoder.manager.nbytes_for)
        self._limit = self._room if slides else None

    def require_room(self, tokens: int) -> None:
        """Refuse at once what can never fit."""
        manager = self.runner.decoder.manager
        if self.slides:
            return
        if self.context is not None and tokens > self.context:
            raise BadInput(
                f"{tokens} tokens are beyond the model's context of {self.context}: shorten the prompt"
                + ", or set on_full to slide" * slide.keeps_most(tokens, self._room),
                about="on_full",
            )
        if self._budget is not None and manager.nbytes_for(tokens) > self._budget:
            why = f"which passes the budget of {format_bytes(self._budget)}"
            raise self._full(tokens, self._room, why, OverBudget)

    def logits(self, slot: Slot, tokens: Array, rows: int = 1) -> Array:
        """float32 (rows, vocab): what follows each of the last `rows` tokens."""
        with self.lock:
            self.require_room(len(tokens))
            limit = slot.limit
            try:
                logits = self._persist(slot, tokens, rows)
            except BaseException:
                slot.limit = limit
                raise
            self._count_dropped(slot, len(tokens))
            return logits

    def next_logits(self, slot: Slot, before: Array, tokens: Array) -> Array:
        """float32 (vocab,) after `tokens`, which start with `before`.

        It is quick where they are one more than the slot has just computed, and all goes well.
        """
        with self.lock:
            held, count = slot.held, len(tokens)
            limit = slot.limit or self._limit or self.context or MAX_TOKENS
            if (
                held
                and held.tokens is before
                and len(held.cache) == len(before) == count - 1 < limit
                and self.slots.same_angles(count - 1, count)
            ):
                try:
                    slot.held = Held(held.cache, tokens)
                    logits = self.runner.decoder.decode(held.cache, tokens.item(-1))
                    slot.computed += 1
                    return logits
                except DeviceLost as error:
                    if not self.runner.move(error, self.slots.drop_all):
                        raise
                except MemoryError:
                    pass  # `logits` has the remedies
            return self.logits(slot, tokens)[0]  # type: ignore[no-any-return]

    def step(self, wanted: Sequence[tuple[Slot, Array]], room: int) -> list[Array | None]:
        """One step for many sequences: a token for each, and up to `room` more, first come first served.

        Gives the logits of those that reached their end. It raises OutOfMemory so that some can wait.
        """
        with self.lock:
            tidied = False
            while True:
                try:
                    return self._step(wanted, room)
                except DeviceLost as error:
                    if not self.runner.move(error, self.slots.drop_all):
                        raise
                except MemoryError:
                    if tidied:
                        raise
                    tidied = self.tidy()

    def rewind(self, slot: Slot, tokens: Array) -> None:
        """Let go of the pages that these tokens do not need, so that other sequences can have them.

        What stays is what a sequence of just the cache's length would have, so it can be saved as it is.
        """
        with self.lock:
            if slot.held:
                window = self._window(slot, tokens, len(tokens) - 1).tokens
                cache = self.slots.align(slot, window, len(window), self.runner.decoder.manager)
                if not self.slots.same_angles(len(cache), len(window)):
                    drop(slot)

    def tidy(self) -> bool:
        """Free all that no one holds."""
        self.slots.drop_spare()
        with suppress(MemoryError, DeviceLost):  # a device needs room even to shrink
            self.runner.decoder.manager.trim()
        return True

    def close(self) -> None:
        with self.lock:
            self.slots.drop_all()
            self.runner.close()

    def _persist(self, slot: Slot, tokens: Array, rows: int) -> Array:
        parts: list[Array] = []
        position, size, tidied, start = len(tokens) - rows, MAX_TOKENS, False, None
        while position < len(tokens):
            work = self._work(slot, tokens, position)
            start = position - work.unwanted if start is None else start
            every = rows > 1 and not work.unwanted
            piece = work.tokens[: min(size, work.unwanted) if rows > 1 and work.unwanted else size]
            try:
                progress = self._progress if len(piece) > _SMALL_SLICE else None
                out = self.runner.decoder.forward(
                    [(work.cache, piece)], lengths=[work.length], all_logits=every, progress=progress
                )
            except DeviceLost as error:
                if not self.runner.move(error, self.slots.drop_all):
                    raise
                continue
            except MemoryError as error:
                if not tidied:
                    tidied = self.tidy()
                elif len(piece) > 1:
                    size = min(len(piece) // 2, _SMALL_SLICE)
                elif self.runner.move(error, self.slots.drop_all) or self._shorten(slot, len(work.cache)):
                    size, tidied = MAX_TOKENS, False
                else:
                    room = len(work.cache)
                    self.rewind(slot, tokens[:start])
                    self.tidy()
                    kind = OverBudget if isinstance(error, OverBudget) else OutOfMemory
                    why = f"but {str(error).partition(': ')[0]}"
                    raise self._full(len(tokens), room, why, kind) from error
                continue
            slot.computed += len(piece)
            if len(piece) > work.unwanted:
                parts.append(out)
                position += len(out)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _step(self, wanted: Sequence[tuple[Slot, Array]], room: int) -> list[Array | None]:
        pieces, lengths, ended = [], [], []
        for slot, tokens in wanted:
            work = self._work(slot, tokens, len(tokens) - 1)
            extra = min(work.unwanted, room)
            room -= extra
            pieces.append((work.cache, work.tokens[: extra + 1]))
            lengths.append(work.length)
            ended.append(extra == work.unwanted)
        out = self.runner.decoder.forward(pieces, lengths=lengths)
        for slot, tokens in compress(wanted, ended):
            self._count_dropped(slot, len(tokens))
        return [row if end else None for row, end in zip(out, ended, strict=True)]

    def _work(self, slot: Slot, tokens: Array, position: int) -> _Work:
        window = self._window(slot, tokens, position)
        first = position - window.skipped
        cache = self.slots.align(slot, window.tokens, first, self.runner.decoder.manager)
        held = len(cache)
        return _Work(cache, window.tokens[held:], first - held, len(window.tokens))

    def _window(self, slot: Slot, tokens: Array, position: int) -> slide.Window:
        return slide.window(tokens, position, slot.head, slot.limit or self._limit)

    def _count_dropped(self, slot: Slot, length: int) -> None:
        """Warn at a sequence's first slide, and again where one text pushes out more than a slide's worth."""
        if not (limit := slot.limit or self._limit):
            return
        before, slot.dropped = slot.dropped, slide.skipped(length - 1, slot.head, limit)
        if slot.dropped - before > (limit // 2 if before else 0):
            _log.warning(
                f"the cache is full: a slide dropped {slot.dropped} of {length} tokens, "
                "and the model sees only the first and the latest"
            )

    def _shorten(self, slot: Slot, held: int) -> bool:
        """Slide from now on at the length that memory did hold."""
        if not self.slides or held < slide.LEAST_LIMIT:
            return False
        slot.limit = held
        return True

    def _full(self, tokens: int, room: int, why: str, kind: type[OutOfMemory]) -> OutOfMemory:
        """`room` is how many tokens fit."""
        needed = format_bytes(self.runner.decoder.manager.nbytes_for(tokens))
        first = "raise the budget" if kind is OverBudget else "free some memory"
        second = "set on_full to slide" if slide.keeps_most(tokens, room) else "shorten the prompt"
        if self.slides:
            second = "close a conversation"
        return kind(f"{tokens} tokens need {needed} of cache, {why}: {first}, or {second}", about="on_full")
