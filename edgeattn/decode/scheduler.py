"""Continuous batching. Each step gives a token to every request that is decoding, and reads some prompts.

    request = DecodeRequest(scheduler.prefixes.new())
    scheduler.add(request, tokens)         # from any thread, also during a step
    for each in scheduler.step(): ...      # or `wait([request])`, which steps until it is served
    scheduler.add(request, longer_tokens)  # for each further token; the request keeps its age
    scheduler.cancel(request)              # always, at its end

The scheduler has no thread of its own. Whoever waits runs the step, for everyone.
"""

import time
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from threading import Event, get_ident

from edgeattn import forks
from edgeattn.cache import KVCache
from edgeattn.decode.capacity import Capacity, sliding_room
from edgeattn.decode.decoding import decoding_cache, plan_decode, room_for_drafts
from edgeattn.decode.failover import Failover
from edgeattn.decode.fair_lock import FairLock
from edgeattn.decode.prefill import PromptChunk, plan_chunks
from edgeattn.decode.prefix_cache import CachedSequence, PrefixCache
from edgeattn.decode.request import DecodeRequest
from edgeattn.decode.snapshots import INTERVAL
from edgeattn.errors import BadInput, DeviceLost, Error
from edgeattn.op import Array
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.progress import Progress

MAX_BATCH = 32
_SMALL_CHUNK = 128
_FRUGAL_CHUNK = 64  # which is still read nearly as fast
_LONGEST_PAUSE = 0.005  # seconds
_PLACE_KEPT = 1.0  # seconds

_schedulers: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()


