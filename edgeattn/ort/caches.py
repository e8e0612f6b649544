"""Where the stand-in session keeps keys and values: in scratch for one node, or in a cache between runs.

A node that finds its step unplanned asks for a plan. So sizes need not be known before the graph runs,
and the branch of an If that is not taken costs nothing.

Where no made-up feeds could calibrate a model's int8 keys, a cache `learns` its smoothing from the real ones.
Its nodes then call back into Python.
"""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from edgeattn.cache import KVCache, RuntimeManager, RuntimeStep
from edgeattn.errors import BadInput
from edgeattn.op import Array, AttentionSpec, Rotation, checks
from edgeattn.op.rounding import ceil_div
from edgeattn.ort.arrays import KnownRows, RowHashes, fill, keep_while
from edgeattn.ort.bridge import Planned, Sizes
from edgeattn.ort.feeds import WrongFeed
from edgeattn.ort.lengths import Lengths
from edgeattn.ort.present import BatchCaches, BufferCopy, Present, Stale, first_held
from edgeattn.plugin import HostAllocator, PageLayout, SequencePlan, StepPlan, smoothing
from edgeattn.plugin.choice import Choice
from edgeattn.plugin.compiled import Stepping
from edgeattn.plugin.native import NativePool
from edgeattn.program.manifest import Attention, Cache
from edgeattn.program.padding import require_right_padding


