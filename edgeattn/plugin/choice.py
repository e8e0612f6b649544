"""From `backend=` and `threads=` to a backend and a device. Only `auto` falls back, and it says so."""

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import TypeGuard

from edgeattn.errors import BadInput, DeviceLost, Error, Unsupported
from edgeattn.op import STORAGE, Array, AttentionSpec, checks
from edgeattn.plugin import disk_cache
from edgeattn.plugin.cores import MAX_THREADS, performance_cores, thread_limit
from edgeattn.plugin.interface import Accelerates, Backend, Target
from edgeattn.plugin.race import Race, turn_seconds
from edgeattn.plugin.registry import Registry, registry
from edgeattn.progress import report

_log = logging.getLogger("edgeattn")
_said: set[str] = set()
_timed: dict[str, float] = {}  # also if the cache folder cannot be written


@dataclass(frozen=True)
class Choice:
    backend: Backend
    target: Target
    name: str
    """As `backend=` takes it, to get the same device again."""

    def require(self, spec: AttentionSpec) -> None:
        reason = self.backend.declines(spec)
        if STORAGE[spec.kv].ages and not getattr(self.backend, "ages_pages", False):
            reason = f"it has no 4-bit pages, which kv={spec.kv} needs: use {STORAGE[spec.kv].element}"
        if reason:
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
    race: Race | bool = True,
) -> Choice:
    """A backend that can compute all of `specs`. `auto` leaves out the backends named in `without`.

    `auto` goes by priority. With `race`, GPUs and the backend after them go by their speed: at the model
    that it is, or else at one layer of attention.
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
        candidates = _fastest_first(
            known, candidates, threads, None if race is True else race, expected, troubles
        )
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


def check_choice(backend: str, threads: int | None) -> None:
    """Raises what `choose` would of these arguments. For `auto` it starts no GPU's driver."""
    gpus = [name for name, each in registry().backends.items() if isinstance(each, Accelerates)]
    choose(backend, threads, [], without=gpus)


def _fastest_first(
    known: Registry,
    candidates: list[Backend],
    threads: int,
    race: Race | None,
    expected: list[str],
    troubles: list[str],
) -> list[Backend]:
    """Adds to `expected` the backends that lose, and to `troubles` the GPUs that cannot run."""
    gpus = [index for index, each in enumerate(candidates) if isinstance(each, Accelerates)]
    if not gpus:
        return candidates
    racing = slice(gpus[0], gpus[-1] + 2)
    machine = [each.hardware() for each in known.backends.values() if _is_wanted_gpu(each)]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("EDGEATTN_GPU_"))
    setting = (threads, machine, settings, metadata.version("edgeattn"), race and race.identity())
    seconds: dict[str, float] = {}
    untimed = []
    for index, each in enumerate(candidates[racing], racing.start):
        if not seconds and index > gpus[-1]:  # every GPU failed, so there is nothing to beat
            untimed.append(each)
            continue
        key = disk_cache.digest(each.name, setting)

        def measure(name: str = each.name) -> float:
            report(f"Timing backend {name}, once", 0, 1)
            try:
                return _measure(_named(known, name, threads, [], hardware_only=True), race)
            finally:
                report(f"Timing backend {name}, once", 1, 1)

        try:
            if key not in _timed:  # it is kept on disk, so a GPU that lost costs later starts nothing
                _timed[key] = float(disk_cache.remembered("speeds", key, measure))
            seconds[each.name] = _timed[key]
        except Unsupported as error:
            if isinstance(each, Accelerates):
                troubles.append(str(error))
            else:  # if it comes to this one, it will say itself what is wrong
                untimed.append(each)
    ranked = sorted(seconds, key=seconds.__getitem__)
    expected += [
        f"backend {name} takes {seconds[name] / seconds[ranked[0]]:.1f} times as long" for name in ranked[1:]
    ]
    return [
        *candidates[: racing.start],
        *(known.backends[name] for name in ranked),
        *untimed,
        *candidates[racing.stop :],
    ]


def _is_wanted_gpu(backend: Backend) -> TypeGuard[Accelerates]:
    return isinstance(backend, Accelerates) and backend.priority is not None


def _measure(choice: Choice, race: Race | None) -> float:
    try:
        if race is None:
            return turn_seconds(choice.backend, choice.target)
        return race.seconds(choice.name, choice.target.threads)
    except BadInput:
        raise
    except (Error, MemoryError) as error:
        passing = isinstance(error, MemoryError | DeviceLost | disk_cache.NotNow)
        kind = disk_cache.NotNow if passing else Unsupported
        raise kind(f"backend {choice.name} could not be timed: {error}") from error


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
