"""A decoder whose graph onnxruntime runs. Only its fused nodes go to the backend."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from edgeattn.cache import RuntimeManager, RuntimeStep
from edgeattn.graph import manifest as names
from edgeattn.graph.fused import Fused
from edgeattn.graph.manifest import Attention
from edgeattn.graph.smoothing import stored_factors
from edgeattn.op import Array, AttentionSpec
from edgeattn.plugin import StepPlan
from edgeattn.plugin.native import NativePool
from edgeattn.runtime.bridge import Bridge
from edgeattn.runtime.engine import Engine
from edgeattn.runtime.loading import own_options


class Hosted:
    def __init__(
        self,
        fused: Fused,
        specs: Sequence[AttentionSpec],
        manager: RuntimeManager,
        threads: int,
        trace: Path | None,
    ) -> None:
        attentions, generation = fused.manifest.attentions, fused.manifest.generation
        assert generation is not None
        options = own_options()
        # A pattern is one more block for each count of tokens: it costs memory, and measures no faster.
        options.enable_mem_pattern = False
        if trace is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(trace)
        self.engine = Engine(fused, options, threads)
        self._outputs = [generation.logits, *(name for each in generation.unfused for name in each.present)]
        factors = stored_factors(fused.manifest, specs)
        self._bridge = bridge = Bridge(attentions, specs, 1, asks_for_plans=False, factors=factors)
        self._ticket = {names.TICKET: bridge.ticket} if names.TICKET in self.engine.inputs else {}
        bound = [bridge.bind(layer, *manager.pool(layer)) for layer in range(len(attentions))]
        self.native = all(bound)
        """Whether a run never calls back into Python, and so needs no step."""
        self._entrances = [pool.enter if isinstance(pool, NativePool) else None for pool in manager.pools]

    def run(
        self,
        feeds: dict[str, Array],
        plans: Sequence[StepPlan],
        shape: tuple[int, int, int],
        step: RuntimeStep | None = None,
    ) -> list[Array]:
        """The logits (1, rows, vocab), then the presents of unfused layers. `shape` is (1, tokens, keys)."""
        for enter, plan in zip(self._entrances, plans, strict=True):
            if enter:
                enter(plan)
        planned = self._bridge.planned[0]
        planned.batch, planned.queries, planned.keys = shape
        planned.appended, planned.native = shape[1], True
        feeds.update(self._ticket)
        work = partial(self.engine.run, self._outputs, feeds)
        return self._bridge.run(work, None if step is None else _Host(step), calls_back=not self.native)


class _Host(NamedTuple):
    step: RuntimeStep

    def attend(self, attention: Attention, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        return self.step.run(attention.layer, spec, q, k, v)
