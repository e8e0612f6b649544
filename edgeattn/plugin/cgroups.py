"""The CPU time that Linux's control groups allow the process, as `docker run --cpus` sets it."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(process: Path) -> float:
    """In CPUs, or infinity. `process` is its folder in /proc. The tightest group around it decides."""
    return min(map(_own_quota, _groups(process)), default=math.inf)


def read_text(path: Path) -> str:
    """One of the kernel's files, or "" where the system lacks or hides it."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _groups(process: Path) -> Iterator[Path]:
    """The folders of the process's group and of those around it, as far up as they are mounted."""
    own = {}
    for line in read_text(process / "cgroup").splitlines():  # 3:cpu,cpuacct:/a/b, or in version 2 0::/a/b
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in read_text(process / "mountinfo").splitlines():
        # 37 36 0:33 /a /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu: the group /a is at /sys/fs/cgroup/cpu.
        mount, _, system = (part.split(" ") for part in line.partition(" - "))
        if system[0] in own and (system[0] == "cgroup2" or "cpu" in system[-1].split(",")):
            group, root, point = own[system[0]], *map(_unescaped, mount[3:5])
            inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(point, each) for each in (inside, *inside.parents))


def _own_quota(group: Path) -> float:
    """Version 2 has both numbers in one file. No limit is "max" there, and -1 in version 1."""
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    numbers = re.fullmatch(r"(\d+) +([1-9]\d*)", " ".join(read_text(group / name) for name in names).strip())
    return int(numbers[1]) / int(numbers[2]) if numbers else math.inf


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
