"""Answers from an engine: one as a stream, or many together."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from typing import NamedTuple

from edgeattn.op import Array
from edgeattn.text.answer import Answer
from edgeattn.text.engine import Engine
from edgeattn.text.slots import NO_TOKENS, Slot, drop

_MOST_TOGETHER = 32
_PREFILL_PER_STEP = 256


def write(engine: Engine, slot: Slot, answer: Answer) -> Generator[str, None, None]:
    before = NO_TOKENS
    while answer.stats.finish is None:
        since, computed, tokens = time.perf_counter(), slot.computed, answer.tokens
        piece, before = answer.add(engine.next_logits(slot, before, tokens)), tokens
        answer.timed(since, slot.computed - computed)
        answer.stats.dropped_tokens = slot.dropped
        if piece:
            yield piece


def write_alone(engine: Engine, answer: Answer, head: int) -> Generator[str, None, None]:
    slot = engine.slots.new(head)
    try:
        yield from write(engine, slot, answer)
    finally:
        with engine.lock:
            engine.slots.retire(slot)


class _Job(NamedTuple):
    slot: Slot
    answer: Answer


def write_together(engine: Engine, answers: Sequence[tuple[Answer, int]]) -> None:
    """Each answer with its head. When memory runs out, the youngest gives up its cache and waits."""
    waiting, running = deque(answers), list[_Job]()
    most, reading = _MOST_TOGETHER, False
    try:
        while waiting or running:
            # No more prompts start than a step can read, so that those after them can share their pages.
            unread = _PREFILL_PER_STEP if reading else 0
            while waiting and len(running) < most and unread < _PREFILL_PER_STEP:
                answer, head = waiting.popleft()
                running.append(_Job(engine.slots.new(head), answer))
                running[-1].slot.dropped = answer.stats.dropped_tokens  # one that waited has had its warning
                unread += len(answer.tokens)
            wanted = [(job.slot, job.answer.tokens) for job in running]
            if len(running) == 1:
                results: list[Array | None] = [engine.logits(*wanted[0])[0]]
            else:
                try:
                    results = engine.step(wanted, _PREFILL_PER_STEP)
                except MemoryError:
                    slot, answer = running.pop()
                    drop(slot)
                    waiting.appendleft((answer, slot.head))
                    most, reading = len(running), False
                    continue
            reading = any(logits is None for logits in results)
            for job, logits in zip(list(running), results, strict=True):
                if logits is not None:
                    job.answer.add(logits)
                    job.answer.stats.dropped_tokens = job.slot.dropped
                if job.answer.stats.finish:
                    running.remove(job)
                    engine.slots.retire(job.slot)
                    most = min(most + 1, _MOST_TOGETHER)
    finally:
        for job in running:
            drop(job.slot)
