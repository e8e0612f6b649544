"""Answers from the scheduler's logits.

An answer's work is a generator, its `Steps`. It yields a request when it needs the model to run, and a delta
when it has something to show. Whoever drives it decides how to wait: alone, or together with others.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from edgeattn.decode.blame import blame
from edgeattn.decode.prefix_cache import CachedSequence
from edgeattn.decode.request import DecodeRequest
from edgeattn.decode.scheduler import MAX_BATCH, Scheduler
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
            scheduler.add(request, tokens, before)
            yield request
            try:
                delta, before = answer.add(request.result()), tokens
            except NotFinite:
                raise blame(scheduler, sequence, tokens, request.logits.max()) from None
            answer.timed(since, sequence.computed - computed)
            stats.dropped_tokens = sequence.dropped
            if delta:
                yield delta
        if sequence.fallback:
            scheduler.rewind(sequence, answer.tokens[: answer.certain])
    finally:
        scheduler.cancel(request, retire=retire)


class Batch:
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
    waiting, batch = deque(jobs), Batch(scheduler)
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
