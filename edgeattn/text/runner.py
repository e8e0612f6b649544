"""The decoder on its backend, and the move to another that `auto` allows."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeattn.errors import BadInput, DeviceLost, Error, Unsupported
from edgeattn.plugin import Allocator, Block, HostAllocator, Place
from edgeattn.plugin.choice import choose
from edgeattn.plugin.interface import Accelerates
from edgeattn.plugin.registry import registry
from edgeattn.runtime.decoder import Decoder

_log = logging.getLogger("edgeattn")


class _Watched:
    """Notes whether a backend keeps its pages on a device."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.free = allocator.free
        self.on_device = False

    def allocate(self, nbytes: int, place: Place) -> Block:
        self.on_device |= place == "device"
        return self._allocator.allocate(nbytes, place)


class Runner:
    def __init__(self, folder: Path, backend: str, allocator: Allocator | None, **options: Any) -> None:
        self._folder, self._options = folder, options
        self._auto = backend.strip().lower() == "auto"
        self._allocator = HostAllocator() if allocator is None else allocator
        self._left: set[str] = set()
        self._current: tuple[Decoder, _Watched] | None = self._open(backend)

    @property
    def decoder(self) -> Decoder:
        if self._current is None:
            raise BadInput("this model is closed: load it again")
        return self._current[0]

    def move(self, error: BaseException, drop_caches: Callable[[], None]) -> bool:
        """Go on with the next backend, if there is one. When the host is full, none is better off."""
        old, on_device = self.decoder, self._current is not None and self._current[1].on_device
        if not self._auto or not (on_device or isinstance(error, DeviceLost)):
            return False
        left = self._left | {old.manager.backend.partition(":")[0]}
        if not isinstance(error, DeviceLost):  # another driver has the same memory to offer
            left |= {name for name, each in registry().backends.items() if isinstance(each, Accelerates)}
        while True:
            try:
                choice = choose("auto", self._options["threads"], [], without=left)
            except Unsupported:
                return False
            try:
                new = self._open(choice.name)
                break
            except Error:
                left.add(choice.backend.name)
        drop_caches()
        self._current, self._left = new, left
        _log.warning(f"moving from backend {old.manager.backend} to {choice.name}, because {error}")
        with suppress(DeviceLost):
            old.close()
        return True

    def close(self) -> None:
        current, self._current = self._current, None
        if current:
            with suppress(DeviceLost):
                current[0].close()

    def _open(self, backend: str) -> tuple[Decoder, _Watched]:
        allocator = _Watched(self._allocator)
        return Decoder(self._folder, backend=backend, allocator=allocator, **self._options), allocator
