"""Run a program: check what the host gives, then call C once. What a step has bound stays for the next."""

from array import array
from collections.abc import Mapping, Sequence
from ctypes import addressof
from typing import NamedTuple

import numpy as np

from edgeattn.errors import BadInput, Error, OutOfMemory, memory_errors
from edgeattn.op import Array, AttentionSpec
from edgeattn.plugin import Allocator, StepPlan, native
from edgeattn.plugin.compiling import Attending
from edgeattn.plugin.states import HostStates, Recurring
from edgeattn.program.given import checked_indices, given_to
from edgeattn.program.ops import Attend, Gather, Op, Program, Recurrent, Routine, require_weights, widths
from edgeattn.program.weights import Files
from edgeattn_cpu import library, transitions
from edgeattn_cpu.arena import ArenaPlan
from edgeattn_cpu.encoding import CStep, Encoded
from edgeattn_cpu.pool import CpuPool
from edgeattn_cpu.scratch import Scratch
from edgeattn_cpu.weights import PackedWeights

_SPARE_BYTES = 2**18  # the arena may be this much more than four times what a step needs, before it shrinks
CALL_SECONDS = 0.25  # after this long, C returns between two ops, so that Python notices Ctrl-C
_UNSET = np.zeros((1, 1, 1), np.float32)  # stands in for the rows of a call, which its op fills in


class Timings:
    """Seconds by the kind of op, or None while nobody asks."""

    seconds: dict[str, float] | None = None


class CpuExecutable:
    def __init__(
        self,
        program: Program,
        files: Files,
        specs: Sequence[AttentionSpec],
        allocators: tuple[Allocator, Allocator],
        threads: int,
        timings: Timings,
    ) -> None:
        isa, self._timings = library.chosen_isa(), timings
        plans = [ArenaPlan(each, widths(each, specs)) for each in program.routines]
        ops = [op for each in program.routines for op in each.ops.values()]
        require_weights(ops, files)
        self._arena = Scratch(allocators[1])
        self._routines: list[_EncodedRoutine] = []
        with memory_errors():
            self._weights = PackedWeights(isa, ops, files, allocators[0], threads)
        self.weight_nbytes = self._weights.streamed_nbytes(ops)
        try:
            for routine, plan in zip(program.routines, plans, strict=True):
                step = CStep(addressof(isa), threads, CALL_SECONDS)
                self._routines.append(_EncodedRoutine(routine, specs, plan, self._weights, self._arena, step))
        except BaseException:
            self.close()
            raise

    def run(
        self,
        routine: int,
        host: Mapping[str, Array],
        attendings: Sequence[Attending],
        recurring: Recurring | None = None,
    ) -> dict[str, Array]:
        if not self._routines:
            raise BadInput("the model is closed: load it again")
        return self._routines[routine].run(host, attendings, recurring, self._timings.seconds)

    def close(self) -> None:
        self._routines = []
        self._arena.release()
        self._weights.close()


class _Table(NamedTuple):
    """What a Gather's indices count through."""

    own_count: int
    matrix_rows: int
    source_counts: list[int]


class _Bound(NamedTuple):
    """What stays of an attending from step to step."""

    pool: CpuPool
    spec: AttentionSpec
    """It keeps alive what `binding` points to."""
    binding: library.CBinding
    shared: bool
    counts: set[int]
    """Of its ops' rows."""


