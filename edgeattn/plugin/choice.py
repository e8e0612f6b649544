"""From `backend=` and `threads=` to a backend and a device. Only `auto` falls back, and it says so."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from edgeattn.errors import BadInput, Error, Unsupported
from edgeattn.op import Array, AttentionSpec, checks
from edgeattn.plugin.cores import MAX_THREADS, performance_cores
from edgeattn.plugin.interface import Backend, Target
from edgeattn.plugin.registry import Registry, registry

_log = logging.getLogger("edgeattn")
_said: set[str] = set()


@dataclass(frozen=True)
class Choice:
    backend: Backend
    target: Target
    passed_over: tuple[str, ...] = ()
    """What `auto` would have preferred, each with the reason."""

    @property
    def name(self) -> str:
        """As `backend=` spells it."""
        return f"{self.backend.name}:{self.target.device}" if self.target.device else self.backend.name

    def require(self, spec: AttentionSpec) -> None:
        if reason := self.backend.declines(spec):
            raise Unsupported(f"backend {self.name} declines this attention: {reason}")

    def check_result(self, out: Array, queries: int, spec: AttentionSpec) -> Array:
        expected = (queries, spec.heads, spec.value_dim)
        if (shape := getattr(out, "shape", None)) != expected:
            raise Error(f"backend {self.name} returned shape {shape} in place of {expected}")
        return out


def choose(
    backend: str, threads: int | None, specs: Sequence[AttentionSpec], *, without: Collection[str] = ()
) -> Choice:
    """A backend that can compute all of `specs`. `auto` leaves out the backends named in `without`."""
    if not isinstance(backend, str):
        raise BadInput(f"backend must be a name such as 'cpu', not {backend!r}")
    threads = performance_cores() if threads is None else checks.count("threads", threads, most=MAX_THREADS)
    known, name = registry(), backend.strip().lower()
    if name != "auto":
        return _named(known, name, threads, specs)

    passed_over: list[str] = []
    willing = [each for each in known.backends.values() if each.priority is not None]
    for candidate in sorted(willing, key=lambda each: -(each.priority or 0)):
        if candidate.name in without:
            continue
        try:
            choice = _named(known, candidate.name, threads, specs, hardware_only=True)
        except Unsupported as error:
            passed_over.append(str(error))
            continue
        if passed_over:
            _say_once(f"using backend {choice.name}, because {'; '.join(passed_over)}")
        return Choice(choice.backend, choice.target, tuple(passed_over))
    raise Unsupported(f"no backend can do this: {'; '.join(passed_over) or 'none is left'}")


def _named(
    known: Registry, text: str, threads: int, specs: Sequence[AttentionSpec], *, hardware_only: bool = False
) -> Choice:
    name, colon, index = text.partition(":")
    if name not in known.backends:
        for plugin in known.broken:
            if plugin.name == name:
                raise Unsupported(f"backend {name} is not available: {plugin.reason}")
        raise Unsupported(f"there is no backend {name!r}: choose from auto, {', '.join(known.backends)}")
    info = known.probe(name)
    if not info.available:
        raise Unsupported(f"backend {name} is not available: {info.reason}")

    devices = info.devices
    if colon:
        if not index.isdecimal() or int(index) >= len(devices):
            listed = ", ".join(f"{name}:{number} ({device.name})" for number, device in enumerate(devices))
            raise Unsupported(f"there is no device {text}: choose from {listed}")
        device = int(index)
        if devices[device].problem:
            raise Unsupported(f"backend {text} is not available: {devices[device].problem}")
    else:
        usable = (number for number, each in enumerate(devices) if each.problem is None)
        device = min(usable, key=lambda number: devices[number].software)
        if hardware_only and devices[device].software:
            raise Unsupported(f"backend {name} has only a software driver")

    choice = Choice(known.backends[name], Target(device, threads))
    for spec in specs:
        choice.require(spec)
    return choice


def _say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        _log.warning(message)
