"""A model's program, compiled by the backend that runs all of it."""

import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from edgeattn.errors import BadInput, Unsupported
from edgeattn.op import Array, AttentionSpec, Rotation, checks
from edgeattn.plugin import Allocator, Pool, StepPlan, smoothing
from edgeattn.plugin.choice import Choice
from edgeattn.plugin.compiling import Attending, Compiles, RecurrentExecutable, compiles_for_gpu
from edgeattn.plugin.states import KeepsStates, Recurring
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Attention
from edgeattn.program.ops import Attend, Program, Recurrent, Routine
from edgeattn.program.padding import require_right_padding
from edgeattn.program.tables import DiskTables
from edgeattn.program.weights import Files

T = TypeVar("T")
_log = logging.getLogger("edgeattn")


class Stepping(NamedTuple):
    """The step that a run's attentions are part of."""

    place: Callable[[int], tuple[Pool, int, StepPlan]]
    """For a layer: its pool, its number there, and the pool's plan."""
    shape: tuple[int, int, int]
    """(batch, tokens, keys), as a mask has them."""
    real: Array | None = None
    """bool (batch, tokens), if the step leaves out padding."""
    recurring: Recurring | None = None


class AttentionGroup(NamedTuple):
    """Attentions that differ only in their layer."""

    attention: Attention
    spec: AttentionSpec
    op: Attend
    layers: dict[int, int]
    """By each one's index."""
    numbers: dict[int, int]
    """The same within their pool, once the first step has told."""


def gpus_get_models() -> bool:
    given = os.environ.get("EDGEATTN_GPU_OFFLOAD") or "model"
    return checks.one_of("EDGEATTN_GPU_OFFLOAD", given, ("model", "attention")) == "model"


def whole_model(fused: Fused, choice: Choice, compile_it: Callable[[], T]) -> T | str:
    """What `compile_it` makes, or why the backend gets only the attention."""
    if not isinstance(choice.backend, Compiles):
        return f"backend {choice.name} provides only attention"
    if compiles_for_gpu(choice.backend) and not gpus_get_models():
        return "EDGEATTN_GPU_OFFLOAD is attention"
    if fused.lowered is None:
        _log.info("only attention runs on %s, because %s", choice.name, fused.manifest.obstacle)
        return str(fused.manifest.obstacle)
    try:
        return compile_it()
    except Unsupported as error:
        _log.warning("only attention runs on %s, because %s", choice.name, error)
        return str(error)


def read_program(fused: Fused) -> tuple[Program, Files]:
    assert fused.lowered is not None
    program, manifest = fused.lowered.program(), fused.manifest
    if not program.routines:
        raise BadInput("the model's program is empty: prepare the model again")
    return program, Files(Path(manifest.weights_folder), fused.lowered.constants, manifest.weights)


def require_smoothing(pool: Pool, spec: AttentionSpec) -> None:
    """Nothing can turn and smooth for a pool in the middle of a program."""
    if not smoothing.takes(pool, spec):
        raise Unsupported("this model's int8 keys need smoothing, and the backend's pool does not apply it")


