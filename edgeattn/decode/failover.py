"""The decoder on its backend, and the move to another that `auto` allows."""

import itertools
import logging
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from typing import Any

from edgeattn.decode.decoder import Decoder
from edgeattn.errors import BadInput, DeviceLost, Error, Unsupported
from edgeattn.plugin import Allocator, Block, Place
from edgeattn.plugin.choice import Choice, choose
from edgeattn.plugin.interface import Accelerates
from edgeattn.plugin.race import Race, chat_seconds
from edgeattn.plugin.registry import registry
from edgeattn.program.fused import Fused

_log = logging.getLogger("edgeattn")


class _DeviceWatcher:
    """Notes whether a backend keeps its pages on a device."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.free = allocator.free
        self.on_device = False

    def allocate(self, nbytes: int, place: Place) -> Block:
        self.on_device |= place == "device"
        return self._allocator.allocate(nbytes, place)


class Failover:
    def __init__(
        self,
        fused: Fused,
        backend: str,
        allocator: Allocator,
        unchanged: Callable[[], AbstractContextManager[object]] = nullcontext,
        **options: Any,
    ) -> None:
        """`unchanged` guards each reading of the weights' files. `options` are the decoder's."""
        self._fused, self._unchanged, self._options = fused, unchanged, options
        self._auto = backend.strip().lower() == "auto"
        self._allocator = allocator
        self._left: set[str] = set()
        self._watched = _DeviceWatcher(self._allocator)
        self._decoder: Decoder | None = None
        first = self._next(()) if self._auto else None
        try:
            self._decoder = self._open(first.name if first else backend, self._watched)
        except BadInput:
            raise
        except Error as error:
            if first is None:
                raise
            self._watched.on_device |= isinstance(first.backend, Accelerates)
            if not self._leave(first.name, error, lambda: None):
                raise

    @property
    def decoder(self) -> Decoder:
        if self._decoder is None:
            raise BadInput("this model is closed: load it again")
        return self._decoder

    def move(self, error: BaseException, drop_caches: Callable[[], None]) -> bool:
        """Go on with the next backend, if there is one."""
        old = self.decoder
        if not self._auto or not self._leave(old.manager.backend, error, drop_caches):
            return False
        with suppress(DeviceLost):
            old.close()
        return True

    def open_another(self) -> Decoder:
        """The same model on a second backend that is no GPU, for the caller to compare with and close."""
        gpus = [name for name, each in registry().backends.items() if isinstance(each, Accelerates)]
        own = self.decoder.manager.backend.partition(":")[0]
        return self._open(self._next([own, *gpus]).name, self._allocator)

    def close(self) -> None:
        decoder, self._decoder = self._decoder, None
        if decoder:
            with suppress(DeviceLost):
                decoder.close()

    def _leave(self, backend: str, error: BaseException, drop_caches: Callable[[], None]) -> bool:
        """Open the decoder on another backend. When the host is full, none is better off."""
        if not (self._watched.on_device or isinstance(error, DeviceLost)):
            return False
        left = self._left | {backend.partition(":")[0]}
        if isinstance(error, MemoryError):  # another driver has the same memory to offer
            left |= {name for name, each in registry().backends.items() if isinstance(each, Accelerates)}
        while True:
            try:
                choice = self._next(left)
            except Unsupported:
                return False
            watched = _DeviceWatcher(self._allocator)
            try:
                new = self._open(choice.name, watched)
                break
            except BadInput as refusal:  # such as weights that have changed
                _log.warning(f"cannot move from backend {backend} to {choice.name}: {refusal}")
                left.add(choice.backend.name)
            except Error:
                left.add(choice.backend.name)
        drop_caches()
        self._decoder, self._watched, self._left = new, watched, left
        _log.warning(f"moving from backend {backend} to {choice.name}, because {error}")
        return True

    def _next(self, left: Collection[str]) -> Choice:
        kv, threads = self._options.get("kv", "int8"), self._options.get("threads")
        specs = [each.spec(kv) for each in self._fused.manifest.attentions]
        return choose("auto", threads, specs, without=left, race=Race(self._identity, self._seconds))

    def _identity(self) -> object:
        return self._fused.shape_digest(), self._options.get("kv"), self._options.get("prefill_size")

    def _seconds(self, backend: str, threads: int) -> float:
        with closing(self._open(backend, self._allocator)) as decoder, decoder.manager.new() as cache:
            ids = itertools.cycle(range(decoder.vocab_size))
            return chat_seconds(
                lambda count: decoder.forward([(cache, [*itertools.islice(ids, count)])]),
                decoder.context_length,
            )

    def _open(self, backend: str, allocator: Allocator) -> Decoder:
        with ExitStack() as on_failure:
            with self._unchanged():
                decoder = Decoder(self._fused, backend=backend, allocator=allocator, **self._options)
                on_failure.callback(decoder.close)
            on_failure.pop_all()
        return decoder
