"""Run a program. A step with the sizes of the last is a replay: one submit, one wait and one read."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.gpu import plan as planning
from edgeattn.gpu.attention import SUBMIT_WORK, AttentionKernels, Buffers
from edgeattn.gpu.device import Buffer, Command, Transfer
from edgeattn.gpu.gpu import Gpu, Submit
from edgeattn.gpu.memory import Memory, StagedBuffer
from edgeattn.gpu.model import rows
from edgeattn.gpu.model.commands import CommandWriter, Kernels, Placed, Work
from edgeattn.gpu.model.recurrent import RecurrentLayers, SpanBatch
from edgeattn.gpu.model.weights import GpuWeights
from edgeattn.gpu.pool import GpuPool
from edgeattn.gpu.scratch import GpuScratch
from edgeattn.gpu.slices import Part
from edgeattn.gpu.states import GpuStates
from edgeattn.op import Array, AttentionSpec
from edgeattn.plugin import Allocator
from edgeattn.plugin.compiling import Attending
from edgeattn.plugin.states import Recurring
from edgeattn.program.given import checked_indices, given_to
from edgeattn.program.memory_planning import assign_regions
from edgeattn.program.ops import Attend, Gather, Input, Program, Recurrent, Routine, widths
from edgeattn.program.weights import Files

_Need: TypeAlias = tuple[Hashable, int]
"""A buffer, by what it is for, and the bytes that one use takes of it."""

_WORDS, _FOR_ATTENTION = "words", ("queries", "partials", "scores")


@dataclass(frozen=True, eq=False)
class _Slice:
    """A part of one step's attention, planned once for all the layers that it suits."""

    kernels: AttentionKernels
    band: int
    parts: Sequence[Part]
    plan: planning.Plan

    def multiplies(self, spec: AttentionSpec) -> int:
        sizes = ((len(each.queries), each.sequence.length - each.sequence.start) for each in self.parts)
        return sum(self.kernels.multiplies(spec, *each) for each in sizes)


class _PlacedRoutine:
    """A routine, where its ops' rows lie, and how many the last run had."""

    def __init__(self, routine: Routine, specs: Sequence[AttentionSpec]) -> None:
        self.routine, self.widths = routine, widths(routine, specs)
        self.inputs = {name: op for name, op in routine.ops.items() if isinstance(op, Input)}
        self.gathers = {name: op for name, op in routine.ops.items() if isinstance(op, Gather)}
        self.attends = {op.index: name for name, op in routine.ops.items() if isinstance(op, Attend)}
        self.recurrent = [name for name, op in routine.ops.items() if isinstance(op, Recurrent)]
        self.outputs = list(dict.fromkeys(each.source for each in routine.outputs.values()))
        self.regions: dict[str, Hashable] = {**assign_regions(routine, self.widths)}
        # What the host reads lies apart, in memory that suits the host better than it does the kernels.
        self.regions |= {name: ("output", name) for name in self.outputs if name not in self.inputs}
        self.given: dict[str, int] = {}
        self.extents: dict[str, rows.Extent] = {}
        self.sources: dict[str, int] = {}
        """The rows that each Gather chooses from."""

    def fit(self, given: dict[str, int], buffer_bytes: int) -> None:
        """To these rows of each Input and Gather."""
        if given != self.given or not self.extents:
            extents = rows.extents(self.routine, self.widths, given, buffer_bytes)
            sources = {
                name: sum(extents[x].rows if isinstance(x, str) else x.outputs for x in op.sources)
                for name, op in self.gathers.items()
            }
            self.given, self.extents, self.sources = given, extents, sources

    def needs(self, names: Iterable[str]) -> list[_Need]:
        """Each band of these ops lies in the buffer (region, band)."""
        return [
            ((self.regions[name], band), 4 * self.widths[name] * len(some))
            for name in names
            for band, some in enumerate(self.extents[name].bands())
        ]

    def placed(self, name: str, buffers: Mapping[Hashable, Buffer]) -> Placed:
        bound = [buffers[place] for place, _ in self.needs([name])]
        return Placed(self.widths[name], self.extents[name].bands(), bound)


class _Step(NamedTuple):
    """What a step's commands depend on, beside its routine's rows."""

    slices: Mapping[Attending, Sequence[_Slice]]
    batches: tuple[SpanBatch, ...]
    states: GpuStates | None