class CompiledProgram:
    def __init__(
        self,
        program: Program,
        files: Files,
        attentions: Sequence[Attention],
        specs: Sequence[AttentionSpec],
        choice: Choice,
        allocators: tuple[Allocator, Allocator],
    ) -> None:
        """`allocators` are for weights, and for activations."""
        assert isinstance(choice.backend, Compiles)
        ops = [op for routine in program.routines for op in routine.ops.values()]
        self._recurs = any(isinstance(op, Recurrent) for op in ops)
        if self._recurs and not isinstance(choice.backend, KeepsStates):
            raise Unsupported(f"backend {choice.name} keeps no recurrent state")
        self.groups = [_groups(each, attentions, specs) for each in program.routines]
        with ExitStack() as stack:
            self._tables = tables = stack.enter_context(closing(DiskTables(program, files)))
            self._executable = choice.backend.compile(tables.program, files, specs, allocators, choice.target)
            stack.callback(self._executable.close)
            self.close = weakref.finalize(self, stack.pop_all().close)
        self.close.atexit = False
        self.weight_nbytes: int | None = getattr(self._executable, "weight_nbytes", None)
        """What a step reads of the weights, if the backend holds them otherwise than the files do."""

    def run(self, routine: int, inputs: Mapping[str, Array], step: Stepping) -> dict[str, Array]:
        """The routine's outputs, as float32 (rows, columns)."""
        inputs, attendings = self._tables.with_rows(routine, inputs), []
        narrowed: dict[tuple[StepPlan, str], StepPlan] = {}
        for group in self.groups[routine]:
            pool, _, plan = step.place(group.attention.layer)
            if not group.numbers:
                require_smoothing(pool, group.spec)
                group.numbers.update({index: step.place(layer)[1] for index, layer in group.layers.items()})
            whole = plan
            if group.op.rows is not None:
                if (plan, group.op.rows) not in narrowed:
                    narrowed[plan, group.op.rows] = plan.for_last_rows(_rows(group, inputs).tolist())
                plan = narrowed[plan, group.op.rows]
            elif group.attention.shared:
                plan = plan.without_appends
            attendings.append(Attending(pool, plan, _spec(group, inputs, step, whole), group.numbers))
        if not self._recurs:
            return self._executable.run(routine, inputs, attendings)
        if step.recurring is None:
            raise BadInput("the model's program has states that its manifest lacks: prepare the model again")
        return cast(RecurrentExecutable, self._executable).run(routine, inputs, attendings, step.recurring)


def _groups(
    routine: Routine, attentions: Sequence[Attention], specs: Sequence[AttentionSpec]
) -> list[AttentionGroup]:
    groups: dict[object, AttentionGroup] = {}
    for op in routine.ops.values():
        if isinstance(op, Attend) and 0 <= op.index < len(attentions):
            attention = attentions[op.index]
            if op.shared != attention.shared:
                raise BadInput(f"the program contradicts {attention.name!r}: prepare the model again")
            alike = replace(attention, name="", layer=0, past=None, present=None)
            key = (alike, op.mask, op.angles, op.rows, id(specs[op.index].smoothing))
            group = groups.setdefault(key, AttentionGroup(attention, specs[op.index], op, {}, {}))
            group.layers[op.index] = attention.layer
    if not groups:
        raise BadInput("the model's program has no attention: prepare the model again")
    return list(groups.values())


def _rows(group: AttentionGroup, inputs: Mapping[str, Array]) -> Array:
    if (rows := inputs.get(str(group.op.rows))) is None:
        raise BadInput(f"attention {group.attention.name!r} lacks its rows: prepare the model again")
    return rows


def _spec(
    group: AttentionGroup, inputs: Mapping[str, Array], step: Stepping, plan: StepPlan
) -> AttentionSpec:
    attention, spec, op, _, _ = group
    try:
        if op.angles is not None:
            shape = (plan.queries, attention.rope_dim // 2)
            cos, sin = inputs[op.angles[0]].reshape(shape), inputs[op.angles[1]].reshape(shape)
            if op.rows is not None and len(rows := _rows(group, inputs)) < plan.queries:
                cos, sin = cos[rows], sin[rows]
            spec = spec.with_rotation(Rotation(cos, sin, attention.interleaved))
        given = None if op.mask is None else inputs[op.mask]
    except (KeyError, ValueError):
        raise BadInput(
            f"attention {attention.name!r} lacks its mask, or one row of angles for each token"
        ) from None
    if given is not None:
        batch, tokens, keys = step.shape
        mask = checks.mask(given, (batch, spec.heads, tokens, keys))
        if not mask.all() if mask.dtype == bool else mask.any():  # most have no padding, and need not be sent
            require_right_padding(attention, step.real)
            spec = replace(spec, mask=mask)
    return spec