class _EncodedRoutine:
    def __init__(
        self,
        routine: Routine,
        specs: Sequence[AttentionSpec],
        plan: ArenaPlan,
        weights: PackedWeights,
        arena: Scratch,
        step: CStep,
    ) -> None:
        self._routine, self._specs, self._plan, self._arena, self._step = routine, specs, plan, arena, step
        self._library = library.load()
        self._encoded = encoded = Encoded(routine, plan.tensors, weights)
        self._buffers = array("Q", [0] * (plan.first_region + plan.regions))
        self._counts = array("q", [0] * len(plan.given))
        step.ops = addressof(encoded.ops)
        step.buffers, step.counts = self._buffers.buffer_info()[0], self._counts.buffer_info()[0]

        tensors = plan.tensors
        self._tables = [
            _Table(
                tensors[name].count,
                sum(x.outputs for x in op.sources if not isinstance(x, str)),
                [tensors[x].count for x in op.sources if isinstance(x, str)],
            )
            for name, op in plan.given.items()
            if isinstance(op, Gather)
        ]
        self._outputs = [(tensors[name].count, tensors[name].width) for name in plan.outputs]
        self._floats = sorted({*range(plan.first_region)} - {each.own_count for each in self._tables})
        """The buffers of the Inputs and the outputs."""
        self._results = {name: tensors[each.source].buffer for name, each in routine.outputs.items()}
        self._placed: object = None
        """The counts, and the arena's address and size, for which the regions' addresses hold."""
        self._bound_for: object = None
        """All about the attendings that the Attend ops and `_bound` were filled in from."""
        self._bound: list[_Bound] = []
        self._recurrent = [
            (name, op, to)
            for name, to in zip(encoded.names, encoded.ops, strict=True)
            if isinstance(op := routine.ops[name], Recurrent)
        ]
        self._keeping_ops = max(
            (at + 1 for at, name in enumerate(encoded.names) if _keeps(routine.ops[name])), default=0
        )
        """A step that wants no output rows ends after these."""
        self._recurrent_counts = {to.out.count for _, _, to in self._recurrent}
        self._states: HostStates | None = None
        """The pool for which the recurrent ops know where their states lie."""

    def run(
        self,
        host: Mapping[str, Array],
        attendings: Sequence[Attending],
        recurring: Recurring | None,
        seconds: dict[str, float] | None,
    ) -> dict[str, Array]:
        arrays = [given_to(op, host) for op in self._plan.given.values()]
        counts = list(map(len, arrays))
        kept = []
        for count, rows, sources in self._tables:
            for source in sources:
                rows += counts[source]
            kept.append(indices := array("q", checked_indices(arrays[count], rows)))
            self._buffers[count] = indices.buffer_info()[0]
        calls = self._enter(attendings, counts)
        if self._recurrent:
            kept.append(self._enter_states(recurring, counts))
        if self._placed != (counts, self._arena.address, self._arena.nbytes):
            self._place(counts)
        try:
            arrays += [np.empty((counts[count], width), np.float32) for count, width in self._outputs]
        except MemoryError as error:
            raise OutOfMemory(f"the system refused memory for a step's outputs: {error}") from error
        for at in self._floats:
            self._buffers[at] = native.address(arrays[at])
        self._call(calls, seconds)
        given = len(counts)
        return {name: arrays[at] if at >= given else arrays[at].copy() for name, at in self._results.items()}

    def _place(self, counts: list[int]) -> None:
        self._placed, arena = None, self._arena
        *offsets, end = self._plan.offsets(counts)
        self._counts[:] = array("q", counts)
        wants_rows = any(counts[count] for count, _ in self._outputs)
        self._step.op_count = len(self._encoded.ops) if wants_rows else self._keeping_ops
        needed = end + self._library.cpu_step_scratch_bytes(addressof(self._step))
        if arena.nbytes > 4 * needed + _SPARE_BYTES:
            arena.release()
        arena.reserve(needed)
        for at, offset in enumerate(offsets, self._plan.first_region):
            self._buffers[at] = arena.address + offset
        self._step.scratch, self._placed = arena.address + end, (counts, arena.address, arena.nbytes)

    def _enter(self, attendings: Sequence[Attending], counts: list[int]) -> bytes:
        """Each one's `cpu_attending`, end to end."""
        key = [(each.pool, each.layers, _settings(each.spec)) for each in attendings]
        if key != self._bound_for:
            self._bound_for = None
            self._bind(attendings)
            self._bound_for = [(pool, dict(layers), settings) for pool, layers, settings in key]
        calls = b""
        plans: dict[tuple[CpuPool, bool], StepPlan] = {}
        for each, (pool, _, binding, shared, attended) in zip(attendings, self._bound, strict=True):
            plan = plans.setdefault((pool, shared), each.plan)
            if plan is not each.plan:
                raise BadInput("a pool has two plans in one step: give all of its attentions the same")
            for count in attended:
                if counts[count] != plan.queries:
                    raise BadInput(
                        f"the inputs do not fit the model: {counts[count]} rows meet {plan.queries} tokens"
                    )
            pool.enter_checked(plan, each.spec, binding, shared)
            calls += bytes(binding) + native.pack_call(each.spec, _UNSET, _UNSET, _UNSET, _UNSET)
        return calls

    def _enter_states(self, recurring: Recurring | None, counts: list[int]) -> "array[int]":
        """The step points into what this returns."""
        if recurring is None or not isinstance(pool := recurring.pool, HostStates):
            raise BadInput("the model's program has recurrent state, and its cache none: prepare it again")
        if pool is not self._states:
            self._states = None
            for name, op, to in self._recurrent:
                to.state_at = transitions.state_at(pool, name, op)
            self._states = pool
        packed = transitions.encoded(recurring, {counts[each] for each in self._recurrent_counts})
        self._step.transitions = packed.buffer_info()[0]
        self._step.transition_count = len(recurring.transitions)
        return packed

    def _bind(self, attendings: Sequence[Attending]) -> None:
        self._bound = []
        sharing = {op.index for op in self._routine.ops.values() if isinstance(op, Attend) and op.shared}
        for each in attendings:
            assert isinstance(each.pool, CpuPool)
            each.pool.scratches.add(self._arena)
            shared = not sharing.isdisjoint(each.layers)
            binding = each.pool.binding(0, each.spec, shared)
            self._bound.append(_Bound(each.pool, each.spec, binding, shared, set()))
        places = {index: at for at, each in enumerate(attendings) for index in each.layers}
        for name, encoded in zip(self._encoded.names, self._encoded.ops, strict=True):
            if isinstance(op := self._routine.ops[name], Attend):
                at = places.get(op.index)
                layer = -1 if at is None else attendings[at].layers[op.index]
                if at is None or not _serves(self._bound[at], op, layer, self._specs[op.index]):
                    raise BadInput(f"the model's attention {name!r} does not fit its cache: prepare it again")
                encoded.attending, encoded.layer = at, layer
                self._bound[at].counts.add(encoded.out.count)

    def _call(self, calls: bytes, seconds: dict[str, float] | None) -> None:
        step, measured = self._step, None if seconds is None else np.zeros(len(self._encoded.ops))
        step.done, step.seconds = 0, None if measured is None else native.address(measured)
        while step.done < step.op_count:
            if failure := self._library.cpu_run(addressof(step), calls):
                raise Error(f"the CPU kernel refused a call: {failure.decode()}")
        if seconds is not None and measured is not None:
            for name, each in zip(self._encoded.names, measured.tolist(), strict=True):
                kind = self._routine.ops[name].op
                seconds[kind] = seconds.get(kind, 0) + each


def _keeps(op: Op) -> bool:
    """Whether it leaves something for later steps."""
    return isinstance(op, Recurrent) or (isinstance(op, Attend) and not op.shared)


def _settings(x: AttentionSpec) -> tuple[object, ...]:
    """All but the mask and the rotation, which come with each call."""
    options = (x.causal, x.window, x.scale, x.softcap, x.output_scale, id(x.alibi), id(x.sinks))
    return x.heads, x.kv_heads, x.head_dim, x.value_dim, options, id(x.smoothing)


def _serves(bound: _Bound, op: Attend, layer: int, spec: AttentionSpec) -> bool:
    layout = bound.pool.layout
    sizes = {(x.kv_heads, x.head_dim, x.value_dim) for x in (spec, bound.spec, layout)}
    alike = len(sizes) == 1 and (spec.heads, op.shared) == (bound.spec.heads, bound.shared)
    return alike and 0 <= layer < layout.layers
