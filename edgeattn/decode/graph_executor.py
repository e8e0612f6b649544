"""A decoder whose graph onnxruntime runs. Only its fused nodes go to the backend."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeattn.cache import RuntimeManager, RuntimeStep
from edgeattn.decode.executor import Chunk
from edgeattn.decode.graph_inputs import DecoderInputs, reordered
from edgeattn.op import Array, AttentionSpec
from edgeattn.ort.bridge import Bridge, Sizes
from edgeattn.ort.graph_session import GraphSession
from edgeattn.ort.loading import own_options
from edgeattn.plugin.native import NativePool
from edgeattn.program import manifest as names
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Attention, Generation


class GraphExecutor:
    def __init__(
        self,
        fused: Fused,
        generation: Generation,
        specs: Sequence[AttentionSpec],
        manager: RuntimeManager,
        threads: int,
        trace: Path | None,
    ) -> None:
        """With `trace`, onnxruntime times each node, and at `close` writes a file whose name starts so."""
        attentions, options = fused.manifest.attentions, own_options()
        # A pattern is one more block for each count of tokens: it costs memory, and measures no faster.
        options.enable_mem_pattern = False
        if trace is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(trace)
        self.mixes_sequences, self.weight_nbytes = generation.mixes_sequences, generation.weight_nbytes
        self._graph_session = graph_session = GraphSession(fused, options, threads)
        self._inputs = DecoderInputs(fused.manifest, graph_session.inputs)
        self._outputs = [generation.logits, *(name for each in generation.unfused for name in each.present)]
        self._outputs += [each.present for each in generation.states]
        self._states = generation.states
        self._unfused = list(enumerate(specs[len(attentions) :], sum(not each.shared for each in attentions)))

        self._bridge = bridge = Bridge(attentions, specs, 1, asks_for_plans=False)
        self._ticket = {names.TICKET: bridge.ticket} if names.TICKET in graph_session.inputs else {}
        # Here a shared attention gets its source's keys and values, and writes the same bytes again.
        bound = [bridge.bind(index, *manager.pool(each.layer)) for index, each in enumerate(attentions)]
        self._calls_back = not all(bound)
        self._pools = manager.pools

    def run(self, step: RuntimeStep, chunks: Sequence[Chunk], ids: Array, rows: Array) -> Array:
        for pool, plan in zip(self._pools, step.plans, strict=True):
            if isinstance(pool, NativePool):
                pool.enter(plan)
        keys = step.sequences[0].length if len(chunks) == 1 else 1
        self._bridge.planned[0].expect(Sizes(1, len(ids), len(ids)), keys=keys)
        work = partial(
            self._graph_session.run, self._outputs, self._inputs(step, chunks, ids, rows) | self._ticket
        )
        logits, *presents = self._bridge.run(work, _StepHost(step), calls_back=self._calls_back)
        for index, state in reversed(list(enumerate(self._states))):
            step.write_state(index, reordered(state, presents.pop()).reshape(1, *state.shape))

        # A layer that was left in onnxruntime attends there, but the cache still holds its tokens.
        new = [each[0, :, -len(ids) :].transpose(1, 0, 2).astype(np.float32) for each in presents]
        for (layer, spec), k, v in zip(self._unfused, new[::2], new[1::2], strict=True):
            step.append(layer, spec, k, v)
        return logits[0].astype(np.float32, copy=False)  # type: ignore[no-any-return]

    def close(self) -> None:
        vars(self).pop("_graph_session", None)


class _StepHost(NamedTuple):
    step: RuntimeStep

    def attend(self, attention: Attention, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        out = self.step.run(attention.layer, spec, q, k, v)
        # onnxruntime may round a lone NaN to a number as it quantizes a row, and hide the backend's fault.
        return np.where(np.isnan(out).any(axis=(1, 2), keepdims=True), np.float32(np.nan), out)
