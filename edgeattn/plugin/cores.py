"""How many threads to use when the user does not say."""

import functools
import os
from pathlib import Path

MAX_THREADS = 256


@functools.cache
def performance_cores() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return min(count_cores(Path("/sys/devices/system/cpu"), set(allowed)), MAX_THREADS)


def count_cores(sysfs: Path, allowed: set[int]) -> int:
    """Physical cores among `allowed`, less a phone's little ones: those under half the top capacity."""

    def read(cpu: int, name: str) -> str:
        try:
            return (sysfs / f"cpu{cpu}" / name).read_text().strip()
        except OSError:
            return ""

    capacity = {cpu: int(read(cpu, "cpu_capacity") or 1) for cpu in allowed}
    fast = [cpu for cpu in allowed if 2 * capacity[cpu] >= max(capacity.values())]
    return len({read(cpu, "topology/thread_siblings_list") or cpu for cpu in fast})


def forced_isa() -> str:
    """The instruction set that EDGEATTN_CPU_ISA names, or "" for the fastest."""
    return os.environ.get("EDGEATTN_CPU_ISA", "").strip().lower().replace("-", "_")
