"""Which tokens each cache holds, so that a prompt that starts like another reuses its pages.

Tokens are the truth, and a cache is only work that has been done on them: any cache can be dropped.
A cache that cannot be truncated goes back to one of its sequence's snapshots.

Some models, such as Phi-3, turn all of a sequence's keys by other angles once it is longer than their RoPE's
switch. So a cache serves only sequences that are on the same side of the switch as the one it was made for.
"""

import weakref
from collections.abc import Iterable

import numpy as np

from edgeattn.cache import KVCache, RuntimeManager
from edgeattn.decode import snapshots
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
        self.snapshots: list[KVCache] = []
        """Forks of the cache as it once was, the shortest first. They never step, and may be shared."""
        self.fallback: KVCache | None = None
        """One more, from before the latest few tokens, for as long as those may be taken back."""
        self.known = 0
        """How many first tokens it had in common with any sequence, when it was last aligned."""
        self.head = head
        """How many first tokens a slide should keep."""
        self.limit: int | None = None
        """How many tokens memory turned out to hold."""
        self.computed = 0
        """Tokens that the model has run for it, ever."""
        self.dropped = 0
        """Tokens that a slide had taken out of view for its latest logits."""

    @property
    def caches(self) -> list[KVCache]:
        """The shortest first."""
        return sorted(filter(None, [*self.snapshots, self.fallback, self.cache]), key=len)

    @property
    def cached_tokens(self) -> Array:
        return self.tokens[: len(caches[-1])] if (caches := self.caches) else NO_TOKENS

    def hold(self, cache: KVCache, tokens: Array, snapshots: Iterable[KVCache] = ()) -> None:
        # An interrupt must not leave one cache with another's tokens.
        self.cache, self.fallback, self.snapshots = None, None, []
        self.tokens = tokens
        self.cache, self.snapshots = cache, sorted(snapshots, key=len)

    def drop(self) -> None:
        cache, self.cache, self.fallback, self.snapshots = self.cache, None, None, []
        if cache:
            cache.close()


class PrefixCache:
    """Knows every live sequence, and keeps the latest finished ones alive."""

    def __init__(self, rope_switch: int | None, manager: RuntimeManager, budget: int | None) -> None:
        self.most_snapshots = snapshots.most_snapshots(manager, budget)
        """Of all sequences together."""
        self.needs_fallbacks = manager.snapshot_nbytes > 0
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

    def align(self, sequence: CachedSequence, tokens: Array, most: int, manager: RuntimeManager) -> KVCache:
        """The sequence's cache, with as many as can be had of the first `most` tokens and nothing else."""
        known = min(self._shared(sequence, tokens), most)
        lender, (length, origin) = sequence, nearest(sequence, known, manager)
        kept = {len(each): each for each in sequence.snapshots if len(each) <= length}
        fallback = sequence.fallback if sequence.fallback and len(sequence.fallback) <= length else None
        if most >= (least := length + WORTH_SHARING):
            for other in self._sequences():
                if other is not sequence and (shared := min(self._shared(other, tokens), most)) >= least:
                    known = max(known, shared)
                    if (found := nearest(other, shared, manager))[0] >= least:
                        lender, (length, origin), least = other, found, found[0] + 1
        kept |= {len(each): each for each in lender.snapshots if len(each) <= length}

        cache = manager.new() if origin is None else origin if origin is sequence.cache else origin.fork()
        if length < len(cache):
            sequence.fallback, sequence.snapshots = None, []  # none may be longer than the cache
            cache.truncate(length)
        sequence.hold(cache, tokens, kept.values())
        sequence.known, sequence.fallback = known, fallback
        return cache

    def snapshot(self, sequence: CachedSequence) -> None:
        """Let the sequence come back to where its cache is now."""
        if self.most_snapshots and (forks := _with_snapshot(sequence)):
            sequence.snapshots = snapshots.without_old_turns(forks, self.most_snapshots)
            self._thin(sequence)

    def drop_a_snapshot(self, latest: CachedSequence) -> bool:
        """When memory is short. Returns whether there was one.

        The end of the oldest finished sequence goes first, since that frees pages too. One from the middle
        of a sequence frees only its own states, which may be tiny.
        """
        live = {x for each in self._sequences() if each not in self._retired for x in each.snapshots}
        for sequence in reversed(self._retired):
            if sequence.snapshots and sequence.snapshots[-1] not in live:
                sequence.snapshots = sequence.snapshots[:-1]
                return True
        return self._drop_least_useful(latest)

    def retire(self, sequence: CachedSequence) -> None:
        """Its owner is done with it. It stays until its room is needed."""
        if sequence.cache is None:
            return
        retired, room = [sequence], _MOST_RETIRED_TOKENS - len(sequence.cache)
        for other in self._retired:
            own = len(other.cached_tokens) - max(self._shared(each, other.tokens) for each in retired)
            if WORTH_SHARING <= own <= room:
                retired.append(other)
                room -= own
        for other in self._retired:
            if other not in retired[:_MOST_RETIRED]:
                other.drop()
        self._retired = retired[:_MOST_RETIRED]
        if self.most_snapshots:  # its cache takes as much as one, so it counts as one
            sequence.snapshots, sequence.fallback, sequence.cache = _with_snapshot(sequence), None, None
            self._thin(sequence)

    def drop_spare(self) -> None:
        """All that is kept only in case it is wanted again."""
        for sequence in self._sequences():
            sequence.fallback, sequence.snapshots = None, []
        for sequence in self._retired:
            sequence.drop()
        self._retired = []

    def drop_all(self) -> None:
        for sequence in self._sequences():
            sequence.drop()

    def _thin(self, latest: CachedSequence) -> None:
        count = len({each for sequence in self._sequences() for each in sequence.snapshots})
        for _ in range(count - self.most_snapshots):
            self._drop_least_useful(latest)

    def _drop_least_useful(self, latest: CachedSequence) -> bool:
        """Of any sequence, if there is one. Those of the last turn of `latest` go last."""
        sequences = [each for each in self._sequences() if each.snapshots]
        listed = (snapshots.Listed(each.snapshots, len(each.tokens)) for each in sequences)
        dropped = snapshots.least_useful(listed, latest.snapshots)
        for sequence in sequences:
            sequence.snapshots = [each for each in sequence.snapshots if each is not dropped]
        return dropped is not None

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


def nearest(source: CachedSequence, most: int, manager: RuntimeManager) -> tuple[int, KVCache | None]:
    """How many of its first `most` tokens the source can go back to, and with which of its caches."""
    for cache in reversed(source.caches):
        if manager.can_truncate(cache, length := min(len(cache), most)):
            return length, cache
    return 0, None


def _with_snapshot(sequence: CachedSequence) -> list[KVCache]:
    cache, before = sequence.cache, sequence.snapshots
    is_new = cache and len(cache) > (len(before[-1]) if before else 0)
    return [*before, cache.fork()] if cache and is_new else before
