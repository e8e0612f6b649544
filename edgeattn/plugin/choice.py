"""From `backend=` and `threads=` to a backend and a device. Only `auto` falls back, and it says so."""

import functools
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import metadata

from edgeattn.errors import BadInput, Error, Unsupported
from edgeattn.op import Array, AttentionSpec, checks
from edgeattn.plugin import disk_cache
from edgeattn.plugin.cores import MAX_THREADS, performance_cores, thread_limit
from edgeattn.plugin.interface import Accelerates, Backend, Target
from edgeattn.plugin.race import turn_seconds
from edgeattn.plugin.registry import Registry, registry

_log = logging.getLogger("edgeattn")
_said: set[str] = set()


@dataclass(frozen=True)
class Choice:
    backend: Backend
    target: Target
    name: str
    """As `backend=` takes it, to get the same device again."""

    def require(self, spec: AttentionSpec) -> None:
        if reason := self.backend.declines(spec):
            raise Unsupported(f"backend {self.name} declines this attention: {reason}")

    def check_result(self, out: Array, queries: int, spec: AttentionSpec) -> Array:
        expected = (queries, spec.heads, spec.value_dim)
        if (shape := getattr(out, "shape", None)) != expected:
            raise Error(f"backend {self.name} returned shape {shape} in place of {expected}")
        return out


def choose(
    backend: str,
    threads: int | None,
    specs: Sequence[AttentionSpec],
    *,
    without: Collection[str] = (),
    race: bool = True,
) -> Choice:
    """A backend that can compute all of `specs`. `auto` leaves out the backends named in `without`.

    `auto` goes by priority. With `race`, GPUs and the backend after them go by their speed at attention.
    """
    if not isinstance(backend, str):
        raise BadInput(f"backend must be a name such as 'cpu', not {backend!r}")
    if threads is None:
        threads = performance_cores()
    else:
        threads = min(checks.count("threads", threads, most=MAX_THREADS), thread_limit())
    known, name = registry(), backend.strip().lower()
    if name != "auto":
        return _named(known, name, threads, specs)

    willing = [each for each in known.backends.values() if each.priority is not None]
    willing = sorted(
        (each for each in willing if each.name not in without), key=lambda each: -(each.priority or 0)
    )
    absent = [each for each in willing if isinstance(each, Accelerates) and not each.hardware()]
    candidates = [each for each in willing if each not in absent]
    expected = [f"backend {each.name} finds no GPU, or only a software driver" for each in absent]
    troubles: list[str] = []
    if race:
        candidates = _fastest_first(known, candidates, threads, expected, troubles)
    for candidate in candidates:
        try:
            choice = _named(known, candidate.name, threads, specs, hardware_only=True)
        except Unsupported as error:
            troubles.append(str(error))
            continue
        if reasons := troubles or expected:
            level = logging.WARNING if troubles else logging.INFO
            _say_once(level, f"using backend {choice.name}, because {'; '.join(reasons)}")
        return choice
    raise Unsupported(f"no backend can do this: {'; '.join(troubles + expected) or 'none is left'}")


def _fastest_first(
    known: Registry, candidates: list[Backend], threads: int, expected: list[str], troubles: list[str]
) -> list[Backend]:
    """Adds to `expected` the GPUs that lose, and to `troubles` the backends that cannot run."""
    gpus = [index for index, each in enumerate(candidates) if isinstance(each, Accelerates)]
    if not gpus:
        return candidates
    racing = slice(gpus[0], gpus[-1] + 2)
    machine = tuple(each.hardware() for each in candidates if isinstance(each, Accelerates))
    seconds = {}
    for each in candidates[racing]:
        found = _turn_seconds(known, each.name, threads, machine)
        if isinstance(found, str):
            troubles.append(found)
        else:
            seconds[each.name] = found
    ranked = sorted(seconds, key=seconds.__getitem__)
    expected += [
        f"backend {name} takes {seconds[name] / seconds[ranked[0]]:.1f} times as long" for name in ranked[1:]
    ]
    return [
        *candidates[: racing.start],
        *(known.backends[name] for name in ranked),
        *candidates[racing.stop :],
    ]


@functools.cache
def _turn_seconds(known: Registry, name: str, threads: int, machine: tuple[str, ...]) -> float | str:
    """Or why there are none. It is kept on disk, so a GPU that lost costs later starts nothing."""

    def measure() -> float:
        choice = _named(known, name, threads, [], hardware_only=True)
        try:
            return turn_seconds(choice.backend, choice.target)
        except Error as error:
            raise disk_cache.NotNow(f"backend {name} could not be timed: {error}") from error

    try:
        key = disk_cache.digest(name, threads, machine, metadata.version("edgeattn"))
        return float(disk_cache.remembered("speeds", key, measure))
    except Unsupported as error:
        return str(error)


def _named(
    known: Registry, text: str, threads: int, specs: Sequence[AttentionSpec], *, hardware_only: bool = False
) -> Choice:
    name, colon, index = text.partition(":")
    if name not in known.backends:
        for plugin in known.broken:
            if plugin.name == name:
                raise Unsupported(f"backend {name} is not available: {plugin.reason}")
        broken = "".join(f"; {plugin.reason}" for plugin in known.broken)  # one of them may have offered it
        raise Unsupported(
            f"there is no backend {name!r}: choose from auto, {', '.join(known.backends)}{broken}"
        )
    info = known.probe(name)
    if not info.available:
        raise Unsupported(f"backend {name} is not available: {info.reason}")

    devices = info.devices
    usable = (number for number, each in enumerate(devices) if each.problem is None)
    device = default = min(usable, key=lambda number: devices[number].software)
    if colon:
        if not index.isdecimal() or int(index) >= len(devices):
            listed = ", ".join(f"{name}:{number} ({device.name})" for number, device in enumerate(devices))
            raise Unsupported(f"there is no device {text}: choose from {listed}")
        device = int(index)
        if devices[device].problem:
            raise Unsupported(f"backend {text} is not available: {devices[device].problem}")
    elif hardware_only and devices[device].software:
        raise Unsupported(f"backend {name} has only a software driver")

    spelled = name if device == default == 0 else f"{name}:{device}"
    choice = Choice(known.backends[name], Target(device, threads), spelled)
    for spec in specs:
        choice.require(spec)
    return choice


def _say_once(level: int, message: str) -> None:
    if message not in _said:
        _said.add(message)
        _log.log(level, message)
