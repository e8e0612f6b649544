"""A whole model on the backend's device. onnxruntime only computes its ids, angles, masks and shapes."""

import logging
import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from edgeattn.cache import RuntimeManager
from edgeattn.errors import BadInput, Unsupported
from edgeattn.graph.fused import Fused
from edgeattn.graph.manifest import Attention
from edgeattn.graph.smoothing import smoothed_program, stored_factors
from edgeattn.op import Array, AttentionSpec, Rotation, checks
from edgeattn.op.program import Attend, Gather, Input, Routine
from edgeattn.op.weights import Constants, Files, Stored
from edgeattn.plugin import Allocator, Pool, StepPlan
from edgeattn.plugin.choice import Choice, choose
from edgeattn.plugin.compiling import Attending, Compiles
from edgeattn.runtime.decode import Run
from edgeattn.runtime.engine import Engine
from edgeattn.runtime.lengths import require_right_padding
from edgeattn.runtime.loading import own_options

_log = logging.getLogger("edgeattn")


class Stepping(NamedTuple):
    """The step that a run's attentions are part of."""

    place: Callable[[int], tuple[Pool, int, StepPlan]]
    """For a layer: its pool, its number there, and the pool's plan."""
    shape: tuple[int, int, int]
    """(batch, tokens, keys), as a mask has them."""
    real: Array | None = None
    """bool (batch, tokens), if the step leaves out padding."""


Planner: TypeAlias = Callable[[Attention, Array | None], Stepping]
"""Gets the first attention, and the (batch, tokens) that the host has found, if it computes them."""

Opener: TypeAlias = Callable[[Fused], Engine]
"""Opens one of a program's graphs for the host."""


def wanted() -> bool:
    given = os.environ.get("EDGEATTN_GPU_OFFLOAD") or "model"
    return checks.one_of("EDGEATTN_GPU_OFFLOAD", given, ("model", "attention")) == "model"


def choose_for(
    fused: Fused,
    backend: str,
    threads: int | None,
    specs: Sequence[AttentionSpec],
    without: Collection[str] = (),
) -> Choice:
    """A GPU that would get only the attention must beat the CPU at it. One that gets it all need not."""
    return choose(backend, threads, specs, without=without, race=fused.lowered is None or not wanted())


def offload(
    fused: Fused,
    choice: Choice,
    specs: Sequence[AttentionSpec],
    allocators: tuple[Allocator, Allocator],
    opener: Opener = lambda graph: Engine(graph, own_options(), 1),
) -> "Offloaded | str":
    """Or why the backend gets only the attention. `allocators` are for weights, and for activations."""
    if not isinstance(choice.backend, Compiles):
        return f"backend {choice.name} provides only attention"
    if not wanted():
        return "EDGEATTN_GPU_OFFLOAD is attention"
    if fused.lowered is None:
        _log.info("only attention runs on %s, because %s", choice.name, fused.manifest.obstacle)
        return str(fused.manifest.obstacle)
    try:
        return Offloaded(fused, choice, specs, allocators, opener)
    except Unsupported as error:
        _log.warning("only attention runs on %s, because %s", choice.name, error)
        return str(error)


class Offloaded:
    def __init__(
        self,
        fused: Fused,
        choice: Choice,
        specs: Sequence[AttentionSpec],
        allocators: tuple[Allocator, Allocator],
        opener: Opener,
    ) -> None:
        assert fused.lowered is not None and isinstance(choice.backend, Compiles)
        program, manifest = fused.lowered.program(), fused.manifest
        if not program.routines:
            raise BadInput("the model's program is empty: prepare the model again")
        constants = Constants(fused.lowered.constants)
        program = smoothed_program(program, constants, specs, stored_factors(manifest, specs))
        files = Files(Path(manifest.weights_folder), constants.data, manifest.weights)
        self._routines = [_Routine(each, fused, files, specs, opener) for each in program.routines]
        self.engine = self._routines[0].engine
        """A part for the host, which has the model's metadata."""
        self.inputs = {name: port for each in self._routines for name, port in each.inputs.items()}
        self._executable = choice.backend.compile(program, files, specs, allocators, choice.target)
        self.close = weakref.finalize(self, self._executable.close)
        self.close.atexit = False

    def run(self, feeds: Mapping[str, Any], planner: Planner, options: Any = None) -> dict[str, Array]:
        """The model's outputs. Those of a Decoder's program are (rows, columns). `options` are RunOptions."""
        number = next((at for at, each in enumerate(self._routines) if each.applies(feeds)), 0)
        own = self._routines[number]
        results = host = _run(own.engine, feeds, options)
        step = planner(own.groups[0].attention, host.get(own.routine.sizes or ""))
        real = None if step.real is None else step.real.ravel()
        if real is not None:
            host = host | {name: host[name].reshape(len(real), -1)[real] for name in own.per_token}

        attendings = []
        for group in own.groups:
            pool, _, plan = step.place(group.attention.layer)
            if not group.numbers:
                group.numbers.update({index: step.place(layer)[1] for index, layer in group.layers.items()})
            attendings.append(Attending(pool, plan, _spec(group, host, step, plan), group.numbers))

        for name, rows in self._executable.run(number, host, attendings).items():
            output = own.routine.outputs[name]
            if real is not None:
                rows, packed = np.zeros((len(real), rows.shape[1]), rows.dtype), rows
                rows[real] = packed
            rows = rows if output.shape is None else rows.reshape(host[output.shape])
            results[name] = rows.astype(output.dtype, copy=False)
        return results if own.tail is None else results | _run(own.tail, {**feeds, **results}, options)

    def for_decoder(self, manager: RuntimeManager, logits: str) -> Run:
        pools = manager.pools

        def run(
            feeds: dict[str, Array], plans: Sequence[StepPlan], shape: tuple[int, int, int]
        ) -> list[Array]:
            def place(layer: int) -> tuple[Pool, int, StepPlan]:
                pool, number = manager.pool(layer)
                return pool, number, plans[pools.index(pool)]

            stepping = Stepping(place, shape)
            return [self.run(feeds, lambda *_: stepping)[logits][None]]

        return run


