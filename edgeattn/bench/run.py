"""One measurement, the same for every runtime: read a prompt of random tokens, then write some more."""

import multiprocessing
import re
import signal
import statistics
import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from edgeattn.errors import Error
from edgeattn.op import Array

T = TypeVar("T")

Continue: TypeAlias = Callable[[Array], Generator[int, None, None]]
"""From a prompt to the likeliest tokens after it, without end, and reusing nothing of an earlier prompt."""

_SHORT = 1024  # a prompt below this is over so soon that it is repeated
_MOST_REPEATS = 5


class Workload(NamedTuple):
    context: int
    """Tokens in the prompt."""
    tokens: int
    """Those that are then decoded, one at a time."""

    @property
    def warm_up(self) -> "Workload":
        return Workload(min(self.context, 64), min(self.tokens, 4))

    @property
    def repeats(self) -> int:
        return min(max(_SHORT // self.context, 1), _MOST_REPEATS)


class BenchmarkRun(NamedTuple):
    prefill: float
    """Tokens a second, up to the first of the answer."""
    decode: float
    peak_nbytes: int | None
    """The most that the process had resident, from its start."""

    @classmethod
    def of(
        cls, workload: Workload, seconds: list[tuple[float, float]], peak_nbytes: int | None
    ) -> "BenchmarkRun":
        """From the times of prefill and of decode in each repeat."""
        prefill, decode = map(statistics.median, zip(*seconds, strict=True))
        return cls(workload.context / prefill, workload.tokens / decode, peak_nbytes)


def measure(continued: Continue, vocab_size: int, workload: Workload) -> BenchmarkRun:
    rng, seconds = np.random.default_rng(0), []
    for context, tokens in (workload.warm_up, *[workload] * workload.repeats):
        with closing(continued(rng.integers(vocab_size, size=context))) as answer:
            start = time.perf_counter()
            next(answer)
            first = time.perf_counter()
            for _ in range(tokens):
                next(answer)
            seconds.append((first - start, time.perf_counter() - first))
    return BenchmarkRun.of(workload, seconds[1:], _peak_nbytes())


def apart(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Call it in a new process: its peak of memory is then its own, and it leaves no thread spinning."""
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe(duplex=False)
    child = spawning.Process(target=_serve, args=(theirs, function, arguments, options))
    child.start()
    try:
        theirs.close()
        result: T | BaseException = ours.recv()
    except EOFError:
        child.join()
        raise Error(
            f"the measuring process ended with code {child.exitcode}: if memory ran out, shorten the context"
        ) from None
    finally:
        child.kill()
        child.join()
        ours.close()
    if isinstance(result, BaseException):
        raise result
    return result


def _serve(parent: Connection, function: Callable[..., object], arguments: Any, options: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and ends us
    try:
        parent.send(function(*arguments, **options))
    except (Error, MemoryError, OSError) as error:
        parent.send(error)


def _peak_nbytes() -> int | None:
    # Linux's getrusage would count what the parent had when it started us.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    with suppress(ImportError):
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return None
