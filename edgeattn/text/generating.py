"""Answers from the scheduler's logits: one as a stream, or many together."""

import time
from collections import deque
from collections.abc import Generator, Sequence

from edgeattn.decode.blame import blame
from edgeattn.decode.prefix_cache import CachedSequence
from edgeattn.decode.request import DecodeRequest
from edgeattn.decode.scheduler import MAX_BATCH, Scheduler
from edgeattn.text.answer import Answer
from edgeattn.text.sampling import NotFinite


def stream(
    scheduler: Scheduler, sequence: CachedSequence, answer: Answer, *, retire: bool = False
) -> Generator[str, None, None]:
    """A token is asked for only when the reader wants more text. `retire` ends the sequence afterwards."""
    request, stats, before = DecodeRequest(sequence), answer.stats, None
    try:
        while stats.finish is None:
            since, computed, tokens = time.perf_counter(), sequence.computed, answer.tokens
            scheduler.add(request, tokens, before)
            scheduler.wait((request,))
            piece, before = _add(scheduler, request, answer), tokens
            answer.timed(since, sequence.computed - computed)
            stats.dropped_tokens = sequence.dropped
            if piece:
                yield piece
    finally:
        scheduler.cancel(request, retire=retire)


def finish_all(scheduler: Scheduler, answers: Sequence[tuple[Answer, int]]) -> None:
    """Each answer comes with how many first tokens a slide should keep.

    Only a step's worth are added at a time, so another thread's request does not queue behind them all.
    """
    waiting, running = deque(answers), dict[DecodeRequest, Answer]()
    try:
        while waiting or running:
            while waiting and len(running) < MAX_BATCH:
                answer, head = waiting.popleft()
                request = DecodeRequest(scheduler.prefixes.new(head))
                running[request] = answer
                scheduler.add(request, answer.tokens)
            scheduler.wait(running)
            for request, answer in list(running.items()):
                if request.pending:
                    continue
                _add(scheduler, request, answer)
                if answer.stats.finish is None:
                    scheduler.add(request, answer.tokens, request.tokens)
                else:
                    scheduler.cancel(request, retire=True)
                    del running[request]
    finally:
        for request in running:
            with scheduler.lock:
                scheduler.cancel(request)
                request.sequence.drop()


def _add(scheduler: Scheduler, request: DecodeRequest, answer: Answer) -> str:
    logits = request.result()
    try:
        return answer.add(logits)
    except NotFinite:
        raise blame(scheduler, request.sequence, request.tokens, logits.max()) from None
