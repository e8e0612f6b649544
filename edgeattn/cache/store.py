"""The state behind a manager, its caches and its steps: every sequence's tables, and the shelves."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from edgeattn import forks
from edgeattn.cache.shelf import Shelf, Smoothing, Table
from edgeattn.errors import BadInput, DeviceLost, Error, OutOfMemory, memory_errors
from edgeattn.op import Array, Rope, Rotation, checks
from edgeattn.plugin import Allocator, PageLayout
from edgeattn.plugin.choice import Choice

Tables: TypeAlias = tuple[Table, ...]
"""One sequence: a table for each shelf."""


class Layer(NamedTuple):
    shelf: int
    number: int
    """Among the layers of its shelf's pool."""
    window: int | None
    rope: Rope | None

    def rotation(self, positions: Array) -> Rotation | None:
        return None if self.rope is None else self.rope.at(positions)

    def turned(self, x: Array, positions: Array) -> Array:
        """x (tokens, heads, dim) after RoPE, if the layer has any."""
        return x if self.rope is None else self.rope.at(positions).apply(x)


class Store:
    def __init__(
        self,
        choice: Choice,
        layout: PageLayout,
        windows: Sequence[int | None],
        ropes: Sequence[Rope | None],
        smoothing: Smoothing,
        allocator: Allocator,
        max_tokens: int,
    ) -> None:
        """`smoothing` is a new sequence's, by the layer's number in the model."""
        self.choice = choice
        self.layout = layout
        self.max_tokens = max_tokens
        self.lock = forks.lock()
        self.sequences: dict[int, Tables] = {}
        """By a cache's key. One `update` commits a whole step, so no interrupt can split it."""
        self.dropped: list[int] = []
        """Keys of collected caches. The collector may strike mid-change, so they leave before the next."""
        self.shelves: list[Shelf] = []
        self._keys = itertools.count()
        self._changer: threading.Thread | None = None
        self._committed = False
        self.interrupted = False
        """An exception that is not ours, and so may have struck at any line, has ended a change."""

        distinct = list(dict.fromkeys(windows))
        self.layers = [
            Layer(distinct.index(window), windows[:layer].count(window), window, rope)
            for layer, (window, rope) in enumerate(zip(windows, ropes, strict=True))
        ]
        weakref.finalize(self, _close, self.shelves).atexit = False
        try:
            for index, window in enumerate(distinct):
                part = replace(layout, layers=windows.count(window))
                pool = choice.backend.pool(part, allocator, choice.target)
                own = Smoothing(*(self._of_shelf(index, each) for each in smoothing))
                self.shelves.append(Shelf(pool, part, window, own, _column(self.sequences, index)))
        except BaseException:
            _close(self.shelves)
            raise
        self.empty: Tables = tuple(shelf.empty for shelf in self.shelves)

    def layer(self, index: int) -> Layer:
        if type(index) is not int or not 0 <= index < len(self.layers):
            index = checks.count("layer", index, least=0, most=len(self.layers) - 1)
        return self.layers[index]

    def add(self, tables: Tables) -> int:
        with self.lock:
            self._require_open()
            key = next(self._keys)
            self.sequences[key] = tables
            return key

    def tables(self, key: int) -> Tables:
        try:
            return self.sequences[key]
        except KeyError:
            raise BadInput("this cache is closed: make another with manager.new()") from None

    @contextmanager
    def change(self) -> Iterator[None]:
        """One change at a time: other threads wait. If it fails, the memory that it took goes back."""
        with self.lock:
            self._require_open()
            self._require_idle()
            while self.dropped:
                self.sequences.pop(self.dropped.pop(), None)
            sizes = [shelf.size for shelf in self.shelves]
            try:
                self._changer, self._committed = threading.current_thread(), False
                yield
                self._changer = None  # not in a `finally`, which an interrupt could cut short
            except BaseException as error:
                self._changer = None
                self.interrupted |= not isinstance(error, Error)
                with memory_errors():
                    if not self._committed:
                        for shelf, size in zip(self.shelves, sizes, strict=True):
                            with suppress(OutOfMemory, DeviceLost):  # a device needs room even to shrink
                                shelf.resize(min(size, shelf.size))
                    raise

    def commit(self, changed: dict[int, Tables]) -> None:
        self._committed = True
        self.sequences.update(changed)

    def truncated(self, tables: Tables, length: int) -> Tables:
        return tuple(
            shelf.truncated(table, length) for shelf, table in zip(self.shelves, tables, strict=True)
        )

    def trim(self) -> None:
        with self.change():
            packed = [shelf.pack() for shelf in self.shelves]
            self.commit(
                {
                    key: tuple(
                        table._replace(pages=moved[table.pages])
                        for table, (_, moved) in zip(tables, packed, strict=True)
                    )
                    for key, tables in self.sequences.items()
                }
            )
            for shelf, (count, _) in zip(self.shelves, packed, strict=True):
                shelf.resize(count)

    def close(self) -> None:
        with self.lock:
            self._require_idle()
            self.sequences.clear()
            _close(self.shelves)

    def _of_shelf(self, shelf: int, arrays: Mapping[int, Array]) -> dict[int, Array]:
        return {self.layers[at].number: each for at, each in arrays.items() if self.layers[at].shelf == shelf}

    def _require_open(self) -> None:
        if not self.shelves:
            raise BadInput("this cache manager is closed")

    def _require_idle(self) -> None:
        if self._changer is None:
            return
        if self._changer is threading.current_thread():
            raise BadInput("a step is open on this manager: leave its `with` block first")
        # The lock was free, so this is a forked child, and the change was one of the parent's other threads'.
        self._changer, self.interrupted = None, True


def _close(shelves: list[Shelf]) -> None:
    while shelves:
        shelves.pop().pool.close()


def _column(sequences: dict[int, Tables], shelf: int) -> Callable[[], Iterable[Table]]:
    return lambda: (tables[shelf] for tables in sequences.values())
