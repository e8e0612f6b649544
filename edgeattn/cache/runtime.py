"""The manager and its step as our own runtime needs them. What these add is not public."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np

from edgeattn.cache.group import Smoothing
from edgeattn.cache.kvcache import KVCache
from edgeattn.cache.manager import CacheManager
from edgeattn.cache.space import PageSpace
from edgeattn.cache.step import Step, stepping
from edgeattn.op import STORAGE, Array, AttentionSpec
from edgeattn.op.rounding import ceil_div, round_up
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin import Allocator, PageLayout, Pool, SequencePlan, StepPlan
from edgeattn.plugin.plan import FIRST_TOKENS, LATEST_TOKENS
from edgeattn.plugin.states import KeepsStates, Recurring


class RuntimeStep(Step):
    run = Step._run
    """For a spec that has the model's factors."""
    run_smoothed = Step._run_smoothed
    """With the factors that each sequence has, or learns."""

    def append(self, layer: int, spec: AttentionSpec, k: Array, v: Array) -> None:
        """Keys and values, where no result is wanted."""
        q = np.zeros((self._drafts[0].plan.queries, spec.heads, spec.head_dim), np.float32)
        self._run_smoothed(layer, spec, q, k, v)

    @property
    def recurring(self) -> Recurring | None:
        """For a program's recurrent ops, if there are states."""
        moving = tuple(each for each in self._transitions if each.tokens)
        return Recurring(self._state.slots.pool, moving) if moving else None

    @property
    def plans(self) -> Sequence[StepPlan]:
        """What each of the manager's `pools` must enter."""
        return [draft.plan for draft in self._drafts]

    @property
    def sequences(self) -> Sequence[SequencePlan]:
        """For their counts and lengths, which are the same in every pool."""
        return self._drafts[0].plan.sequences

    def place(self, layer: int) -> tuple[Pool, int, StepPlan]:
        """The pool that holds `layer`, the layer's number there, and the pool's plan."""
        where = self._state.layers[layer]
        return self._state.groups[where.group].pool, where.number, self._drafts[where.group].plan

    def ran_natively(self) -> None:
        """Every layer has been run through its binding, and every state has been written."""
        self._waiting.clear()
        self._unwritten.clear()


class RuntimeManager(CacheManager):
    read = CacheManager._read
    """`load`, from a file that is already open."""

    def __init__(self, *, factors: Sequence[Array | None] | None = (), **options: Any) -> None:
        """`factors` are the model's, for each layer. With None, each sequence learns its own."""
        self._factors = factors
        super().__init__(**options)

    def _smoothing(self, layouts: Sequence[PageLayout]) -> Smoothing:
        if self._factors is None:
            return super()._smoothing(layouts)
        return Smoothing.of(dict(enumerate(self._factors)), {})

    @property
    def allocator(self) -> Allocator:
        """What is taken through this counts against the budget."""
        return self._budget

    def keep_states_on_backend(self) -> None:
        """For the programs that it compiles, and before the first step. Otherwise they are on the host."""
        choice, slots = self._state.choice, self._state.slots
        if slots.shapes:
            assert isinstance(choice.backend, KeepsStates)
            sizes = [math.prod(each) for each in slots.shapes]
            slots.pool = choice.backend.states(sizes, self._budget, choice.target)

    def uneven_step(self, tokens: Iterable[tuple[KVCache, int, int]]) -> AbstractContextManager[RuntimeStep]:
        """`step` with (cache, new tokens, queries), as cross attention needs."""
        return stepping(self._state, self._requests(tokens), RuntimeStep)

    @contextmanager
    def atomically(self, caches: Sequence[KVCache]) -> Iterator[None]:
        """Several steps that these caches keep all of, or none."""
        state = self._state
        with state.lock, ExitStack() as stack:
            before = [(cache, stack.enter_context(cache.fork())) for cache in caches]
            try:
                yield
            except BaseException:
                alive = [
                    pair for pair in before if pair[0]._state is state and pair[0]._key in state.sequences
                ]
                state.commit({cache._key: state.sequence(fork._key) for cache, fork in alive})
                raise

    @property
    def pools(self) -> list[Pool]:
        return [group.pool for group in self._state.groups]

    def pool(self, layer: int) -> tuple[Pool, int]:
        """The pool that holds `layer`, and the layer's number there."""
        where = self._state.layer(layer)
        return self._state.groups[where.group].pool, where.number

    @property
    def keeps_states(self) -> bool:
        return bool(self._state.slots.shapes)

    def can_truncate(self, cache: KVCache, length: int) -> bool:
        sequence = self._state.sequence(cache._key)
        if self.keeps_states:
            return length in (0, sequence.length)
        both = zip(self._state.groups, sequence.tables, strict=True)
        return not length or all(table.first <= group.first_needed(length) for group, table in both)

    @property
    def snapshot_nbytes(self) -> int:
        """The most that a fork holds on to as its source goes on: its states, and its sliding windows."""
        state = self._state
        return state.slots.pool.slot_nbytes + sum(
            (ceil_div(group.window, state.page_size) + 1) * group.pool.page_nbytes
            for group in state.groups
            if group.window
        )

    def nbytes_for(self, tokens: int) -> int:
        """The least that the pages and states of one sequence take, in the step that gives it this length."""
        nbytes = 2 * self._state.slots.pool.slot_nbytes
        for group in self._state.groups:
            pages = group.pages_for(min(tokens, group.window or tokens))
            nbytes += sum(map(PageSpace.nbytes_for, group.spaces, pages))
        return nbytes

    def next_ageing(self, length: int) -> int:
        """The least length, from this one on, at which a page of a growing sequence ages."""
        if not STORAGE[self._state.kv].ages:
            return MAX_TOKENS
        page_size = self._state.page_size
        return max(round_up(length, page_size), FIRST_TOKENS + page_size + LATEST_TOKENS)