class _Recorded(NamedTuple):
    ports: list[StagedBuffer]
    """For what a run sends: indices and spans, each slice's plan, and each band of each Input."""
    results: list[StagedBuffer]
    """Each band of each output."""


class GpuExecutable:
    def __init__(
        self,
        gpu: Gpu,
        kernels: Kernels,
        program: Program,
        files: Files,
        specs: Sequence[AttentionSpec],
        allocators: tuple[Allocator, Allocator],
    ) -> None:
        self._gpu, self._kernels = gpu, kernels
        self._routines = [_PlacedRoutine(each, specs) for each in program.routines]
        self._memory = Memory(gpu, allocators[0])
        self._scratch = GpuScratch(Memory(gpu, allocators[1]))
        self._recorded = _Recorded([], [])
        try:
            ops = [op for each in program.routines for op in each.ops.values()]
            self._weights = GpuWeights(self._memory, ops, files)
            self._recurrent = RecurrentLayers(self._memory, ops, files)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._gpu.closing():
            self._scratch.release()
            self._memory.close()

    def run(
        self,
        routine: int,
        host: Mapping[str, Array],
        attendings: Sequence[Attending],
        recurring: Recurring | None = None,
    ) -> dict[str, Array]:
        own = self._routines[routine]
        inputs = {name: given_to(op, host) for name, op in own.inputs.items()}
        indices = {name: given_to(op, host) for name, op in own.gathers.items()}
        given = {name: len(x) for name, x in (inputs | indices).items()}
        own.fit(given, self._memory.buffer_bytes)
        listed = [0]
        for name, x in indices.items():
            listed += checked_indices(x, own.sources[name])
        batches = self._batches(own, recurring, listed)
        words = np.array(listed, np.int32)

        slices = {each: self._plan(each, own) for each in attendings}
        every = list(itertools.chain(*slices.values()))
        key = (routine, *given.values(), batches, *((x.band, x.plan.outline, x.plan.nbytes) for x in every))

        results = {
            name: np.empty((own.extents[name].rows, own.widths[name]), np.float32) for name in own.outputs
        }
        sent = [words, *(each.plan.words for each in every), *_in_bands(own, inputs)]
        with self._gpu.in_use():
            try:
                if self._scratch.keys.get(0) != key:
                    states = cast(GpuStates, recurring.pool) if recurring else None
                    self._record(own, _Step(slices, batches, states), words.nbytes, key)
                ports, outputs = self._recorded
                writes = [Transfer(port.host, x) for port, x in zip(ports, sent, strict=True)]
                reads = [
                    Transfer(port.host, x) for port, x in zip(outputs, _in_bands(own, results), strict=True)
                ]
                self._gpu.run_in_order(self._scratch.submits[0], writes, reads)
            except BaseException:
                self._scratch.release()
                raise
        return {name: results[each.source] for name, each in own.routine.outputs.items()}

    def _batches(
        self, own: _PlacedRoutine, recurring: Recurring | None, words: list[int]
    ) -> tuple[SpanBatch, ...]:
        if not own.recurrent:
            return ()
        transitions = recurring.transitions if recurring else ()
        tokens, extents = sum(x.tokens for x in transitions), {own.extents[name] for name in own.recurrent}
        if recurring is None or {each.rows for each in extents} != {tokens}:
            raise BadInput(f"the inputs do not fit the model: its recurrent layers do not get {tokens} rows")
        cast(GpuStates, recurring.pool).require(transitions)
        return self._recurrent.plan(transitions, extents.pop().band, words)

    def _plan(self, attending: Attending, own: _PlacedRoutine) -> list[_Slice]:
        pool, step, spec = cast(GpuPool, attending.pool), attending.plan, attending.spec
        name = own.attends[min(attending.layers)]
        extent, shared = own.extents[name], cast(Attend, own.routine.ops[name]).shared
        if extent.rows != step.queries or step.appended != (0 if shared else step.queries):
            raise BadInput(f"the inputs do not fit the model: {extent.rows} rows meet {step.queries} tokens")
        kernels = pool.kernels(spec)
        planned = pool.slices(kernels, step, spec, extent.band)
        return [_Slice(kernels, parts[0].first_row // extent.band, parts, plan) for parts, plan in planned]

    def _record(self, own: _PlacedRoutine, step: _Step, word_bytes: int, key: Hashable) -> None:
        for attending in step.slices:
            cast(GpuPool, attending.pool).scratches.add(self._scratch)
        if step.states:
            step.states.scratches.add(self._scratch)
        plans = [each.plan for each in step.slices]
        self._scratch.tokens = max((x.appended / len(x.sequences) for x in plans if x.sequences), default=0)
        every = list(itertools.chain(*step.slices.values()))
        sent = [
            (_WORDS, word_bytes),
            *((each, each.plan.nbytes) for each in every),
            *own.needs(own.inputs),
        ]
        read, inner = own.needs(own.outputs), own.needs(own.regions)
        for each in every:
            inner += zip(_FOR_ATTENTION, each.kernels.scratch_bytes(each.plan.outline), strict=True)
        ports, buffers = self._reserve(sent, read, inner)

        works = [
            Work([copy for place, nbytes in sent for copy in ports[place].upload(nbytes)]),
            *self._works(own, step, buffers),
            Work([copy for place, nbytes in read for copy in ports[place].download(nbytes)]),
        ]
        self._recorded = _Recorded([ports[place] for place, _ in sent], [ports[place] for place, _ in read])
        self._scratch.keep(0, key, [Submit(self._gpu, commands) for commands in _bounded(works)])

    def _reserve(
        self, sent: list[_Need], read: list[_Need], inner: list[_Need]
    ) -> tuple[dict[Hashable, StagedBuffer], dict[Hashable, Buffer]]:
        """The ports of what crosses to or from the host, and the device's side of every buffer."""
        sizes: dict[Hashable, int] = {}
        for place, nbytes in sent + read + inner:
            sizes[place] = max(sizes.get(place, 0), nbytes)
        written = {place: sizes.pop(place) for place in dict(sent)}
        results = {place: sizes.pop(place) for place in dict(read) if place not in written}
        self._scratch.reserve(list(written.values()), list(results.values()), list(sizes.values()))
        ports = dict(zip(written | results, self._scratch.ports, strict=True))
        buffers = dict(zip(sizes, self._scratch.buffers, strict=True))
        return ports, buffers | {place: port.device for place, port in ports.items()}

    def _works(self, own: _PlacedRoutine, step: _Step, buffers: Mapping[Hashable, Buffer]) -> Iterator[Work]:
        placed = {name: own.placed(name, buffers) for name in own.regions}
        writer, indices_at = CommandWriter(self._kernels, self._weights, placed), 1
        needed, (slices, batches, states) = rows.needed(own.routine, own.extents), step
        for name, op in own.routine.ops.items():
            if isinstance(op, Gather):
                yield from writer.gather(name, op, buffers[_WORDS], indices_at) if name in needed else ()
                indices_at += own.given[name]
            elif name not in needed:
                continue
            elif isinstance(op, Recurrent):
                assert states is not None
                yield from self._recurrent.works(name, op, batches, placed, buffers[_WORDS], states)
            elif isinstance(op, Attend):
                attending = next(each for each in slices if op.index in each.layers)
                pages = cast(GpuPool, attending.pool).segments(attending.layers[op.index])
                for each in slices[attending]:
                    x, y = placed[op.x].buffers[each.band], placed[name].buffers[each.band]
                    bound = Buffers(buffers[each], x, y, *(buffers[place] for place in _FOR_ATTENTION))
                    for commands in each.kernels.submits(each.plan.outline, bound, pages):
                        yield Work(commands, each.multiplies(attending.spec))
            else:
                yield from writer.tokenwise(name, op)


def _in_bands(own: _PlacedRoutine, arrays: Mapping[str, Array]) -> list[Array]:
    bands = []
    for name, x in arrays.items():
        band = own.extents[name].band
        bands += [x[first : first + band] for first in range(0, len(x), band)]
    return bands


def _bounded(works: Iterable[Work]) -> Iterator[list[Command]]:
    """The commands of each submit."""
    commands: list[Command] = []
    total = 0.0
    for work in works:
        if total and total + work.multiplies > SUBMIT_WORK:
            yield commands
            commands, total = [], 0
        commands += work.commands
        total += work.multiplies
    yield commands
