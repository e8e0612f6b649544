"""Answers from the scheduler's logits.

An answer's work is a generator, its `Steps`. It yields a request when it needs the model to run, and a delta
when it has something to show. Whoever drives it decides how to wait: alone, or together with others.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from edgeattn.decode.blame import blame
from edgeattn.decode.drafter import MOST_DRAFTED
from edgeattn.decode.prefix_cache import CachedSequence
from edgeattn.decode.request import DecodeRequest
from edgeattn.decode.scheduler import MAX_BATCH, Scheduler
from edgeattn.errors import Error
from edgeattn.op import Array
from edgeattn.text.answer import Answer
from edgeattn.text.parsing import Delta
from edgeattn.text.sampling import NotFinite

Steps: TypeAlias = Generator[DecodeRequest | Delta, None, None]


class Job(NamedTuple):
    steps: Steps
    sequence: CachedSequence | None = None
    """If the answer has one to itself."""


def steps_of(
    scheduler: Scheduler, sequence: CachedSequence, answer: Answer, *, retire: bool = False
) -> Steps:
    """`retire` ends the sequence afterwards."""
    request, stats, before = DecodeRequest(sequence, answer.settled), answer.stats, None
    try:
        while stats.finish is None:
            since, computed, tokens = time.perf_counter(), sequence.computed, answer.tokens
            request.certain = answer.certain
            scheduler.add(request, tokens, before, draft=answer.draft())
            yield request
            logits, draft = request.result(), request.draft
            stats.drafted_tokens += len(draft)
            stats.dropped_tokens = sequence.dropped
            # Tokens are drawn as ever, one by one. The next row is of use if the token was the one guessed.
            for row, guess in zip(logits if draft else (logits,), (*draft, None), strict=True):
                before = answer.tokens
                try:
                    delta = answer.add(row)
                except NotFinite:
                    raise blame(scheduler, sequence, before, row.max()) from None
                answer.timed(since, sequence.computed - computed)
                if delta:
                    yield delta
                if stats.finish or answer.tokens.item(-1) != guess:
                    break
                stats.accepted_tokens += 1
                since = time.perf_counter()
        if before is not None and (request.draft or sequence.fallback):
            yield from _settle(scheduler, request, before[: answer.certain])
    finally:
        scheduler.cancel(request, retire=retire)


def _settle(scheduler: Scheduler, request: DecodeRequest, tokens: Array) -> Steps:
    """Leave the cache with just the tokens that stay, so that the next turn reads only its own."""
    if 0 < scheduler.rewind(request.sequence, tokens) <= MOST_DRAFTED + 1:
        scheduler.add(request, tokens)
        yield request
        with suppress(Error):  # the answer is whole, and the next turn can read these tokens too
            request.result()
    request.sequence.fallback = None


class JobBatch:
    """Jobs that one thread drives, so that they share every step."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.jobs: dict[Job, DecodeRequest | None] = {}
        """With what each waits for."""

    def advance(self) -> Iterator[tuple[Job, Delta | Exception | None]]:
        """Take each job as far as it gets without the model. None, or an error, is the last from a job."""
        for job, request in list(self.jobs.items()):
            if request is not None and request.pending:
                continue
            try:
                while isinstance(item := next(job.steps, None), Delta):
                    yield job, item
            except Exception as error:
                self.abandon(job)
                yield job, error
                continue
            if item is None:
                del self.jobs[job]
                yield job, None
            else:
                self.jobs[job] = item

    def wait(self, interrupt: threading.Event | None = None) -> None:
        """Run the model until a job can advance."""
        if requests := [each for each in self.jobs.values() if each is not None]:
            self._scheduler.wait(requests, interrupt)

    def abandon(self, job: Job) -> None:
        """End it, and free its pages."""
        self.jobs.pop(job, None)
        with self._scheduler.lock:
            job.steps.close()
            if job.sequence is not None:
                job.sequence.drop()


def finish_all(scheduler: Scheduler, jobs: Iterable[Job]) -> None:
    """Only a step's worth run at a time, so another thread's request does not queue behind them all."""
    waiting, batch = deque(jobs), JobBatch(scheduler)
    try:
        while waiting or batch.jobs:
            while waiting and len(batch.jobs) < MAX_BATCH:
                batch.jobs[waiting.popleft()] = None
            for _, item in batch.advance():
                if isinstance(item, Exception):
                    raise item
            if not waiting or len(batch.jobs) == MAX_BATCH:
                batch.wait()
    finally:
        for job in list(batch.jobs):
            batch.abandon(job)
