"""How many threads to use when the user does not say, and how many can run at all."""

import functools
import os
from collections.abc import Collection
from pathlib import Path

from edgeattn.errors import BadInput
from edgeattn.plugin.cgroups import cpu_quota, read_text

MAX_THREADS = 256

_LITTLE_KHZ = 2_300_000  # the fastest that phones clock a little core; a desktop's small cores run faster


def performance_cores() -> int:
    """The default number of threads."""
    return min(_fast_cores(_allowed()), _quota(), thread_limit())


def thread_limit() -> int:
    """The CPUs that the process may use at once. More threads would only wait for each other."""
    if not (given := os.environ.get("EDGEATTN_MAX_THREADS", "").strip()):
        return min(len(_allowed()), _quota())
    if not given.isdecimal() or not 1 <= int(given) <= MAX_THREADS:
        raise BadInput(f"EDGEATTN_MAX_THREADS is {given!r}, but must be a number from 1 to {MAX_THREADS}")
    return int(given)


def count_cores(sysfs: Path, allowed: Collection[int]) -> int:
    """Physical cores among `allowed`, less a phone's little ones."""
    fast = set(allowed) - _little_cores(sysfs, allowed)
    return len({read_text(sysfs / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})


def forced_isa() -> str:
    """The instruction set that EDGEATTN_CPU_ISA names, or "" for the fastest."""
    return os.environ.get("EDGEATTN_CPU_ISA", "").strip().lower().replace("-", "_")


def _allowed() -> frozenset[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return frozenset(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))


@functools.cache
def _fast_cores(allowed: frozenset[int]) -> int:
    return count_cores(Path("/sys/devices/system/cpu"), allowed)


@functools.cache
def _quota() -> int:
    """To the nearest whole CPU."""
    return max(int(min(cpu_quota(Path("/proc/self")) + 0.5, MAX_THREADS)), 1)


def _little_cores(sysfs: Path, allowed: Collection[int]) -> set[int]:
    """Those of the machine's slowest kind, if `allowed` has much better. Middle cores are never little."""
    if capacity := _per_cpu(sysfs, "cpu_capacity"):
        best, worst = max(capacity.get(cpu, 0) for cpu in allowed), min(capacity.values())
        return {cpu for cpu, own in capacity.items() if own < best / 2 and own < 1.5 * worst}
    # A clock understates the gap, because a little core also does less in a cycle.
    clock = _per_cpu(sysfs, "cpufreq/cpuinfo_max_freq")
    best, worst = max(clock.get(cpu, 0) for cpu in allowed), min(clock.values(), default=0)
    return {cpu for cpu, own in clock.items() if own == worst and own <= min(_LITTLE_KHZ, 0.95 * best)}


def _per_cpu(sysfs: Path, name: str) -> dict[int, int]:
    texts = {int(folder.name[3:]): read_text(folder / name) for folder in sysfs.glob("cpu[0-9]*")}
    return {cpu: int(text) for cpu, text in texts.items() if text.isdecimal() and int(text)}
