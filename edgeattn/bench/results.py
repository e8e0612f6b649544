"""Benchmark runs in turns, and what they come to."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from edgeattn.bench.run import BenchmarkRun, Workload
from edgeattn.errors import Error


@dataclass
class Measurements:
    """One contender at one context. The lists have an entry for each round."""

    contender: str
    context: int
    prefill_rates: list[float] = field(default_factory=list)
    decode_rates: list[float] = field(default_factory=list)
    peak_nbytes: int | None = None
    failure: str | None = None

    @property
    def prefill(self) -> float:
        return statistics.median(self.prefill_rates)

    @property
    def decode(self) -> float:
        return statistics.median(self.decode_rates)

    def add(self, run: BenchmarkRun) -> None:
        self.prefill_rates.append(run.prefill)
        self.decode_rates.append(run.decode)
        self.peak_nbytes = max(self.peak_nbytes or 0, run.peak_nbytes or 0) or None


def with_spread(rates: Sequence[float]) -> str:
    """The median, ± half the range. One round says nothing of that."""
    median = statistics.median(rates)
    spread = f" ±{(max(rates) - min(rates)) / 2 / median:.0%}" if len(rates) > 1 else ""
    return f"{median:,.{int(median < 100)}f}{spread}"


def in_turns(
    contenders: Mapping[str, Callable[[Workload], BenchmarkRun]],
    workloads: Sequence[Workload],
    rounds: int,
    progress: Callable[[int, int], None],
) -> list[Measurements]:
    """Those who are compared run close in time, since a device's speed drifts as it warms.

    One that fails keeps the reason, and the others go on.
    """
    results = {(each, name): Measurements(name, each.context) for each in workloads for name in contenders}
    turns = list(results.items()) * rounds
    for done, ((workload, name), result) in enumerate(turns):
        progress(done, len(turns))
        try:
            if result.failure is None:
                result.add(contenders[name](workload))
        except (Error, MemoryError) as error:
            result.failure = str(error) or "out of memory"
    progress(len(turns), len(turns))
    return list(results.values())
