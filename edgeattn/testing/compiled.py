"""A sample program on a backend, stepping through a cache."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from edgeattn.cache import KVCache, RuntimeManager
from edgeattn.op import KV, Array, AttentionSpec
from edgeattn.plugin import Allocator
from edgeattn.plugin.choice import Choice
from edgeattn.plugin.compiling import Attending, Compiles, RecurrentExecutable
from edgeattn.plugin.states import KeepsStates, Recurring
from edgeattn.program.ops import Attend, Recurrent
from edgeattn.testing.case import Skipped
from edgeattn.testing.samples import Sample


class CompiledSample:
    """Attentions with the same window are alike. A shared one reads the last layer with its window."""

    def __init__(
        self, sample: Sample, outputs: Iterable[str], choice: Choice, kv: KV, allocator: Allocator
    ) -> None:
        if not isinstance(choice.backend, Compiles):
            raise Skipped("the backend compiles no programs")
        shapes = {op.state: op.state_shape for op in sample.ops.values() if isinstance(op, Recurrent)}
        if shapes and not isinstance(choice.backend, KeepsStates):
            raise Skipped("the backend keeps no recurrent state")
        shared = {op.index for op in sample.ops.values() if isinstance(op, Attend) and op.shared}
        self._specs = [replace(spec, kv=kv) for spec in sample.specs]
        kept: list[AttentionSpec] = []
        self._groups: dict[tuple[int | None, bool], dict[int, int]] = {}
        """By window and whether they are shared: each attention's layer."""
        for index, spec in enumerate(self._specs):
            kept += [] if index in shared else [spec]
            layer = max(at for at, each in enumerate(kept) if each.window == spec.window)
            self._groups.setdefault((spec.window, index in shared), {})[index] = layer
        self.cache_options: dict[str, Any] = {
            **{name: [getattr(x, name) for x in kept] for name in ("kv_heads", "head_dim", "value_dim")},
            "layers": len(kept),
            "windows": [each.window for each in kept],
            "states": [shapes[index] for index in range(len(shapes))],
        }
        """What `step` needs of its manager."""
        self._rope, self._stepped = sample.rope, False
        for spec in self._specs:
            choice.require(spec)
        self._executable = choice.backend.compile(
            sample.program(outputs), sample.files, self._specs, (allocator, allocator), choice.target
        )
        self.close = self._executable.close

    def run(
        self,
        host: Mapping[str, Array],
        recurring: Recurring | None = None,
        attendings: Sequence[Attending] = (),
    ) -> dict[str, Array]:
        if recurring is None:
            return self._executable.run(0, host, attendings)
        return cast(RecurrentExecutable, self._executable).run(0, host, attendings, recurring)

    def step(
        self, manager: RuntimeManager, parts: Sequence[tuple[KVCache, int]], host: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Add that many tokens to each cache. It is always the same manager."""
        if not self._stepped:
            manager.keep_states_on_backend()
            self._stepped = True
        with manager.uneven_step([(cache, count, count) for cache, count in parts]) as step:
            rotation, attendings = self._rope.at(step.positions), []
            for (_, shared), layers in self._groups.items():
                pool, _, plan = step.place(min(layers.values()))
                spec = self._specs[min(layers)].with_rotation(rotation)
                numbers = {index: step.place(layer)[1] for index, layer in layers.items()}
                attendings.append(Attending(pool, plan.without_appends if shared else plan, spec, numbers))
            results = self.run(host, step.recurring, attendings)
            step.ran_natively()
        return results
