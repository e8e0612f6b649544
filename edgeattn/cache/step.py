"""A step: new tokens for some sequences, planned once, attended layer by layer, kept all or not at all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from edgeattn.cache.ageing import Ageing
from edgeattn.cache.draft import Draft
from edgeattn.cache.opening import Opening
from edgeattn.cache.state import CacheLayer, CacheState, SequenceState
from edgeattn.errors import BadInput, DeviceLost, OutOfMemory
from edgeattn.op import Array, AttentionSpec, Rope, Rotation, checks
from edgeattn.plugin import PageLayout, smoothing
from edgeattn.plugin.states import NO_SLOT, Transition

S = TypeVar("S", bound="Step")
_AXES = ("tokens", "heads", "dim")
_IMMUTABLE = frozenset({type(None), bool, int, float})


class Request(NamedTuple):
    key: int
    appended: int
    queries: int
    owner: object
    """The cache, which would otherwise be closed if only the step names it."""


class Step:
    """What `with manager.step(...)` gives."""

    def __init__(self, state: CacheState, drafts: Sequence[Draft], transitions: Sequence[Transition]) -> None:
        self._state = state
        self._drafts = drafts
        self._transitions = transitions
        self._learns = any(table.smoothing.openings for draft in drafts for table in draft.before)
        self._waiting = set(range(len(state.layers)))
        self._unwritten = set(range(len(state.slots.shapes)))
        self._rotations: dict[int, Rotation] = {}
        self._passed: dict[object, AttentionSpec] = {}
        self._open = True

    @cached_property
    def positions(self) -> Array:
        """int64 (tokens,): where each new token stands in its sequence."""
        sequences = self._drafts[0].plan.sequences
        ranges = [np.arange(each.length - each.appended, each.length) for each in sequences]
        return np.concatenate([np.empty(0, np.int64), *ranges])

    def attend(
        self,
        layer: int,
        q: Any,
        k: Any,
        v: Any,
        *,
        mask: Any = None,
        causal: bool = True,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        alibi: Any = None,
        sinks: Any = None,
        output_scale: float | None = None,
    ) -> Array:
        """Append k and v to `layer`, then attend. All are (tokens, heads, dim), sequences end to end.

        The options are `edgeattn.attention`'s. A mask broadcasts to (sequences, heads, most queries, most
        keys), and each sequence reads its own corner of it.
        """
        where = self._state.layer(layer)
        q, k, v = checks.floats("q", q, _AXES), checks.floats("k", k, _AXES), checks.floats("v", v, _AXES)
        options = (mask, causal, scale, window, softcap, alibi, sinks, output_scale)
        # A layer of a decode step takes microseconds, so what an earlier one passed is not checked again.
        call = (where.group, id(where.rope), q.shape, k.shape, v.shape, options)
        spec: AttentionSpec | None
        if not _IMMUTABLE.issuperset(map(type, options)):
            spec = self._check(where, q, k, v, options)
        elif (spec := self._passed.get(call)) is None:
            spec = self._passed[call] = self._check(where, q, k, v, options)
        run = self._run_smoothed if self._learns else self._run
        if q.itemsize == k.itemsize == v.itemsize == 4:
            return run(layer, spec, q, k, v)
        wide = (x.astype(np.float32, copy=False) for x in (q, k, v))
        return run(layer, spec, *wide).astype(checks.output_type(q), copy=False)

    def read_state(self, index: int) -> Array:
        """float32 (sequences, *shape): a recurrent state as it was before the step. At first it is zeros."""
        self._require_open()
        index, slots = self._state.state_index(index), self._state.slots
        states = np.empty((len(self._transitions), *slots.shapes[index]), np.float32)
        for row, each in enumerate(self._transitions):
            states[row] = slots.read(index, each.source)
        return states

    def write_state(self, index: int, states: Any) -> None:
        """(sequences, *shape): the same after the step. A sequence that gets no tokens keeps what it had."""
        self._require_open()
        index, slots = self._state.state_index(index), self._state.slots
        shape = (len(self._transitions), *slots.shapes[index])
        states = checks.floats(f"state {index}", states, ("sequences", *map(str, shape[1:])))
        if states.shape != shape:
            raise BadInput(f"state {index} has shape {states.shape}, but this step needs {shape}")
        self._unwritten.add(index)
        for each, values in zip(self._transitions, states, strict=True):
            if each.tokens:
                slots.pool.write(index, each.target, values.astype(np.float32, copy=False).ravel())
        self._unwritten.discard(index)

    def _run_smoothed(self, layer: int, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        """`_run`, with each sequence's own factors, which this step may change."""
        self._require_open()
        self._waiting.add(layer)
        where = self._state.layers[layer]
        draft, openings = self._drafts[where.group], {}
        for index, (_, rows, new) in enumerate(draft.plan.rows()):
            if where.number in draft.before[index].smoothing.openings:
                openings[index] = rows, Opening(draft, index, where, spec, q[rows], k[new], v[new])
        factors = smoothing.by_sequence([table.smoothing.factors.get(where.number) for table in draft.tables])
        if not openings:
            return self._run(layer, spec.with_smoothing(factors), q, k, v)

        rewriters = {index: opening for index, (_, opening) in openings.items() if opening.rewrites}
        with draft.rewriting(where.number, list(rewriters)):
            for opening in rewriters.values():
                opening.append_again()
            out = np.require(self._run(layer, spec.with_smoothing(factors), q, k, v), requirements="W")
            self._waiting.add(layer)
        self._waiting.discard(layer)
        for rows, opening in openings.values():
            opening.mend(out[rows])
        return out

    def _run(self, layer: int, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        """`attend`, on float32 arrays and a spec that are already checked, with the spec's own factors."""
        self._require_open()
        where = self._state.layers[layer]
        plan = self._drafts[where.group].plan
        self._waiting.add(layer)
        out = smoothing.attend(self._state.groups[where.group].pool, plan, where.number, spec, q, k, v)
        out = self._state.choice.check_result(out, plan.queries, spec)
        self._waiting.discard(layer)
        return out

    def _require_whole(self) -> None:
        for lacking, what in (
            (self._waiting, "attend for layer"),
            (self._unwritten, "write_state for state"),
        ):
            if lacking and self._drafts[0].plan.appended:
                numbers = ", ".join(map(str, sorted(lacking)))
                raise BadInput(f"the step was dropped, because it ended with no {what} {numbers}")

    def _require_open(self) -> None:
        if not self._open:
            raise BadInput("this step is over: attend inside its `with` block")

    def _check(
        self, where: CacheLayer, q: Array, k: Array, v: Array, options: tuple[Any, ...]
    ) -> AttentionSpec:
        layout, plan = self._state.groups[where.group].layout, self._drafts[0].plan
        _require_shape("q", q, (plan.queries, q.shape[1], layout.head_dim))
        _require_shape("k", k, (plan.appended, layout.kv_heads, layout.head_dim))
        _require_shape("v", v, (plan.appended, layout.kv_heads, layout.value_dim))
        mask, *others = options
        make = _cached_spec if _IMMUTABLE.issuperset(map(type, others)) else _spec
        spec = make(layout, where.window, q.shape[1], *others)
        if mask is not None:
            queries = max((each.queries for each in plan.sequences), default=0)
            keys = max((each.length for each in plan.sequences), default=0)
            spec = replace(spec, mask=checks.mask(mask, (len(plan.sequences), spec.heads, queries, keys)))
        if where.rope is not None:
            spec = replace(spec, rotation=self._rotation(where.rope))
        self._state.choice.require(spec)
        return spec if self._learns else spec.with_smoothing(self._factors[where.group])

    @cached_property
    def _factors(self) -> list[Array | None]:
        """Of each group's layers together, so that they share a spec, which a pool prepares only once."""
        return [
            smoothing.stacked([table.smoothing.factors for table in draft.before], draft.group.layout.layers)
            for draft in self._drafts
        ]

    def _rotation(self, rope: Rope) -> Rotation:
        if id(rope) not in self._rotations:
            self._rotations[id(rope)] = rope.at(self.positions)
        return self._rotations[id(rope)]


@contextmanager
def stepping(state: CacheState, requests: Sequence[Request], kind: type[S]) -> Iterator[S]:
    """Reserve first, and move the lengths last."""
    with state.change():
        before = [state.sequence(request.key) for request in requests]
        for request, sequence in zip(requests, before, strict=True):
            if sequence.length + request.appended > state.max_tokens:
                raise BadInput(
                    f"the cache holds {sequence.length} tokens, and {request.appended} more would pass "
                    f"max_tokens={state.max_tokens}"
                )
        counts = [(each.queries, each.appended) for each in requests]
        drafts = [
            Draft(group, [each.tables[index] for each in before], counts)
            for index, group in enumerate(state.groups)
        ]
        ageings = [Ageing(draft.group, draft.tables) for draft in drafts if draft.group.aged]
        transitions = _transitions(state, requests, before) if state.slots.shapes else ()
        step = kind(state, drafts, transitions)
        changed: dict[int, SequenceState] = {}
        try:
            yield step
            step._open = False
            step._require_whole()
            alive = [request.key in state.sequences for request in requests]
            for draft in drafts:
                draft.finish(alive)
            tables = [list(map(draft.group.behind_window_dropped, draft.tables)) for draft in drafts]
            if ageings:
                tables = [ageing.finish(own, alive) for ageing, own in zip(ageings, tables, strict=True)]
            changed = {
                request.key: SequenceState(
                    tuple(own[index] for own in tables),
                    transitions[index].target if transitions else NO_SLOT,
                )
                for index, request in enumerate(requests)
                if alive[index]
            }
            state.commit(changed)
        except BaseException:
            step._open = False
            if not any(state.sequences.get(key) is sequence for key, sequence in changed.items()):
                for draft in drafts:
                    draft.undo()
            raise
        for index, ageing in enumerate(ageings):
            if ageing.leaves_too_much:
                with suppress(OutOfMemory, DeviceLost):  # the step stands. A device needs room even to shrink
                    state.shrink(index, state.groups[index].space)


def _transitions(
    state: CacheState, requests: Sequence[Request], before: Sequence[SequenceState]
) -> list[Transition]:
    """A sequence that gets no tokens stays in its slot."""
    free = iter(state.slots.take(sum(each.appended > 0 for each in requests)))
    return [
        Transition(request.appended, sequence.slot, next(free) if request.appended else sequence.slot)
        for request, sequence in zip(requests, before, strict=True)
    ]


def _require_shape(name: str, x: Array, shape: tuple[int, int, int]) -> None:
    if x.shape != shape:
        raise BadInput(f"{name} has shape {x.shape}, but this step needs (tokens, heads, dim) = {shape}")


def _spec(layout: PageLayout, kept: int | None, heads: int, *options: Any) -> AttentionSpec:
    named = dict(
        zip(("causal", "scale", "window", "softcap", "alibi", "sinks", "output_scale"), options, strict=True)
    )
    if named["window"] is None:
        named["window"] = kept
    spec = checks.spec(heads, layout.kv_heads, layout.head_dim, layout.value_dim, kv=layout.kv, **named)
    if kept is not None and (spec.window or 0) > kept:
        raise BadInput(f"window={spec.window} is wider than the {kept} tokens that this layer keeps")
    return spec


_cached_spec = lru_cache(maxsize=64, typed=True)(_spec)
