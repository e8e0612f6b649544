"""Run a program. A step with the sizes of the last is a replay: one submit, one wait and one read."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.gpu import plan as planning
from edgeattn.gpu.attention import SUBMIT_WORK, Attention, Buffers
from edgeattn.gpu.device import Command, Transfer
from edgeattn.gpu.gpu import Gpu, Submit
from edgeattn.gpu.memory import Memory, Port
from edgeattn.gpu.model import rows
from edgeattn.gpu.model.commands import Kernels, Placed, Work, Writer
from edgeattn.gpu.model.weights import Weights
from edgeattn.gpu.pool import GpuPool
from edgeattn.gpu.scratch import Scratch
from edgeattn.op import Array, AttentionSpec
from edgeattn.op.program import Attend, Gather, Input, Program, Routine, widths
from edgeattn.op.weights import Files
from edgeattn.plugin import Allocator
from edgeattn.plugin.compiling import Attending


class _Slice(NamedTuple):
    """A part of one step's attention, planned once for all the layers that it suits."""

    kernels: Attention
    band: int
    plan: planning.Plan
    multiplies: int


class _Routine:
    """A routine, and all about it that no run changes."""

    def __init__(self, routine: Routine, specs: Sequence[AttentionSpec]) -> None:
        self.routine, self.widths = routine, widths(routine, specs)
        self.slots = rows.slots(routine, self.widths)
        self.inputs = {name: op for name, op in routine.ops.items() if isinstance(op, Input)}
        self.gathers = {name: op for name, op in routine.ops.items() if isinstance(op, Gather)}
        self.attends = {name: op for name, op in routine.ops.items() if isinstance(op, Attend)}
        self.outputs = list(dict.fromkeys(each.source for each in routine.outputs.values()))
        self.given: dict[str, int] = {}
        self.extents: dict[str, rows.Extent] = {}


