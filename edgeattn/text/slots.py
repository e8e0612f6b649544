"""Which tokens each cache holds, so that a prompt that starts like another reuses its pages.

Tokens are the truth, and a cache is only work that has been done on them: any cache can be dropped.

Some models, such as Phi-3, turn all of a sequence's keys by other angles once it is longer than their RoPE's
switch. So a cache serves only sequences that are on the same side of the switch as the one it was made for.
"""

import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from edgeattn.cache import CacheManager, KVCache
from edgeattn.errors import BadInput
from edgeattn.op import Array

NO_TOKENS: Array = np.empty(0, np.int32)
_MOST_SPARE = 8
_WORTH_SHARING = 16  # tokens; fewer are not worth the copy of a page


class Held(NamedTuple):
    cache: KVCache
    tokens: Array
    """The cache holds the first `len(cache)` of them, so a step that fails leaves nothing to put right.

    Its keys are those of a sequence of this length, however few of them it holds.
    """

    def shared(self, tokens: Array) -> int:
        return common_prefix(self.tokens[: len(self.cache)], tokens)


class Slot:
    """The cache of one conversation or answer."""

    def __init__(self, head: int) -> None:
        self.held: Held | None = None
        self.head = head
        """How many first tokens a slide should keep."""
        self.limit: int | None = None
        """How many tokens memory turned out to hold."""
        self.computed = 0
        """Tokens that the model has run for it, ever."""
        self.dropped = 0
        """Tokens that a slide had taken out of view for its latest logits."""


class Slots:
    def __init__(self, spare_tokens: int, rope_switch: int | None) -> None:
        """Caches of finished answers are kept for reuse, up to `spare_tokens` in all."""
        self._all: list[weakref.ref[Slot]] = []
        self._spare: list[Slot] = []
        self._spare_tokens, self._rope_switch = spare_tokens, rope_switch

    def new(self, head: int = 0) -> Slot:
        slot = Slot(head)
        self._all.append(weakref.ref(slot, self._all.remove))  # each is atomic, for any thread
        return slot

    def same_angles(self, length: int, other: int) -> bool:
        """Whether sequences of these two lengths have the same keys for the tokens that they share."""
        switch = self._rope_switch
        return switch is None or (length > switch) == (other > switch)

    def align(self, slot: Slot, tokens: Array, most: int, manager: CacheManager) -> KVCache:
        """The slot's cache, with as many as can be had of the first `most` tokens and nothing else."""
        wanted = tokens[:most]
        own, cache = _cut(self._usable(slot, tokens), wanted, fork=False) or (0, manager.new())
        if most - own >= _WORTH_SHARING:
            others = [
                held for each in self._slots() if each is not slot and (held := self._usable(each, tokens))
            ]
            best = max(others, key=lambda held: held.shared(wanted), default=None)
            if best and best.shared(wanted) - own >= _WORTH_SHARING:
                own, cache = _cut(best, wanted, fork=True) or (own, cache)
        slot.held = Held(cache, tokens)
        return cache

    def retire(self, slot: Slot) -> None:
        """Its owner is done with it. It stays until its room is needed."""
        if slot.held is None:
            return
        spare, room = [slot], self._spare_tokens - len(slot.held.cache)
        for other in self._spare:
            if other.held is None:
                continue
            length = len(other.held.cache)
            shared = slot.held.shared(other.held.tokens) if self._usable(slot, other.held.tokens) else 0
            if length - shared >= _WORTH_SHARING and length <= room:
                spare.append(other)
                room -= length
        self._spare = spare[:_MOST_SPARE]

    def drop_spare(self) -> None:
        for slot in self._spare:
            drop(slot)
        self._spare = []

    def drop_all(self) -> None:
        for slot in self._slots():
            drop(slot)

    def _usable(self, slot: Slot, tokens: Array) -> Held | None:
        held = slot.held
        return held if held and self.same_angles(len(held.tokens), len(tokens)) else None

    def _slots(self) -> list[Slot]:
        return [slot for each in self._all.copy() if (slot := each())]


def drop(slot: Slot) -> None:
    held, slot.held = slot.held, None
    if held:
        held.cache.close()


def common_prefix(a: Array, b: Array) -> int:
    length = min(len(a), len(b))
    (differ,) = (a[:length] != b[:length]).nonzero()
    return int(differ[0]) if len(differ) else length


def _cut(held: Held | None, tokens: Array, *, fork: bool) -> tuple[int, KVCache] | None:
    """None if a sliding window has dropped what the tokens after the cut would attend to."""
    if held:
        length, cache = held.shared(tokens), held.cache.fork() if fork else held.cache
        with suppress(BadInput):
            if length < len(cache):
                cache.truncate(length)
            return length, cache
    return None
