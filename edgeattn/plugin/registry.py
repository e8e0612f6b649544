"""Which backends exist. Each plugin loads on its own, so a broken one costs one line and nothing more."""

import re
from dataclasses import dataclass
from importlib import metadata

import pluggy

from edgeattn import forks
from edgeattn.errors import BadInput
from edgeattn.plugin import hooks
from edgeattn.plugin.interface import INTERFACE, Availability, Backend, DeviceInfo


@dataclass(frozen=True)
class BackendInfo:
    name: str
    available: bool
    reason: str | None
    """Why it is not available."""
    devices: tuple[DeviceInfo, ...] = ()


class Registry:
    def __init__(self) -> None:
        self.backends: dict[str, Backend] = {}
        self.broken: list[BackendInfo] = []
        self._probed: dict[str, BackendInfo] = {}
        forks.in_every_child(self._probed.clear)  # a parent's GPU is not its child's
        self._plugins = pluggy.PluginManager("edgeattn")
        self._plugins.add_hookspecs(hooks)

    def load(self, entry: metadata.EntryPoint) -> None:
        try:
            plugin = entry.load()
            others = self._plugins.get_plugins()
            self._plugins.register(plugin, f"{entry.name} = {entry.value}")
            hook = self._plugins.subset_hook_caller("edgeattn_backends", remove_plugins=others)
            offered = [backend for backends in hook() for backend in backends]
            if not offered:
                raise LookupError("no edgeattn_backends hook, marked @hookimpl, offers a backend")
        except (Exception, SystemExit) as error:
            self._broke(entry, f"failed to load: {_one_line(error)}")
            return
        for backend in offered:
            try:
                self.add(backend)
            except BadInput as error:
                self._broke(entry, f"was refused: {error}")

    def add(self, backend: Backend) -> None:
        name = getattr(backend, "name", None)
        if isinstance(backend, type):
            raise BadInput(f"a backend is an instance: pass {backend.__name__}(), not the class")
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_.-]*", name):
            raise BadInput(f"a backend needs a name in lower-case letters, digits, _ . and -, not {name!r}")
        if name in self.backends or name == "auto":
            raise BadInput(f"the backend name {name} is taken")
        if (version := getattr(backend, "interface", None)) != INTERFACE:
            raise BadInput(f"backend {name} is written for interface {version}, and this is {INTERFACE}")
        if lacking := [
            part for part in ("priority", "probe", "declines", "pool") if not hasattr(backend, part)
        ]:
            raise BadInput(f"backend {name} has no {', '.join(lacking)}")
        if not isinstance(backend.priority, int | None):
            raise BadInput(f"backend {name} has priority {backend.priority!r}, not a whole number or None")
        self.backends[name] = backend

    def probe(self, name: str) -> BackendInfo:
        """Ask a backend for its devices, once."""
        if name not in self._probed:
            try:
                self._probed[name] = _describe(name, self.backends[name].probe())
            except (Exception, SystemExit) as error:
                self._probed[name] = BackendInfo(name, False, f"its probe failed: {_one_line(error)}")
        return self._probed[name]

    def _broke(self, entry: metadata.EntryPoint, what: str) -> None:
        self.broken.append(BackendInfo(entry.name, False, f"plugin {entry.value} {what}"))


_registry: Registry | None = None
_loading = forks.lock()


def registry() -> Registry:
    """The process's registry, with every installed plugin loaded."""
    global _registry
    with _loading:
        if _registry is None:
            _registry = Registry()
            # Our own first, so that no plugin takes their names.
            for entry in sorted(metadata.entry_points(group="edgeattn"), key=_is_foreign):
                _registry.load(entry)
        return _registry


def register(backend: Backend) -> None:
    """Add a backend for this process, without packaging it."""
    registry().add(backend)


def backends() -> list[BackendInfo]:
    """Every backend, usable or not, and every plugin that is broken."""
    known = registry()
    return [known.probe(name) for name in known.backends] + known.broken


def _is_foreign(entry: metadata.EntryPoint) -> bool:
    return entry.dist is None or entry.dist.name != "edgeattn"


def _describe(name: str, found: Availability) -> BackendInfo:
    if any(device.problem is None for device in found.devices):
        return BackendInfo(name, True, None, tuple(found.devices))
    problems = "; ".join(f"{device.name}: {device.problem}" for device in found.devices)
    return BackendInfo(name, False, found.reason or problems or "it has no device", tuple(found.devices))


def _one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
