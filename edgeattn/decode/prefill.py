"""Chunked prefill: which tokens of which prompts a step reads."""

from dataclasses import dataclass

import numpy as np

from edgeattn.cache import KVCache, RuntimeManager
from edgeattn.decode.capacity import Capacity
from edgeattn.decode.prefix_cache import WORTH_SHARING, PrefixCache, common_prefix
from edgeattn.decode.request import DecodeRequest, Prefill
from edgeattn.decode.snapshots import INTERVAL
from edgeattn.errors import memory_errors
from edgeattn.op import Array


@dataclass
class PromptChunk:
    """A request's part in a step: `window[start : start + size]`."""

    request: DecodeRequest
    prefill: Prefill
    cache: KVCache
    window: Array
    """The tokens that the model is to see. The cache holds those before `start`."""
    start: int
    first_wanted: int
    """The first of them whose logits are wanted."""
    size: int = 0

    @property
    def tokens(self) -> Array:
        return self.window[self.start : self.start + self.size]

    @property
    def most(self) -> int:
        """The size that it could use."""
        end = min([len(self.window), *(each for each in self.prefill.stops if each > self.start)])
        return min(end - self.start, self.prefill.chunk_size)

    @property
    def rows(self) -> int:
        """How many of its last tokens' logits are wanted."""
        return max(self.start + self.size - self.first_wanted, 0)

    def take(self, logits: Array) -> bool:
        """Keep its rows of a step's logits. Returns whether the request has all now."""
        request, prefill = self.request, self.prefill
        request.sequence.computed += self.size
        prefill.computed += self.size
        if self.rows == request.rows:
            request.logits = logits[0] if request.rows == 1 else logits
        elif self.rows:
            if not prefill.rows_done:
                with memory_errors():
                    request.logits = np.empty((request.rows, logits.shape[1]), np.float32)
            request.logits[prefill.rows_done : prefill.rows_done + self.rows] = logits
        prefill.rows_done += self.rows
        return prefill.rows_done == request.rows


def plan_chunks(
    requests: list[DecodeRequest],
    room: int,
    prefixes: PrefixCache,
    capacity: Capacity,
    manager: RuntimeManager,
) -> list[PromptChunk]:
    """Share `room` tokens among requests, which come oldest first.

    The oldest gets half, so that it cannot starve. The rest goes to the shortest first, so that a question
    does not wait for a document. One that lacks a single token gets it, as if it were decoding.
    """
    chunks: list[PromptChunk] = []
    for request in requests:
        chunk = _next_chunk(request, prefixes, capacity, manager)
        if not any(_waits_for(chunk, older, prefixes) for older in chunks):
            chunks.append(chunk)
    if oldest := next((each for each in chunks if each.most > 1), None):
        oldest.size = min(oldest.most, (room + 1) // 2)
        room -= oldest.size
    for chunk in sorted(chunks, key=lambda each: each.most):
        more = 1 if chunk.most == 1 else min(chunk.most - chunk.size, max(room, 0))
        chunk.size += more
        chunk.prefill.last_chunk = chunk.size
        room -= more
    return [each for each in chunks if each.size]


def begin(request: DecodeRequest, prefixes: PrefixCache) -> None:
    """Before a request's first step, so that it can be undone. Only once: memory may refuse the snapshot."""
    request.has_begun = True
    prefixes.snapshot(request.sequence)


def _next_chunk(
    request: DecodeRequest, prefixes: PrefixCache, capacity: Capacity, manager: RuntimeManager
) -> PromptChunk:
    sequence, prefill = request.sequence, request.prefill
    position = len(request.tokens) - request.rows + (prefill.rows_done if prefill else 0)
    window, skipped = capacity.window(sequence, request.tokens, position)
    cache = prefixes.align(sequence, window, position - skipped, manager)
    if not request.has_begun:
        begin(request, prefixes)
    if prefill is None:
        prefill = request.prefill = Prefill(sequence.limit, reused=skipped + len(cache))
    if prefixes.most_snapshots:
        prefill.stops.add((len(cache) // INTERVAL + 1) * INTERVAL)
        if request.settled - skipped < len(window):
            prefill.stops.add(request.settled - skipped)
        if sequence.known - len(cache) >= WORTH_SHARING:  # a third prompt may well part there too
            prefill.stops.add(sequence.known)
    return PromptChunk(request, prefill, cache, window, len(cache), position - skipped)


def _waits_for(chunk: PromptChunk, older: PromptChunk, prefixes: PrefixCache) -> bool:
    """Whether the older one is about to compute tokens whose cache this one could then share."""
    shared = min(common_prefix(chunk.window, older.window), chunk.first_wanted)
    worth_it = shared - max(chunk.start, older.start) >= WORTH_SHARING
    if not (worth_it and prefixes.same_angles(len(chunk.window), len(older.window))):
        return False
    if prefixes.most_snapshots:
        older.prefill.stops.add(shared)
    return True
