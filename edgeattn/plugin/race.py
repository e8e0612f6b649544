"""How long a backend takes over a turn of a chat, so that `auto` can take the fastest."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from edgeattn.op import AttentionSpec
from edgeattn.plugin.interface import Backend, Target
from edgeattn.plugin.memory import HostAllocator
from edgeattn.plugin.plan import PageLayout, SequencePlan, StepPlan

_CONTEXT, _PROMPT, _ANSWER = 2048, 128, 32
_SLICES, _DECODED = 4, 16  # the most that a model is timed on
_PHASE_SECONDS = 1.0


class Race(NamedTuple):
    """A whole model, for `auto` to time on each backend."""

    identity: Callable[[], object]
    """All that its speed depends on, besides the machine and the threads. Asked only if there is a GPU."""
    seconds: Callable[[str, int], float]
    """For a backend's name and its threads. It opens the model, and frees it before it returns."""


def chat_seconds(feed: Callable[[int], object], room: int | None) -> float:
    """For a prompt four times as long as its answer. `feed` adds so many tokens, up to `room` in all."""
    share = _PROMPT if room is None else max(room // (_SLICES + 2), 1)
    size, decoded = min(_PROMPT, share), min(_DECODED, max(share - 1, 1))
    feed(min(size, 16))  # the first use of anything is slow
    feed(1)
    prefill = typical_seconds(lambda: feed(size), _SLICES) / size
    return _PROMPT * prefill + _ANSWER * typical_seconds(lambda: feed(1), decoded)


def typical_seconds(call: Callable[[], object], most: int) -> float:
    """The median of so many calls, or of as many as a slow device has time for."""
    seconds: list[float] = []
    while len(seconds) < most and sum(seconds) < _PHASE_SECONDS:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median_low(seconds)


def turn_seconds(backend: Backend, target: Target) -> float:
    """One layer of one turn of a chat: a prompt and its answer, late in the context."""
    spec = AttentionSpec(16, 4, 64, 64, 0.125, "int8", causal=True)
    layout = PageLayout(1, spec.kv_heads, spec.head_dim, spec.value_dim, spec.kv)
    pages = np.arange(_CONTEXT // layout.page_size, dtype=np.int32)
    x = np.random.default_rng(0).standard_normal((_CONTEXT, spec.heads, spec.head_dim), np.float32)

    with closing(backend.pool(layout, HostAllocator(), target)) as pool:

        def seconds(queries: int, appended: int) -> float:
            plan = StepPlan((SequencePlan(queries, appended, _CONTEXT, 0, pages),))
            kv, start = x[:appended, : spec.kv_heads], time.perf_counter()
            pool.attend(plan, 0, spec, x[:queries], kv, kv)
            return time.perf_counter() - start

        pool.resize(len(pages))
        seconds(1, _CONTEXT)
        prefill, decode = (min(seconds(tokens, tokens) for _ in range(3)) for tokens in (_PROMPT, 1))
    return prefill + _ANSWER * decode
