"""The search for kernels that are faster on this device than its vendor's defaults.

Each rival meets the best so far in a child process of its own, so the search outlives a compiler's crash.
"""

import itertools
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from edgeattn.errors import Unsupported
from edgeattn.gpu import child
from edgeattn.gpu.device import Variant
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.tiling import ROLES, Role
from edgeattn.op import checks
from edgeattn.plugin import disk_cache
from edgeattn.progress import report

_log = logging.getLogger("edgeattn")

T = TypeVar("T")

TUNING_SECONDS = 60
"""For all of a model's kernels, compiling included."""
_CLEAR_GAIN = 0.95  # less than this is noise


class Search(Generic[T]):
    """For the tiles of one shape of attention, or of one kind of matmul."""

    def __init__(
        self,
        job: str,
        subject: object,
        defaults: Mapping[Role, T],
        families: Mapping[Role, Sequence[Sequence[T]]],
    ) -> None:
        """A family's tiles use the same feature, the likeliest first. `job` calls `wins` in a child."""
        self.job, self.subject, self._families = job, subject, families
        self.defaults, self.best = dict(defaults), dict(defaults)
        self.key = (job, subject, self.defaults, families)
        self._tiles = {role: [*itertools.chain(*families[role])] for role in ROLES}

    def rivals(self, role: Role) -> Iterator[T]:
        """Each other feature once, and then the other tiles of the feature that is the best by then."""
        default, families = self.defaults[role], self._families[role]
        yield from (family[0] for family in families if default not in family)
        holder = self.best[role]
        yield from (each for family in families if holder in family for each in family if each != holder)

    @property
    def places(self) -> list[int]:
        """`best`, as it is kept on disk."""
        return [self._tiles[role].index(self.best[role]) for role in ROLES]

    @places.setter
    def places(self, places: Sequence[int]) -> None:
        self.best = {role: self._tiles[role][at] for role, at in zip(ROLES, places, strict=True)}


class Tuner:
    def __init__(self, where: tuple[str, int], name: str, device_key: Callable[[], object]) -> None:
        """`device_key` gives all that a result depends on, besides its search."""
        self._where, self._name, self._device_key = where, name, device_key
        self._found: dict[str, list[int]] = {}  # also if the cache folder cannot be written

    def tune(self, searches: Sequence[Search[Any]]) -> None:
        """Sets each one's `best` to what is remembered, or else to what is found now, if that is wanted."""
        wanted = tuning_setting()
        if wanted == "0":
            return
        unknown = {}
        for search in searches:
            key = disk_cache.digest(self._device_key(), search.key)
            if places := self._found.get(key) or json.loads(disk_cache.load("tunings", key) or "[]"):
                search.places = places
            else:
                unknown[key] = search
        if unknown and wanted == "1":
            self._run([*unknown.values()])
            for key, search in unknown.items():
                self._found[key] = search.places
                disk_cache.save("tunings", key, json.dumps(search.places).encode())
            disk_cache.forget("speeds")  # `auto` has to compare the devices again

    def _run(self, searches: Sequence[Search[Any]]) -> None:
        """They take turns, so each has tried its likeliest rivals when the time runs out."""
        label, start = f"Tuning {self._name}, once", time.monotonic()
        turns = [
            zip(itertools.repeat((each, role)), each.rivals(role)) for each in searches for role in ROLES
        ]
        rounds = itertools.zip_longest(*turns)
        try:
            for (search, role), rival in filter(None, itertools.chain.from_iterable(rounds)):
                if (spent := time.monotonic() - start) >= TUNING_SECONDS:
                    break
                report(label, int(spent), TUNING_SECONDS)
                arguments = (*self._where, search.subject, search.best, role, rival)
                try:
                    if child.call(f"edgeattn.gpu.{search.job}", *arguments, seconds=TUNING_SECONDS - spent):
                        search.best[role] = rival
                except Unsupported as error:
                    _log.info("%s does without %s for %s, because %s", self._name, rival, role, error)
        finally:
            report(label, TUNING_SECONDS, TUNING_SECONDS)


class TimedTrial(Protocol):
    def check(self) -> None: ...

    def seconds(self, role: Role) -> float: ...


def wins(
    gpu: Gpu,
    variant: Variant,
    trial_of: Callable[[dict[Role, T]], TimedTrial],
    best: dict[Role, T],
    role: Role,
    rival: T,
) -> bool:
    """Whether `rival`, whose kernel is `variant`, is faster. Raises Unsupported if it spills or is wrong."""
    if gpu.spills(variant):
        raise Unsupported("it spills registers")
    trials = trial_of(best), trial_of(best | {role: rival})
    for _ in range(2):  # one win may be due to a GPU's clock, which rises under load
        old, new = (each.seconds(role) for each in trials)
        if new >= _CLEAR_GAIN * old:
            return False
    trials[1].check()
    return True


def tuning_setting() -> str:
    given = os.environ.get("EDGEATTN_GPU_TUNE") or "auto"
    return checks.one_of("EDGEATTN_GPU_TUNE", given, ("auto", "0", "1"))
