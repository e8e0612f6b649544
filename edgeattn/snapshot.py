"""Know that files are the same after they were read as before, where they cannot be read through one handle.

onnxruntime and safetensors open files by name, and a model is many files.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from edgeattn.errors import BadInput

_SECOND = 10**9
# File times move in ticks: of up to 16 ms, or of two seconds where they have no fractions, as on FAT.
_FINE_TICK, _COARSE_TICK = _SECOND // 50, 2 * _SECOND


class Stamp(NamedTuple):
    """One version of a file. Archives and copies keep `mtime`, but no program can set `ctime`."""

    device: int
    inode: int
    size: int
    mtime: int
    ctime: int


class Snapshot:
    """The stamps of some files, or None for those that are missing. Any later write changes a stamp."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.stamps = {path: _stamp(path) for path in paths}
        # A link that is pointed elsewhere and back, as `current -> v2`, leaves no trace on the files.
        folders = {path.parent for path in self.stamps}
        on_the_way = {*self.stamps, *folders, *(each for folder in folders for each in folder.parents)}
        self._links = {each: _stamp(each, follow=False) for each in filter(os.path.islink, on_the_way)}
        # A second write within the tick of the first would leave the stamp as it is, so that tick must end.
        now, stamps = time.time_ns(), [*self.stamps.values(), *self._links.values()]
        wait = max((_rest_of_tick(stamp, now) for stamp in stamps if stamp), default=0)
        if wait > 0:
            time.sleep(wait / _SECOND)

    def require_unchanged(self) -> None:
        for stamps, follow in ((self.stamps, True), (self._links, False)):
            for path, stamp in stamps.items():
                if _stamp(path, follow=follow) != stamp:
                    raise changed_while_read(path)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around reading them. A change is reported in place of any error that it may have caused."""
        try:
            yield
        except Exception:
            self.require_unchanged()
            raise
        self.require_unchanged()


def changed_while_read(path: Path) -> BadInput:
    return BadInput(f"{path} changed while it was being read: try again once nothing is writing to it")


def _stamp(path: Path, *, follow: bool = True) -> Stamp | None:
    try:
        status = path.stat(follow_symlinks=follow)
    except OSError:
        return None
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _rest_of_tick(stamp: Stamp, now: int) -> int:
    """A time in the future comes from another clock, which gets one whole tick."""
    tick = _FINE_TICK if stamp.ctime % _SECOND else _COARSE_TICK
    return min(stamp.ctime + tick - now, tick)