class ScratchPages:
    """One layer of pages, which each node fills anew. Its plan holds from run to run while sizes do."""

    def __init__(self, choice: Choice, spec: AttentionSpec, planned: Planned, learns: bool) -> None:
        self._layout = PageLayout(1, spec.kv_heads, spec.head_dim, spec.value_dim, spec.kv)
        self.pool = choice.backend.pool(self._layout, HostAllocator(), choice.target)
        weakref.finalize(self, self.pool.close).atexit = False
        self._choice, self._planned, self._learns = choice, planned, learns
        self._native = self.pool if isinstance(self.pool, NativePool) else None
        self._plan, self._pages = StepPlan(()), 0

    def plan(self, sizes: Sizes) -> None:
        self._planned.batch = -1
        each = ceil_div(sizes.appended, self._layout.page_size)
        tables = np.arange(sizes.batch * each, dtype=np.int32).reshape(sizes.batch, each)
        if not tables.size <= self._pages <= 4 * tables.size + 16:
            self._pages = 0
            self.pool.resize(tables.size)
            self._pages = tables.size
        counts = (sizes.queries, sizes.appended, sizes.appended)
        self._plan = StepPlan(tuple(SequencePlan(*counts, 0, table) for table in tables))
        if self._native is not None:
            self._native.enter(self._plan)
        self._planned.expect(sizes, keys=sizes.appended, native=not self._learns)

    def attend(self, attention: Attention, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        plan = StepPlan(self._plan.sequences)  # each node is a new step
        if self._learns:
            spec, q, k = smoothing.turned(spec, q, k)
            each = (
                smoothing.measured(spec, at, q[rows], k[new]) for at, (_, rows, new) in enumerate(plan.rows())
            )
            spec = spec.with_smoothing(smoothing.by_sequence(list(each)))
        out = smoothing.attend(self.pool, plan, 0, spec, q, k, v)
        return self._choice.check_result(out, len(q), spec)

    def stepping(self) -> Stepping:
        return Stepping(lambda layer: (self.pool, 0, self._plan), self._planned.mask_shape)


class Kept:
    """Layers whose past and present stay in a manager. Every step goes from one Snapshot to a new one."""

    def __init__(
        self,
        cache: Cache,
        layers: Sequence[Attention],
        spec: AttentionSpec,
        manager: RuntimeManager,
        known: KnownRows,
        planned: Planned,
        learns: bool,
    ) -> None:
        self.cache, self.layers, self.manager = cache, layers, manager
        self.pasts = [(name, each, which) for each in layers for which, name in enumerate(each.past or ())]
        self._appending = replace(spec, window=None, sinks=None)
        self._planned, self._learns = planned, learns
        pool = manager.pool(0)[0]
        self._native = pool if isinstance(pool, NativePool) else None
        self._imported: tuple[list[Present], BatchCaches] | None = None
        self._known, self._as_arrays = known, False
        self._latest: Sequence[KVCache] = ()
        """The rows of the last arrays, which may come back as copies when they themselves are gone."""
        self._starts: Sequence[int] = ()
        """Where the step's tokens begin in each row."""
        self._step: RuntimeStep | None = None
        self._real: Array | None = None
        self.snapshot: BatchCaches | None = None
        """What this run's step leads to."""

    def reset(self, as_arrays: bool = False) -> None:
        """`as_arrays` is whether the next run's presents are."""
        self._as_arrays = as_arrays
        self._planned.batch, self._step, self._real, self.snapshot = -1, None, None, None

    def plan(self, sizes: Sizes, feeds: Mapping[str, Any], lengths: Lengths | None, steps: ExitStack) -> None:
        """Open a step, which `steps` commits or drops."""
        if self._step is not None:
            return  # the bridge refuses a node whose sizes are not those of the other layers
        if lengths is not None and lengths.real.shape != (sizes.batch, sizes.queries):
            raise WrongFeed(
                f"{self.cache.lengths} has {len(lengths.past)} rows, but the batch has {sizes.batch}"
            )
        before = self._past(sizes.batch, feeds, lengths)
        rows = tuple(row.fork() for row in before.rows)
        self._starts = lengths.past if lengths else [before.length] * len(rows)
        for row, wanted in zip(rows, self._starts, strict=True):
            if len(row) < wanted:
                raise WrongFeed(
                    f"{self.cache.lengths} counts {wanted} past tokens, but the past holds {len(row)}"
                )
            if len(row) > wanted:
                row.truncate(wanted)

        counts, length = [(sizes.appended, sizes.queries)] * len(rows), before.length + sizes.appended
        keys = length
        if lengths is not None:
            length, keys = max(before.length, lengths.width), lengths.width
            if not lengths.real.all():
                self._real = lengths.real
                counts = [(count, count) for count in lengths.real.sum(axis=1).tolist()]
        requests = [(row, *count) for row, count in zip(rows, counts, strict=True)]
        self._step = step = steps.enter_context(self.manager.uneven_step(requests))
        steps.callback(step.ran_natively)
        if self._native is not None:
            self._native.enter(step.plans[0])
        stale: tuple[Stale, ...] = ((),) * len(rows)
        if lengths is not None and length == before.length:  # the past is a buffer, written in place
            ends = (past + count for past, (count, _) in zip(lengths.past, counts, strict=True))
            stale = tuple(
                tuple(each for each in (*older, row) if len(each) > end)
                for older, row, end in zip(before.stale, before.rows, ends, strict=True)
            )
        self.snapshot = BatchCaches(self.manager, rows, length, stale)
        self._planned.expect(sizes, keys=keys, native=self._real is None and not self._learns)

    def attend(self, attention: Attention, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        assert self._step is not None
        run = self._step.run
        if self._learns:
            run, (spec, q, k) = self._step.run_smoothed, smoothing.turned(spec, q, k)
        if self._real is None:
            return run(attention.layer, spec, q, k, v)
        if spec.mask is not None:
            require_right_padding(attention, self._real)
        real = self._real.ravel()
        if turn := spec.rotation:
            spec = replace(spec, rotation=Rotation(turn.cos[real], turn.sin[real], turn.interleaved))
        out = np.zeros((len(q), spec.heads, spec.value_dim), np.float32)
        out[real] = run(attention.layer, spec, q[real], k[real], v[real])
        return out

    def stepping(self) -> Stepping:
        assert self._step is not None
        return Stepping(self._step.place, self._planned.mask_shape, self._real)

    def presents(self, feeds: Mapping[str, Any]) -> dict[str, Present]:
        handles = {}
        for layer in self.layers if self.snapshot is not None else ():
            capacity = _capacity(layer, feeds)
            for which, name in enumerate(layer.present or ()):
                handles[name] = Present(self.snapshot, layer, which, capacity)  # type: ignore[arg-type]
        return handles

    def arrays(self, feeds: Mapping[str, Any], buffers: Mapping[str, Array | None]) -> dict[str, Array]:
        """The presents as arrays: the past as it was fed, and the step's tokens. Some may have `buffers`."""
        handles = self.presents(feeds)
        if not handles or self._evicts(feeds):
            return {name: np.asarray(each) for name, each in handles.items()}
        assert self.snapshot is not None
        rows, arrays = self.snapshot.rows, {}
        hashes = RowHashes([len(row) for row in rows])
        for layer in (each for each in self.layers if each.present):
            new = [row.read(layer.layer, start) for row, start in zip(rows, self._starts, strict=True)]
            for which, name in enumerate(layer.present or ()):
                shape, dtype, array = handles[name].shape, handles[name].dtype, buffers.get(name)
                if array is None or (array.shape, array.dtype) != (shape, dtype):
                    array = np.empty(shape, dtype)
                past = np.asarray(feeds[layer.past[which]]) if layer.past else None
                fill(array, past, [each[which] for each in new], self._starts)
                hashes.add(layer.layer, array)
                arrays[name] = array
        self._known.note(hashes, rows)
        self._latest = rows
        keep_while(next(iter(arrays.values())), rows)
        return arrays

    def _evicts(self, feeds: Mapping[str, Any]) -> bool:
        return any(_capacity(layer, feeds) for layer in self.layers)

    def _past(self, batch: int, feeds: Mapping[str, Any], lengths: Lengths | None) -> BatchCaches:
        if not self.pasts:
            return BatchCaches(
                self.manager, tuple(self.manager.new() for _ in range(batch)), 0, ((),) * batch
            )
        given = [feeds[name] for name, _, _ in self.pasts]
        snapshot = given[0].snapshot if type(given[0]) is Present else None
        if snapshot is None or not (self._all_of(snapshot, given) and _holds(snapshot, lengths)):
            # Handles never change, so those of another session need copying only once.
            known = self._imported and all(a is b for a, b in zip(given, self._imported[0], strict=True))
            snapshot = self._imported[1] if known and self._imported else self._import(feeds, lengths)
            lasting = self.cache.kind == "fixed" and all(type(each) is Present for each in given)
            self._imported = (given, snapshot) if lasting else None
        if len(snapshot.rows) != batch:
            raise WrongFeed(f"{self.pasts[0][0]} has {len(snapshot.rows)} rows, but the batch has {batch}")
        return snapshot

    def _all_of(self, snapshot: BatchCaches, given: Sequence[Any]) -> bool:
        return snapshot.manager is self.manager and all(
            type(past) is Present
            and (past.snapshot is snapshot or past.snapshot == snapshot)
            and (past.attention.layer, past.which) == (layer.layer, which)
            for past, (_, layer, which) in zip(given, self.pasts, strict=True)
        )

    def _import(self, feeds: Mapping[str, Any], lengths: Lengths | None) -> BatchCaches:
        given = [feeds[name] for name, _, _ in self.pasts]
        shapes = [np.shape(each) for each in given]
        whole = [shape for shape, (_, layer, _) in zip(shapes, self.pasts, strict=True) if not layer.evicts]
        batch, _, slots, _ = (*(whole or shapes)[0], 0, 0, 0, 0)[:4]
        for shape, (name, layer, which) in zip(shapes, self.pasts, strict=True):
            own = shape[2] if layer.evicts and len(shape) == 4 else slots
            wanted = (batch, layer.kv_heads, own, layer.value_dim if which else layer.head_dim)
            if shape != wanted:
                raise BadInput(
                    f"{name} has the shape {shape}, but needs (batch, heads, tokens, dim) = {wanted}"
                )
        counts = lengths.past if lengths and len(lengths.past) == batch else [slots] * batch
        counts = [min(count, slots) for count in counts] if whole else counts

        if self._as_arrays and any(counts) and not self._evicts(feeds):
            return BatchCaches(self.manager, self._recognised(given, counts), slots, ((),) * batch)
        is_buffer = lengths is not None and lengths.width <= slots
        if is_buffer:
            given = [np.asarray(each) for each in given]
        stale = tuple(self._stale(given, row, count) if is_buffer else () for row, count in enumerate(counts))
        return BatchCaches(self.manager, self._copied(given, counts), slots, stale)

    def _recognised(self, given: Sequence[Any], counts: Sequence[int]) -> tuple[KVCache, ...]:
        arrays, hashes = [np.asarray(each) for each in given], RowHashes(counts)
        for (_, layer, _), array in zip(self.pasts, arrays, strict=True):
            hashes.add(layer.layer, array)
        rows = tuple(
            found or self._copied([each[at : at + 1] for each in arrays], counts[at : at + 1])[0]
            for at, found in enumerate(self._known.find(hashes))
        )
        self._known.note(hashes, rows)
        self._latest = rows
        return rows

    def _copied(self, given: Sequence[Any], counts: Sequence[int]) -> tuple[KVCache, ...]:
        rows = tuple(self.manager.new() for _ in counts)
        if any(counts):
            with self.manager.uneven_step(
                [(row, count, 0) for row, count in zip(rows, counts, strict=True)]
            ) as step:
                for index, (name, layer, _) in enumerate(self.pasts[::2]):
                    k, v = (_tokens(name, layer, each, counts) for each in given[2 * index : 2 * index + 2])
                    step.append(layer.layer, self._appending, k, v)
        return rows

    def _stale(self, buffers: Sequence[Array], row: int, used: int) -> Stale:
        if not any(each[row, :, used:].any() for each in buffers):
            return ()
        pairs = zip(self.pasts[::2], buffers[::2], buffers[1::2], strict=True)
        return (BufferCopy({layer.layer: (k[row], v[row]) for (_, layer, _), k, v in pairs}),)


def _holds(snapshot: BatchCaches, lengths: Lengths | None) -> bool:
    """Whether the past that `lengths` counts is in the cache, with none in a buffer's unused slots."""
    pairs = zip(snapshot.rows, lengths.past if lengths else (), strict=False)
    return all(past <= min(len(row), snapshot.length) for row, past in pairs)


def _capacity(layer: Attention, feeds: Mapping[str, Any]) -> int:
    """Of a past that evicts. One that is too short for its window grows like any other instead."""
    if not layer.evicts or layer.past is None or layer.window is None:
        return 0
    past = feeds[layer.past[0]]
    slots: int = past.capacity if type(past) is Present else np.shape(past)[2]
    return slots if slots >= layer.window else 0


def _tokens(name: str, layer: Attention, past: Any, counts: Sequence[int]) -> Array:
    """float32 (tokens, kv_heads, dim), rows end to end. Tokens that were evicted are zeros."""
    array = checks.floats(name, past, ("batch", "heads", "tokens", "dim"))
    result = np.zeros((sum(counts), array.shape[1], array.shape[3]), np.float32)
    capacity, end = _capacity(layer, {name: past}), 0
    for row, count in zip(array, counts, strict=True):
        held = count - (first_held(count, capacity, layer.window or 1) if capacity else 0)
        if held > row.shape[1]:
            raise WrongFeed(f"the mask counts {count} past tokens, but {name} holds {row.shape[1]}")
        end += count
        result[end - held : end] = row[:, :held].transpose(1, 0, 2)
    return result
