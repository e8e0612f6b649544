"""A sample program on a backend, stepping through a cache."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from edgeattn.cache import KVCache, RuntimeManager
from edgeattn.op import KV, Array
from edgeattn.plugin import Allocator
from edgeattn.plugin.choice import Choice
from edgeattn.plugin.compiling import Attending, Compiles
from edgeattn.testing.case import Skipped
from edgeattn.testing.samples import Sample


class CompiledSample:
    def __init__(
        self, sample: Sample, outputs: Iterable[str], choice: Choice, kv: KV, allocator: Allocator
    ) -> None:
        if not isinstance(choice.backend, Compiles):
            raise Skipped("the backend compiles no programs")
        self._rope = sample.rope
        self._specs = [replace(sample.spec, kv=kv, window=window) for window in sample.windows]
        for spec in self._specs:
            choice.require(spec)
        self._executable = choice.backend.compile(
            sample.program(outputs), sample.files, self._specs, (allocator, allocator), choice.target
        )
        self.close = self._executable.close

    def run(self, host: Mapping[str, Array]) -> dict[str, Array]:
        """For a sample with no attention."""
        return self._executable.run(0, host, [])

    def step(
        self, manager: RuntimeManager, parts: Sequence[tuple[KVCache, int]], host: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Add that many tokens to each cache. It is always the same manager."""
        with manager.uneven_step([(cache, count, count) for cache, count in parts]) as step:
            rotation, attendings = self._rope.at(step.positions), []
            for window, spec in {each.window: each for each in self._specs}.items():
                places = {at: step.place(at) for at, each in enumerate(self._specs) if each.window == window}
                pool, _, plan = places[min(places)]
                layers = {at: number for at, (_, number, _) in places.items()}
                attendings.append(Attending(pool, plan, spec.with_rotation(rotation), layers))
            results = self._executable.run(0, host, attendings)
            step.ran_natively()
        return results
