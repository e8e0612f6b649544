"""A text encoder on a backend: token ids in, a row for each token out. Nothing outlives a step."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Protocol

import numpy as np

from edgeattn import forks
from edgeattn.errors import BadInput, Unsupported, memory_errors
from edgeattn.graph.feeds import derive_feeds
from edgeattn.op import Array, AttentionSpec
from edgeattn.op.rounding import ceil_div
from edgeattn.ort.encoders import PaddedGraph, PaddedProgram
from edgeattn.plugin import HostAllocator, PageLayout, SequencePlan, StepPlan
from edgeattn.plugin.choice import Choice, choose
from edgeattn.plugin.compiled import CompiledProgram, Stepping, read_program, whole_model
from edgeattn.plugin.compiling import compiles_for_gpu
from edgeattn.plugin.race import Race, typical_seconds
from edgeattn.program.feeds import Feeder, Feeds
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import ATTENTION_MASK
from edgeattn.program.report import Report

STEP_TOKENS = 512
"""The most in one step, padding included, unless a single text has more. It bounds the activations."""
_TIMED_TEXTS, _TIMED_TOKENS = 4, 32


class EncoderExecutor(Protocol):
    mixes_lengths: bool
    """Whether the texts of a step may differ in length."""

    def run(self, texts: Sequence[Sequence[int]]) -> list[Array]:
        """For each text, (tokens, features), or (features,) if the graph pools."""

    def close(self) -> None: ...


class Encoder:
    """For one `output` of a graph that has passed `check_inputs`. Steps from several threads take turns."""

    def __init__(self, fused: Fused, output: str, backend: str, threads: int | None) -> None:
        manifest = fused.manifest
        specs = [each.spec("float32") for each in manifest.attentions]
        race = Race(lambda: ("encoder", fused.shape_digest()), partial(_seconds, fused, output))
        choice = choose(backend, threads, specs, race=race)

        def compiled() -> EncoderExecutor:
            if (feeds := encoder_feeds(fused)) is not None:
                return PackedProgram(fused, feeds, output, choice, specs)
            return PaddedProgram(fused, output, choice, specs)

        found = whole_model(fused, choice, compiled)
        obstacle = found if isinstance(found, str) else None
        self._executor: EncoderExecutor | None
        self._executor = PaddedGraph(fused, output, choice, specs) if isinstance(found, str) else found
        self._mixes_lengths = self._executor.mixes_lengths
        # A graph may quantize by the range of a whole step, which would tie a text to its neighbours.
        self._step_tokens = 1 if manifest.rounds_activations and obstacle else STEP_TOKENS
        self._lock = forks.lock()
        on_device = not obstacle and compiles_for_gpu(choice.backend)
        self.report = Report(len(specs), manifest.left, choice.name, obstacle, on_device)

    def run(self, texts: Sequence[Sequence[int]]) -> Iterator[tuple[int, Array]]:
        """Each text's index with its output, the shortest first."""
        for step in self._steps(texts):
            with self._lock, memory_errors():
                if self._executor is None:
                    raise BadInput("the model is closed: load it again")
                outputs = self._executor.run([texts[index] for index in step])
            yield from zip(step, outputs, strict=True)

    def close(self) -> None:
        with self._lock:
            executor, self._executor = self._executor, None
            if executor is not None:
                executor.close()

    def _steps(self, texts: Sequence[Sequence[int]]) -> Iterator[list[int]]:
        """Texts of similar lengths together."""
        step: list[int] = []
        for index in sorted(range(len(texts)), key=lambda index: len(texts[index])):
            length = len(texts[index])
            is_full = (len(step) + 1) * length > self._step_tokens
            if step and (is_full or not (self._mixes_lengths or length == len(texts[step[0]]))):
                yield step
                step = []
            step.append(index)
        if step:
            yield step


def _seconds(fused: Fused, output: str, backend: str, threads: int) -> float:
    """For a step of short passages, by which `auto` compares backends."""
    texts = [[0] * min(_TIMED_TOKENS, fused.manifest.context_length or _TIMED_TOKENS)] * _TIMED_TEXTS
    with closing(Encoder(fused, output, backend, threads)) as encoder:
        list(encoder.run(texts))  # the first use of anything is slow
        return typical_seconds(lambda: list(encoder.run(texts)), 3)


def encoder_feeds(fused: Fused) -> Feeds | None:
    """What stands in for the host's graph, if its program needs only ids and positions."""
    if fused.lowered is None or any(each.name == ATTENTION_MASK for each in fused.manifest.inputs):
        return None
    routines = fused.lowered.program().routines
    return None if any(each.tail for each in routines) else derive_feeds(fused.lowered, fused.manifest)


class PackedProgram:
    """The backend runs the whole model on texts that lie end to end. This needs no onnxruntime."""

    mixes_lengths = True

    def __init__(
        self, fused: Fused, feeds: Feeds, output: str, choice: Choice, specs: Sequence[AttentionSpec]
    ) -> None:
        program, files = read_program(fused)
        if output not in program.routines[0].outputs:
            raise Unsupported(f"its program does not give {output}")
        self._feeder, self._output = Feeder(feeds, files), output
        self._layout = PageLayout(1, specs[0].kv_heads, specs[0].head_dim, specs[0].value_dim, specs[0].kv)
        allocator, attentions = HostAllocator(), fused.manifest.attentions
        with ExitStack() as stack:
            # One layer of pages, which each attention fills anew.
            self._pool = stack.enter_context(
                closing(choice.backend.pool(self._layout, allocator, choice.target))
            )
            self._pages = 0
            self._program = CompiledProgram(program, files, attentions, specs, choice, (allocator, allocator))
            stack.callback(self._program.close)
            self._close = weakref.finalize(self, stack.pop_all().close)
        self._close.atexit = False

    def close(self) -> None:
        self._close()

    def run(self, texts: Sequence[Sequence[int]]) -> list[Array]:
        ids, lengths = np.concatenate(texts, dtype=np.int64), [len(text) for text in texts]
        inputs = self._feeder(ids, [(0, length, False) for length in lengths], np.arange(len(ids)))
        plan = self._plan(lengths)
        step = Stepping(lambda layer: (self._pool, 0, plan), (len(texts), max(lengths), max(lengths)))
        return np.split(self._program.run(0, inputs, step)[self._output].copy(), np.cumsum(lengths)[:-1])

    def _plan(self, lengths: Sequence[int]) -> StepPlan:
        ends = np.cumsum([ceil_div(length, self._layout.page_size) for length in lengths])
        if ends[-1] > self._pages:
            self._pool.resize(int(ends[-1]))
            self._pages = int(ends[-1])
        tables = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
        return StepPlan(
            tuple(SequencePlan(n, n, n, 0, pages) for n, pages in zip(lengths, tables, strict=True))
        )