class _Recorded(NamedTuple):
    ports: list[Port]
    """For what a run sends: indices, each slice's plan, and each band of each Input."""
    results: list[Port]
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
        self._routines = [_Routine(each, specs) for each in program.routines]
        self._memory = Memory(gpu, allocators[0])
        self._scratch = Scratch(Memory(gpu, allocators[1]))
        self._recorded = _Recorded([], [])
        try:
            ops = [op for each in program.routines for op in each.ops.values()]
            self._weights = Weights(self._memory, ops, files)
        except BaseException:
            self.close()
            raise
        self.weight_nbytes = self._weights.nbytes

    def close(self) -> None:
        with self._gpu.in_use():
            self._scratch.release()
            self._memory.close()

    def run(
        self, routine: int, host: Mapping[str, Array], layers: Mapping[int, tuple[Attending, int]]
    ) -> dict[str, Array]:
        own = self._routines[routine]
        inputs = {
            name: np.ascontiguousarray(host[op.name], np.float32).reshape(-1, op.width)
            for name, op in own.inputs.items()
        }
        given = {name: len(x) for name, x in inputs.items()}
        given |= {name: host[op.indices].size for name, op in own.gathers.items()}
        if given != own.given or not own.extents:
            own.extents = rows.extents(own.routine, own.widths, given, self._memory.buffer_bytes)
            own.given = given
        indices = np.concatenate(
            [np.zeros(1, np.int32), *(_indices(own, op, host) for op in own.gathers.values())]
        )

        slices: dict[Attending, list[_Slice]] = {}
        for name, op in own.attends.items():
            if (attending := layers[op.index][0]) not in slices:
                slices[attending] = self._plan(attending, own.extents[name])
        every = list(itertools.chain(*slices.values()))
        key = (routine, *given.values(), *((x.band, x.plan.outline, x.plan.nbytes) for x in every))

        results = {
            name: np.empty((own.extents[name].rows, own.widths[name]), np.float32) for name in own.outputs
        }
        sent = [indices, *(each.plan.words for each in every), *_in_bands(own, inputs)]
        with self._gpu.in_use():
            try:
                if self._scratch.keys.get(0) != key:
                    self._record(own, layers, slices, indices.nbytes, key)
                ports, outputs = self._recorded
                writes = [Transfer(port.host, x) for port, x in zip(ports, sent, strict=True)]
                reads = [
                    Transfer(port.host, x) for port, x in zip(outputs, _in_bands(own, results), strict=True)
                ]
                submits = self._scratch.submits[0]
                for submit in submits:
                    submit.run(writes if submit is submits[0] else (), reads if submit is submits[-1] else ())
            except BaseException:
                self._scratch.release()
                raise
        return {name: results[each.source] for name, each in own.routine.outputs.items()}

    def _plan(self, attending: Attending, extent: rows.Extent) -> list[_Slice]:
        pool, step, spec = cast(GpuPool, attending.pool), attending.plan, attending.spec
        if not extent.rows == step.queries == step.appended:
            raise BadInput(f"the inputs do not fit the model: {extent.rows} rows meet {step.queries} tokens")
        pool.share(self._scratch)
        kernels = pool.kernels(spec)
        slices = []
        for parts, plan in pool.slices(step, spec, extent.band):
            sizes = ((len(each.queries), each.sequence.length - each.sequence.start) for each in parts)
            multiplies = sum(kernels.multiplies(spec, *each) for each in sizes)
            slices.append(_Slice(kernels, parts[0].first_row // extent.band, plan, multiplies))
        return slices

    def _record(
        self,
        own: _Routine,
        layers: Mapping[int, tuple[Attending, int]],
        slices: Mapping[Attending, Sequence[_Slice]],
        index_bytes: int,
        key: Hashable,
    ) -> None:
        every = list(itertools.chain(*slices.values()))
        bands = {name: extent.bands() for name, extent in own.extents.items()}
        sizes: dict[tuple[int, int], int] = {}
        for name, slot in own.slots.items():
            for band, some in enumerate(bands[name]):
                sizes[slot, band] = max(sizes.get((slot, band), 0), 4 * own.widths[name] * len(some))

        def places(names: Iterable[str]) -> list[tuple[int, int, int]]:
            """Of each band: its slot, its number and its bytes."""
            return [
                (own.slots[x], band, 4 * own.widths[x] * len(some))
                for x in names
                for band, some in enumerate(bands[x])
            ]

        inputs, outputs = places(own.inputs), places(own.outputs)
        crossing = list(dict.fromkeys(each[:2] for each in inputs + outputs))
        inner = [each for each in sizes if each not in crossing]
        small = [index_bytes, *(each.plan.nbytes for each in every)]
        shared = [
            max((x.kernels.scratch_bytes(x.plan.outline)[i] for x in every), default=0) for i in range(3)
        ]
        scratch = self._scratch
        scratch.reserve(small + [sizes[each] for each in crossing], shared + [sizes[each] for each in inner])
        ports = dict(zip(crossing, scratch.ports[len(small) :], strict=True))
        buffers = {place: port.device for place, port in ports.items()} | dict(
            zip(inner, scratch.buffers[3:], strict=True)
        )
        placed = {
            name: Placed(
                own.widths[name], bands[name], [buffers[slot, band] for band in range(len(bands[name]))]
            )
            for name, slot in own.slots.items()
        }
        sent = [
            *zip(scratch.ports, small, strict=False),
            *((ports[slot, band], n) for slot, band, n in inputs),
        ]
        read = [(ports[slot, band], nbytes) for slot, band, nbytes in outputs]
        plans = {id(each): port.device for each, port in zip(every, scratch.ports[1:], strict=False)}

        def works() -> Iterator[Work]:
            writer, indices_at = Writer(self._kernels, self._weights, placed), 1
            yield Work([copy for port, nbytes in sent for copy in port.upload(nbytes)])
            for name, op in own.routine.ops.items():
                if isinstance(op, Gather):
                    yield from writer.gather(name, op, scratch.ports[0].device, indices_at)
                    indices_at += own.given[name]
                elif isinstance(op, Attend):
                    attending, layer = layers[op.index]
                    pages = cast(GpuPool, attending.pool).segments(layer)
                    for each in slices[attending]:
                        x, y = (placed[which].buffers[each.band] for which in (op.x, name))
                        bound = Buffers(plans[id(each)], x, y, *scratch.buffers[:3])
                        yield from (
                            Work(some, each.multiplies)
                            for some in each.kernels.submits(each.plan.outline, bound, pages)
                        )
                else:
                    yield from writer.tokenwise(name, op)
            yield Work([copy for port, nbytes in read for copy in port.download(nbytes)])

        self._recorded = _Recorded([port for port, _ in sent], [port for port, _ in read])
        scratch.keep(0, key, [Submit(self._gpu, commands) for commands in _bounded(works())])


def _indices(own: _Routine, op: Gather, host: Mapping[str, Array]) -> Array:
    """Checked, so that no kernel reads out of bounds. As in ONNX, a negative one counts from the end."""
    count = sum(own.extents[x].rows if isinstance(x, str) else x.outputs for x in op.sources)
    indices = host[op.indices].ravel()
    for index in (indices.min(), indices.max()) if indices.size > 1 else indices:
        if not -count <= index < count:
            raise BadInput(f"the index {index} is outside a table of the model that has {count} rows")
    return np.asarray(indices % max(count, 1), np.int32)


def _in_bands(own: _Routine, arrays: Mapping[str, Array]) -> list[Array]:
    return [x[band.start : band.stop] for name, x in arrays.items() for band in own.extents[name].bands()]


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
