"""Which tokens each cache holds, so that a prompt that starts like another reuses its pages.

Tokens are the truth, and a cache is only work that has been done on them: any cache can be dropped.

Some models, such as Phi-3, turn all of a sequence's keys by other angles once it is longer than their RoPE's
switch. So a cache serves only sequences that are on the same side of the switch as the one it was made for.
"""

import weakref
from contextlib import suppress

import numpy as np

from edgeattn.cache import CacheManager, KVCache
from edgeattn.errors import BadInput
from edgeattn.op import Array

NO_TOKENS: Array = np.empty(0, np.int32)
WORTH_SHARING = 16  # tokens; fewer are not worth the copy of a page
_MOST_RETIRED, _MOST_RETIRED_TOKENS = 8, 8192


class CachedSequence:
    """The cache of one conversation or answer."""

    def __init__(self, head: int) -> None:
        self.cache: KVCache | None = None
        self.tokens = NO_TOKENS
        """The cache holds the first `len(cache)` of them, so a step that fails leaves nothing to put right.

        Its keys are those of a sequence of this length, however few of them it holds.
        """
        self.head = head
        """How many first tokens a slide should keep."""
        self.limit: int | None = None
        """How many tokens memory turned out to hold."""
        self.computed = 0
        """Tokens that the model has run for it, ever."""
        self.dropped = 0
        """Tokens that a slide had taken out of view for its latest logits."""

    @property
    def cached_tokens(self) -> Array:
        return self.tokens[: len(self.cache)] if self.cache else NO_TOKENS

    def hold(self, cache: KVCache, tokens: Array) -> None:
        self.cache = None  # an interrupt must not leave one cache with another's tokens
        self.tokens = tokens
        self.cache = cache

    def drop(self) -> None:
        cache, self.cache = self.cache, None
        if cache:
            cache.close()


class PrefixCache:
    """Knows every live sequence, and keeps the latest finished ones alive."""

    def __init__(self, rope_switch: int | None) -> None:
        self._all: list[weakref.ref[CachedSequence]] = []
        self._retired: list[CachedSequence] = []
        self._rope_switch = rope_switch

    def new(self, head: int = 0) -> CachedSequence:
        sequence = CachedSequence(head)
        self._all.append(weakref.ref(sequence, self._all.remove))  # each is atomic, for any thread
        return sequence

    def same_angles(self, length: int, other: int) -> bool:
        """Whether sequences of these two lengths have the same keys for the tokens that they share."""
        switch = self._rope_switch
        return switch is None or (length > switch) == (other > switch)

    def align(self, sequence: CachedSequence, tokens: Array, most: int, manager: CacheManager) -> KVCache:
        """The sequence's cache, with as many as can be had of the first `most` tokens and nothing else."""

        def reusable(source: CachedSequence) -> int:
            return min(self._shared(source, tokens), most)

        cache = _truncated(sequence.cache, reusable(sequence)) or manager.new()
        if most >= (least := len(cache) + WORTH_SHARING):
            best = max(self._sequences(), key=lambda each: 0 if each is sequence else reusable(each))
            if best.cache and best is not sequence and (length := reusable(best)) >= least:
                cache = _truncated(best.cache.fork(), length) or cache
        sequence.hold(cache, tokens)
        return cache

    def retire(self, sequence: CachedSequence) -> None:
        """Its owner is done with it. It stays until its room is needed."""
        if sequence.cache is None:
            return
        retired, room = [sequence], _MOST_RETIRED_TOKENS - len(sequence.cache)
        for other in self._retired:
            length = len(other.cached_tokens)
            if length - self._shared(sequence, other.tokens) >= WORTH_SHARING and length <= room:
                retired.append(other)
                room -= length
        self._retired = retired[:_MOST_RETIRED]

    def drop_retired(self) -> None:
        for sequence in self._retired:
            sequence.drop()
        self._retired = []

    def drop_all(self) -> None:
        for sequence in self._sequences():
            sequence.drop()

    def _shared(self, source: CachedSequence, tokens: Array) -> int:
        """How many of these tokens have their keys in the source's cache."""
        usable = self.same_angles(len(source.tokens), len(tokens))
        return common_prefix(source.cached_tokens, tokens) if usable else 0

    def _sequences(self) -> list[CachedSequence]:
        return [sequence for each in self._all.copy() if (sequence := each())]


def common_prefix(a: Array, b: Array) -> int:
    length = min(len(a), len(b))
    (differ,) = (a[:length] != b[:length]).nonzero()
    return int(differ[0]) if len(differ) else length


def _truncated(cache: KVCache | None, length: int) -> KVCache | None:
    """None if a sliding window has dropped what the tokens after the cut would attend to."""
    with suppress(BadInput):
        if cache and length < len(cache):
            cache.truncate(length)
        return cache
    return None
