"""Laps in turns, and what they come to."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from edgeattn.bench.lap import Course, Lap
from edgeattn.errors import Error


@dataclass
class Result:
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

    def add(self, lap: Lap) -> None:
        self.prefill_rates.append(lap.prefill)
        self.decode_rates.append(lap.decode)
        self.peak_nbytes = max(self.peak_nbytes or 0, lap.peak_nbytes or 0) or None


def with_spread(rates: Sequence[float]) -> str:
    """The median, ± half the range. One round says nothing of that."""
    median = statistics.median(rates)
    spread = f" ±{(max(rates) - min(rates)) / 2 / median:.0%}" if len(rates) > 1 else ""
    return f"{median:,.{int(median < 100)}f}{spread}"


def in_turns(
    contenders: Mapping[str, Callable[[Course], Lap]],
    courses: Sequence[Course],
    rounds: int,
    progress: Callable[[int, int], None],
) -> list[Result]:
    """Those who are compared run close in time, since a device's speed drifts as it warms.

    One that fails keeps the reason, and the others go on.
    """
    results = {(each, name): Result(name, each.context) for each in courses for name in contenders}
    turns = list(results.items()) * rounds
    for done, ((course, name), result) in enumerate(turns):
        progress(done, len(turns))
        try:
            if result.failure is None:
                result.add(contenders[name](course))
        except (Error, MemoryError) as error:
            result.failure = str(error) or "out of memory"
    progress(len(turns), len(turns))
    return list(results.values())