class _Group(NamedTuple):
    """Attentions that differ only in their layer."""

    attention: Attention
    spec: AttentionSpec
    op: Attend
    layers: dict[int, int]
    """By each one's index."""
    numbers: dict[int, int]
    """The same within their pool, once the first step has told."""


class _Routine:
    def __init__(
        self, routine: Routine, fused: Fused, files: Files, specs: Sequence[AttentionSpec], opener: Opener
    ) -> None:
        def opened(graph: Stored) -> Engine:
            content = files.read(graph).tobytes()
            try:
                return opener(Fused(content, fused.manifest))
            except BadInput as error:
                # If the model itself is at fault, the attempt with all of it will say so.
                raise Unsupported(f"its part for the host does not load ({error})") from error

        self.routine, self.engine = routine, opened(routine.host)
        self.tail = opened(routine.tail) if routine.tail else None
        ports = self.engine.inputs | (self.tail.inputs if self.tail else {})
        self.inputs = {name: port for name, port in ports.items() if name not in routine.outputs}
        self.per_token: set[str] = set()
        groups: dict[object, _Group] = {}
        for op in routine.ops.values():
            if isinstance(op, Attend) and 0 <= op.index < len(specs):
                attention = fused.manifest.attentions[op.index]
                key = (replace(attention, name="", layer=0, past=None, present=None), op.mask, op.angles)
                group = groups.setdefault(key, _Group(attention, specs[op.index], op, {}, {}))
                group.layers[op.index] = attention.layer
                self.per_token.update(op.angles or ())
            elif isinstance(op, Input | Gather):
                self.per_token.add(op.name if isinstance(op, Input) else op.indices)
        self.groups = list(groups.values())
        needed = {*self.per_token, routine.sizes, *(each.op.mask for each in self.groups)}
        if not self.groups or needed - {None} - self.engine.outputs:
            raise BadInput("the model's program does not fit its host's graph: prepare the model again")

    def applies(self, feeds: Mapping[str, Any]) -> bool:
        when = self.routine.when
        return when is None or bool(feeds[when[0]].any()) == when[1]


def _run(engine: Engine, feeds: Mapping[str, Any], options: Any) -> dict[str, Array]:
    names, given = list(engine.outputs), {name: feeds[name] for name in engine.inputs if name in feeds}
    return dict(zip(names, engine.run(names, given, options), strict=True))


def _spec(group: _Group, host: Mapping[str, Array], step: Stepping, plan: StepPlan) -> AttentionSpec:
    attention, spec, op = group.attention, group.spec, group.op
    if op.angles is not None:
        shape = (plan.queries, attention.rope_dim // 2)
        if any(host[name].size != shape[0] * shape[1] for name in op.angles):
            raise BadInput(f"attention {attention.name!r} does not have one row of angles for each token")
        cos, sin = (host[name].reshape(shape) for name in op.angles)
        spec = replace(spec, rotation=Rotation(cos, sin, attention.interleaved))
    if op.mask is not None:
        batch, tokens, keys = step.shape
        mask = checks.mask(host[op.mask], (batch, spec.heads, tokens, keys))
        if not mask.all() if mask.dtype == bool else mask.any():  # most have no padding, and need not be sent
            require_right_padding(attention, step.real)
            spec = replace(spec, mask=mask)
    return spec