class Scheduler:
    def __init__(
        self,
        failover: Failover,
        *,
        context: int | None,
        budget: int | None = None,
        slides: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self.failover = failover
        self.capacity = Capacity(context, budget, slides, lambda n: failover.decoder.manager.nbytes_for(n))
        if slides and budget is not None:
            self.capacity.tokens = sliding_room(failover.decoder, budget, self.capacity.tokens)
        self.prefixes = PrefixCache(failover.decoder.rope_switch, failover.decoder.manager, budget)
        self.lock = FairLock()
        """Held during a step, and by whoever else touches a cache."""
        self._steps = 0
        """How many have ended."""
        self._progress = progress
        self._requests: dict[CachedSequence, DecodeRequest] = {}
        """Oldest first. A sequence is in one request at a time."""
        self._batch_size = MAX_BATCH
        """Lowered when memory is short, and raised as requests end."""
        self._awaited_threads: set[int] = set()
        """Those that the last step served, and which will probably want another token in a moment."""
        self._awaited_until = 0.0
        _schedulers.add(self)

    def add(
        self,
        request: DecodeRequest,
        tokens: Array,
        after: Array | None = None,
        rows: int = 1,
        draft: Sequence[int] = (),
    ) -> None:
        """Ask for the logits that follow each of the last `rows` tokens. It never waits for a step.

        `after` is the array that the sequence was last given, if `tokens` start with it: that saves
        comparing them. Neither may be written to afterwards.

        `draft` guesses at the tokens after these. Each guess that the step has room for adds a row.
        """
        if len(tokens) > self.capacity.tokens:
            self.capacity.require(len(tokens))
        request.tokens, request.after, request.rows = tokens, after if rows == 1 else None, rows
        request.prefill, request.thread, request.draft = None, get_ident(), list(draft)
        request.pending = True
        self._requests[request.sequence] = request

    def step(self) -> list[DecodeRequest]:
        """Run the model once, if a request is pending. Returns those that now have their `result`."""
        with self.lock:
            running = self._admit()
            ran = bool(running)
            served = self._run(running)
            self._steps += ran
            return served

    def wait(self, requests: Collection[DecodeRequest], interrupt: Event | None = None) -> None:
        """Step until one of these has its `result`, unless another thread's step brings it first.

        Threads that took turns would never share a step. So after one, the others get a moment to ask for
        their next token, and the last to do so runs the step at once.

        A thread that has queued behind a step queues again before it runs one. So whoever else is in the
        queue waits for one step, however many threads have prompts.

        Once `interrupt` is set, it returns after the next step, served or not.
        """
        self._awaited_threads.discard(get_ident())
        while True:
            steps = self._steps
            with self.lock:
                for request in requests:
                    if not request.pending:
                        return
                    if self._requests.get(request.sequence) is not request:
                        raise BadInput("two calls are using one conversation: give each thread its own")
                pause = self._awaited_until - time.perf_counter() if self._awaited_threads else 0
                if pause <= 0 and steps == self._steps:
                    self.step()
                stepped = steps != self._steps
            if not stepped:
                time.sleep(pause if pause > 0 else _LONGEST_PAUSE)
            if interrupt is not None and interrupt.is_set():
                return

    def cancel(self, request: DecodeRequest, *, retire: bool = False) -> None:
        """End a request, served or not. With `retire` its sequence ends too, and is kept only for reuse."""
        with self.lock:
            if request.pending:
                request.give_up(Error("the request was cancelled"))
            if self._requests.get(request.sequence) is request:
                del self._requests[request.sequence]
                self._batch_size = min(self._batch_size + 1, MAX_BATCH) if self._requests else MAX_BATCH
            if retire:
                self.prefixes.retire(request.sequence)

    def logits(
        self, sequence: CachedSequence, tokens: Array, after: Array | None = None, rows: int = 1
    ) -> Array:
        """A whole request that wants logits once."""
        request = DecodeRequest(sequence)
        try:
            self.add(request, tokens, after, rows)
            self.wait((request,))
            return request.result()
        finally:
            self.cancel(request)

    def rewind(self, sequence: CachedSequence, tokens: Array) -> int:
        """Let go of the pages that these tokens do not need, so that other sequences can have them.

        What stays is what a sequence of just the cache's length would have, so it can be saved as it is.
        Returns how many of the tokens a cache that stays still lacks.
        """
        with self.lock:
            if sequence.cache:
                window = self.capacity.window(sequence, tokens, len(tokens) - 1).tokens
                cache = self.prefixes.align(sequence, window, len(window), self.failover.decoder.manager)
                if self.prefixes.same_angles(len(cache), len(window)):
                    return len(window) - len(cache)
                sequence.drop()
            return 0

    def trim(self) -> None:
        """Free all that no one holds."""
        with self.lock:
            self.prefixes.drop_spare()
            self._shrink_pools()

    def close(self) -> None:
        with self.lock:
            self.prefixes.drop_all()
            self.failover.close()

    def _admit(self) -> list[DecodeRequest]:
        """The oldest pending requests that have a place in the batch.

        While memory is short, another thread's request keeps its place between two tokens. Otherwise a
        younger one would take its pages, and the two would rebuild their caches in turns.
        """
        running, places = [], self._batch_size
        for request in [*self._requests.values()]:  # a copy, since another thread may add one
            if not places:
                break
            if request.pending:
                running.append(request)
                places -= 1
            elif self._batch_size < MAX_BATCH and request.thread != get_ident():
                places -= time.perf_counter() < request.served_at + _PLACE_KEPT
        return running

    def _run(self, running: list[DecodeRequest]) -> list[DecodeRequest]:
        """One step, whatever it takes. The remedies are in the order of docs/full.md."""
        trimmed = False
        has_slack = self.prefixes.most_snapshots > 0  # what earlier steps left goes before any snapshot
        while running:
            try:
                return self._forward(running)
            except Exception as error:
                running = [each for each in running if each.pending]
                if isinstance(error, MemoryError) and any(each.draft for each in running):
                    for each in running:
                        each.draft.clear()
                elif isinstance(error, MemoryError) and running:
                    oldest = running[0].sequence
                    if self._spare_snapshots(running) or has_slack or self.prefixes.drop_a_snapshot(oldest):
                        self._shrink_pools()
                        has_slack = False
                        continue
                    if not trimmed:
                        self.trim()
                    elif not (self._preempt(running) or self._make_room(running[0], error)):
                        return self._out_of_memory(running[0], error)
                    trimmed = not trimmed
                elif not (isinstance(error, DeviceLost) and self._fail_over(error)):
                    if len(running) == 1:
                        running[0].give_up(error)
                        return running
                    # Alone, each shows whether the error is its own.
                    return [served for each in running for served in self._run([each])]
        return []

    def _forward(self, running: list[DecodeRequest]) -> list[DecodeRequest]:
        decoder, capacity = self.failover.decoder, self.capacity
        prefixes, decoding, prompts = self.prefixes, [], []
        for request in running:
            if cache := decoding_cache(request, prefixes, capacity, decoder):
                decoding.append((request, cache))
            else:
                request.draft.clear()
                prompts.append(request)

        served = [request for request, _ in decoding]
        room = 0 if prompts else room_for_drafts(len(decoding), decoder)
        batch: list[tuple[KVCache, list[int] | Array]] = [
            (cache, plan_decode(request, cache, room, prefixes, capacity, decoder))
            for request, cache in decoding
        ]
        chunks, lengths, rows = [], None, [len(tokens) for _, tokens in batch]
        if prompts:
            room = max(decoder.prefill_size - len(batch), (decoder.prefill_size + 1) // 2)
            chunks = plan_chunks(prompts, room, prefixes, capacity, decoder.manager)
            batch += [(each.cache, each.tokens) for each in chunks]
            lengths = [len(each.tokens) for each in served] + [len(each.window) for each in chunks]
            rows += [each.rows for each in chunks]

        begun = time.perf_counter()
        logits = decoder.forward(batch, lengths=lengths, rows=rows)

        row = 0
        for request, count in zip(served, rows, strict=False):
            request.logits = logits[row : row + count] if request.draft else logits[row]
            request.sequence.computed += count
            if not len(request.tokens) % INTERVAL:
                prefixes.snapshot(request.sequence)
            row += count
        if chunks:
            served += self._take(chunks, logits[row:])
        now = time.perf_counter()
        if len(self._requests) > 1:
            self._awaited_threads = {each.thread for each in served}
            self._awaited_until = now + min((now - begun) / 2, _LONGEST_PAUSE)
        for request in served:
            if capacity.slides and request.pending:
                capacity.count_dropped(request.sequence, len(request.tokens))
            request.served_at, request.pending = now, False
        return served

    def _take(self, chunks: list[PromptChunk], logits: Array) -> list[DecodeRequest]:
        """Hand the prompts their rows. Returns the requests that are through."""
        served = []
        for chunk in chunks:
            try:
                complete = chunk.take(logits[: chunk.rows])
                if len(chunk.cache) in chunk.prefill.stops:
                    self.prefixes.snapshot(chunk.request.sequence)
                done = chunk.prefill.computed
                total = done + len(chunk.window) - chunk.start - chunk.size
                if self._progress and total > _SMALL_CHUNK:
                    self._progress("Reading the prompt", done, total)
            except Exception as error:
                chunk.request.give_up(error)
                complete = True
            if complete:
                served.append(chunk.request)
            logits = logits[chunk.rows :]
        return served

    def _spare_snapshots(self, running: list[DecodeRequest]) -> bool:
        """Large slices are worth less than snapshots, and their activations may be what does not fit."""
        prefills = (each.prefill for each in running if self.prefixes.most_snapshots)
        large = [each for each in prefills if each and min(each.last_chunk, each.chunk_size) > _FRUGAL_CHUNK]
        for prefill in large:
            prefill.chunk_size = _FRUGAL_CHUNK
        return bool(large)

    def _preempt(self, running: list[DecodeRequest]) -> bool:
        """The youngest gives up its cache and waits, but one request always runs."""
        for request in reversed(self._requests.copy().values()):
            if request in running[1:]:
                running.remove(request)
                self._batch_size = len(running)
            elif request in running or request.sequence.cache is None:
                continue
            request.sequence.drop()
            return True
        return False

    def _make_room(self, request: DecodeRequest, error: MemoryError) -> bool:
        """For a request that is alone: a smaller chunk, another backend, or a slide."""
        if not (prefill := request.prefill):
            return False
        if prefill.last_chunk > 1:
            prefill.chunk_size = min(prefill.last_chunk // 2, _SMALL_CHUNK)
            return True
        prefill.chunk_size, sequence = MAX_TOKENS, request.sequence
        return self._fail_over(error) or self.capacity.shorten(sequence, len(sequence.cached_tokens))

    def _shrink_pools(self) -> None:
        with suppress(MemoryError, DeviceLost):  # a device needs room even to shrink
            self.failover.decoder.manager.trim()

    def _fail_over(self, error: Exception) -> bool:
        return self.failover.move(error, self.prefixes.drop_all)

    def _out_of_memory(self, request: DecodeRequest, cause: MemoryError) -> list[DecodeRequest]:
        """Fail the request, and free what it has taken since it was added."""
        error = self.capacity.exhausted(len(request.tokens), len(request.sequence.cached_tokens), cause)
        if request.prefill:
            self.rewind(request.sequence, request.tokens[: request.prefill.reused])
        self.trim()
        request.give_up(error)
        return [request]


def _cancel_other_threads() -> None:
    """A forked child has only the thread that forked, so no one would ever end the others' requests."""
    for scheduler in _schedulers:
        for request in scheduler._requests.copy().values():
            if request.thread != get_ident():
                scheduler.cancel(request)
                request.sequence.drop()


forks.in_every_child(_cancel_other_threads)
