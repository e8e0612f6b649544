"""The state behind a manager, its caches and its steps: every sequence's tables, and the groups."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from edgeattn import forks
from edgeattn.cache.group import CacheGroup, PageTable, Smoothing
from edgeattn.errors import BadInput, DeviceLost, Error, OutOfMemory, memory_errors
from edgeattn.op import Array, Rope, Rotation, checks
from edgeattn.plugin import Allocator, PageLayout
from edgeattn.plugin.choice import Choice

PageTables: TypeAlias = tuple[PageTable, ...]
"""One sequence: a table for each group."""


class CacheLayer(NamedTuple):
    group: int
    number: int
    """Among the layers of its group's pool."""
    window: int | None
    rope: Rope | None

    def rotation(self, positions: Array) -> Rotation | None:
        return None if self.rope is None else self.rope.at(positions)

    def turned(self, x: Array, positions: Array) -> Array:
        """x (tokens, heads, dim) after RoPE, if the layer has any."""
        return x if self.rope is None else self.rope.at(positions).apply(x)


class CacheState:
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
        self.sequences: dict[int, PageTables] = {}
        """By a cache's key. One `update` commits a whole step, so no interrupt can split it."""
        self.dropped: list[int] = []
        """Keys of collected caches. The collector may strike mid-change, so they leave before the next."""
        self.groups: list[CacheGroup] = []
        self._keys = itertools.count()
        self._changer: threading.Thread | None = None
        self._committed = False
        self.interrupted = False
        """An exception that is not ours, and so may have struck at any line, has ended a change."""

        distinct = list(dict.fromkeys(windows))
        self.layers = [
            CacheLayer(distinct.index(window), windows[:layer].count(window), window, rope)
            for layer, (window, rope) in enumerate(zip(windows, ropes, strict=True))
        ]
        weakref.finalize(self, _close, self.groups).atexit = False
        try:
            for index, window in enumerate(distinct):
                part = replace(layout, layers=windows.count(window))
                pool = choice.backend.pool(part, allocator, choice.target)
                own = Smoothing(*(self._of_group(index, each) for each in smoothing))
                self.groups.append(CacheGroup(pool, part, window, own, _column(self.sequences, index)))
        except BaseException:
            _close(self.groups)
            raise
        self.empty: PageTables = tuple(group.empty for group in self.groups)

    def layer(self, index: int) -> CacheLayer:
        if type(index) is not int or not 0 <= index < len(self.layers):
            index = checks.count("layer", index, least=0, most=len(self.layers) - 1)
        return self.layers[index]

    def add(self, tables: PageTables) -> int:
        with self.lock:
            self._require_open()
            key = next(self._keys)
            self.sequences[key] = tables
            return key

    def tables(self, key: int) -> PageTables:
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
            sizes = [group.size for group in self.groups]
            try:
                self._changer, self._committed = threading.current_thread(), False
                yield
                self._changer = None  # not in a `finally`, which an interrupt could cut short
            except BaseException as error:
                self._changer = None
                self.interrupted |= not isinstance(error, Error)
                with memory_errors():
                    if not self._committed:
                        for group, size in zip(self.groups, sizes, strict=True):
                            with suppress(OutOfMemory, DeviceLost):  # a device needs room even to shrink
                                group.resize(min(size, group.size))
                    raise

    def commit(self, changed: dict[int, PageTables]) -> None:
        self._committed = True
        self.sequences.update(changed)

    def truncated(self, tables: PageTables, length: int) -> PageTables:
        return tuple(group.truncated(table, length) for group, table in zip(self.groups, tables, strict=True))

    def trim(self) -> None:
        with self.change():
            packed = [group.pack() for group in self.groups]
            self.commit(
                {
                    key: tuple(
                        table._replace(pages=moved[table.pages])
                        for table, (_, moved) in zip(tables, packed, strict=True)
                    )
                    for key, tables in self.sequences.items()
                }
            )
            for group, (count, _) in zip(self.groups, packed, strict=True):
                group.resize(count, trim=True)

    def close(self) -> None:
        with self.lock:
            self._require_idle()
            self.sequences.clear()
            _close(self.groups)

    def _of_group(self, group: int, arrays: Mapping[int, Array]) -> dict[int, Array]:
        return {self.layers[at].number: each for at, each in arrays.items() if self.layers[at].group == group}

    def _require_open(self) -> None:
        if not self.groups:
            raise BadInput("this cache manager is closed")

    def _require_idle(self) -> None:
        if self._changer is None:
            return
        if self._changer is threading.current_thread():
            raise BadInput("a step is open on this manager: leave its `with` block first")
        # The lock was free, so this is a forked child, and the change was one of the parent's other threads'.
        self._changer, self.interrupted = None, True


def _close(groups: list[CacheGroup]) -> None:
    while groups:
        groups.pop().pool.close()


def _column(sequences: dict[int, PageTables], group: int) -> Callable[[], Iterable[PageTable]]:
    return lambda: (tables[group] for tables in sequences.values())
