"""A decoder as a program, all of which the backend runs."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from edgeattn.cache import RuntimeStep
from edgeattn.decode.executor import Chunk
from edgeattn.errors import BadInput
from edgeattn.op import Array, AttentionSpec
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin import Allocator
from edgeattn.plugin.choice import Choice
from edgeattn.plugin.compiled import CompiledProgram, Stepping, read_program
from edgeattn.program.feeds import Feeder
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Generation
from edgeattn.program.ops import Attend, Recurrent, Routine, widths
from edgeattn.program.weights import Files

_Inputs: TypeAlias = Callable[[RuntimeStep, Sequence[Chunk], Array, Array], dict[str, Array]]
"""From the arguments of `Executor.run` to what the program reads."""


class ProgramExecutor:
    def __init__(
        self,
        fused: Fused,
        generation: Generation,
        choice: Choice,
        specs: Sequence[AttentionSpec],
        allocators: tuple[Allocator, Allocator],
    ) -> None:
        """`allocators` are for weights, and for activations."""
        program, files = read_program(fused)
        routine, self._logits = program.routines[0], generation.logits
        output = routine.outputs.get(self._logits)
        if output is None or widths(routine, specs)[output.source] != generation.vocab_size:
            raise BadInput("the model's program does not give its logits: prepare the model again")
        attended = [op.index for op in routine.ops.values() if isinstance(op, Attend)]
        if sorted(attended) != list(range(len(specs))):
            raise BadInput("the model's program does not attend once in each layer: prepare the model again")
        kept = sorted((op.state, op.state_shape) for op in routine.ops.values() if isinstance(op, Recurrent))
        if kept != list(enumerate(each.shape for each in generation.states)):
            raise BadInput("the model's program does not keep each state once: prepare the model again")
        self.mixes_sequences = generation.mixes_sequences or generation.feeds is not None
        self._inputs = _fixed_feeds(generation, files) or _host_graph(fused, routine, files)
        self._program = CompiledProgram(program, files, fused.manifest.attentions, specs, choice, allocators)
        self.close = self._program.close
        self.weight_nbytes = self._program.weight_nbytes or generation.weight_nbytes

    def run(self, step: RuntimeStep, chunks: Sequence[Chunk], ids: Array, rows: Array) -> Array:
        stepping = Stepping(step.place, (1, len(ids), step.sequences[0].length), None, step.recurring)
        return self._program.run(0, self._inputs(step, chunks, ids, rows), stepping)[self._logits]


def _fixed_feeds(generation: Generation, files: Files) -> _Inputs | None:
    if generation.feeds is None:
        return None
    feeder, switch = Feeder(generation.feeds, files), generation.rope_switch or MAX_TOKENS

    def inputs(step: RuntimeStep, chunks: Sequence[Chunk], ids: Array, rows: Array) -> dict[str, Array]:
        spans = [
            (each.length - each.appended, each.appended, chunk.length > switch)
            for each, chunk in zip(step.sequences, chunks, strict=True)
        ]
        return feeder(ids, spans, rows)

    return inputs


def _host_graph(fused: Fused, routine: Routine, files: Files) -> _Inputs:
    """For a program that needs more than ids and angles, such as a mask. This takes onnxruntime."""
    from edgeattn.decode.graph_inputs import DecoderInputs
    from edgeattn.ort.host_graphs import HostGraphs

    graphs = HostGraphs(routine, fused, files)
    feeds = DecoderInputs(fused.manifest, graphs.inputs)
    return lambda *arguments: graphs.before(feeds(*arguments))
