"""How long a backend takes over a typical step, round trips included, so that `auto` can take the fastest."""

import time
from contextlib import closing

import numpy as np

from edgeattn.op import AttentionSpec
from edgeattn.plugin.interface import Backend, Target
from edgeattn.plugin.memory import HostAllocator
from edgeattn.plugin.plan import PageLayout, SequencePlan, StepPlan

_CONTEXT, _PROMPT, _ANSWER = 2048, 128, 32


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
