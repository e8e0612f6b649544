"""A program whose ids, angles, masks and shapes come from small graphs in onnxruntime."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from edgeattn.errors import BadInput, Unsupported
from edgeattn.op import Array, AttentionSpec
from edgeattn.ort.graph_session import GraphSession
from edgeattn.ort.loading import own_options
from edgeattn.plugin import Allocator
from edgeattn.plugin.choice import Choice
from edgeattn.plugin.compiled import CompiledProgram, Stepping, read_program
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Attention
from edgeattn.program.ops import Attend, Gather, Input, Routine
from edgeattn.program.weights import Files, TensorRef

Planner: TypeAlias = Callable[[Attention, Array | None], Stepping]
"""Gets the first attention, and the (batch, tokens) that the host has found, if it computes them."""

Opener: TypeAlias = Callable[[Fused], GraphSession]
"""Opens one of a program's graphs for the host."""


class HostGraphs:
    """What onnxruntime computes before a routine, and any pooling after it."""

    def __init__(
        self,
        routine: Routine,
        fused: Fused,
        files: Files,
        opener: Opener = lambda graph: GraphSession(graph, own_options(), 1),
    ) -> None:
        def opened(graph: TensorRef) -> GraphSession:
            content = files.read(graph).tobytes()
            try:
                return opener(Fused(content, fused.manifest))
            except BadInput as error:
                # If the model itself is at fault, the attempt with all of it will say so.
                raise Unsupported(f"its part for the host does not load ({error})") from error

        self.routine, self.head = routine, opened(routine.host)
        self.tail = opened(routine.tail) if routine.tail else None
        ports = self.head.inputs | (self.tail.inputs if self.tail else {})
        self.inputs = {name: port for name, port in ports.items() if name not in routine.outputs}
        self.per_token: set[str] = set()
        masks = set()
        for op in routine.ops.values():
            if isinstance(op, Attend):
                self.per_token.update(op.angles or ())
                masks.add(op.mask)
            elif isinstance(op, Input | Gather):
                self.per_token.add(op.name if isinstance(op, Input) else op.indices)
        if {*self.per_token, routine.sizes, *masks} - {None} - self.head.outputs:
            raise BadInput("the model's program does not fit its host's graph: prepare the model again")

    def applies(self, feeds: Mapping[str, Any]) -> bool:
        when = self.routine.when
        return when is None or bool(feeds[when[0]].any()) == when[1]

    def before(self, feeds: Mapping[str, Any], options: Any = None) -> dict[str, Array]:
        return _run(self.head, feeds, options)

    def after(self, values: Mapping[str, Any], options: Any) -> dict[str, Array]:
        return {} if self.tail is None else _run(self.tail, values, options)


class SessionProgram:
    """The stand-in session's model, wholly on a GPU."""

    def __init__(
        self,
        fused: Fused,
        choice: Choice,
        specs: Sequence[AttentionSpec],
        allocator: Allocator,
        opener: Opener,
    ) -> None:
        program, files = read_program(fused)
        self._graphs = [HostGraphs(each, fused, files, opener) for each in program.routines]
        self.graph_session = self._graphs[0].head
        """A part for the host, which has the model's metadata."""
        self.inputs = {name: port for each in self._graphs for name, port in each.inputs.items()}
        attentions = fused.manifest.attentions
        self._program = CompiledProgram(program, files, attentions, specs, choice, (allocator, allocator))

    def run(self, feeds: Mapping[str, Any], planner: Planner, options: Any) -> dict[str, Array]:
        """The model's outputs. `options` are RunOptions."""
        number = next((at for at, each in enumerate(self._graphs) if each.applies(feeds)), 0)
        graphs = self._graphs[number]
        results = host = graphs.before(feeds, options)
        step = planner(self._program.groups[number][0].attention, host.get(graphs.routine.sizes or ""))
        real = None if step.real is None else step.real.ravel()
        if real is not None:
            host = host | {name: host[name].reshape(len(real), -1)[real] for name in graphs.per_token}
        for name, rows in self._program.run(number, host, step).items():
            output = graphs.routine.outputs[name]
            if real is not None:
                rows, packed = np.zeros((len(real), rows.shape[1]), rows.dtype), rows
                rows[real] = packed
            rows = rows if output.shape is None else rows.reshape(host[output.shape])
            results[name] = rows.astype(output.dtype, copy=False)
        return results | graphs.after({**feeds, **results}, options)


def _run(graph_session: GraphSession, feeds: Mapping[str, Any], options: Any) -> dict[str, Array]:
    names, given = (
        list(graph_session.outputs),
        {name: feeds[name] for name in graph_session.inputs if name in feeds},
    )
    return dict(zip(names, graph_session.run(names, given, options), strict=True))
