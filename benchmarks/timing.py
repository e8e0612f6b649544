"""How every benchmark here measures: contenders take turns, round after round, and medians are compared."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from edgeattn.bench.survey import machine


@dataclass(frozen=True)
class Timing:
    """Seconds a call, one entry a round."""

    rounds: tuple[float, ...]

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """The median distance from the median, as a share of it."""
        return statistics.median(abs(each - self.seconds) for each in self.rounds) / self.seconds

    def over(self, other: "Timing") -> float:
        """The ratio of times, taken round by round, so that a swing of the machine's speed cancels."""
        return statistics.median(a / b for a, b in zip(self.rounds, other.rounds, strict=True))


def interleaved(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 5, turn: float = 0.05
) -> dict[str, Timing]:
    """Each is called once to warm up. In each round it is then called until `turn` seconds have passed."""
    for call in contenders.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            calls, start = 0, time.perf_counter()
            while not calls or time.perf_counter() - start < turn:
                call()
                calls += 1
            times[name].append((time.perf_counter() - start) / calls)
    return {name: Timing(tuple(each)) for name, each in times.items()}


def print_header(columns: Sequence[str]) -> None:
    """Tables are Markdown, ready for the docs."""
    print()
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_setting(*packages: str) -> None:
    found = machine(*packages)
    print(found.pop("processor"), *map(" ".join, found.items()), sep=", ")
