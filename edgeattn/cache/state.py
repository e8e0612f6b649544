"""The state behind a manager, its caches and its steps: every sequence's tables and slot, and the pools."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from edgeattn import forks
from edgeattn.cache.group import CacheGroup, PageTable, Smoothing
from edgeattn.cache.slots import Slots
from edgeattn.cache.space import PageSpace
from edgeattn.errors import BadInput, DeviceLost, Error, OutOfMemory, memory_errors
from edgeattn.op import Array, Rope, Rotation, checks
from edgeattn.plugin import Allocator, PageLayout
from edgeattn.plugin.choice import Choice
from edgeattn.plugin.states import NO_SLOT, HostStates

LayerKind: TypeAlias = tuple[PageLayout, int | None]
"""The layout of a pool of just this layer, and its window. Layers of one kind make a group."""


class SequenceState(NamedTuple):
    tables: tuple[PageTable, ...]
    """One for each group."""
    slot: int = NO_SLOT
    """That of its recurrent states, which are those after its last token."""

    @property
    def length(self) -> int:
        return self.tables[0].length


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
        kinds: Sequence[LayerKind],
        ropes: Sequence[Rope | None],
        state_shapes: Sequence[tuple[int, ...]],
        smoothing: Smoothing,
        allocator: Allocator,
        max_tokens: int,
    ) -> None:
        """`smoothing` is a new sequence's, by the layer's number in the model."""
        self.choice = choice
        self.kv, self.page_size = kinds[0][0].kv, kinds[0][0].page_size
        self.max_tokens = max_tokens
        self.lock = forks.lock()
        sequences: dict[int, SequenceState] = {}
        self.sequences = sequences
        """By a cache's key. One `update` commits a whole step, so no interrupt can split it."""
        self.dropped: list[int] = []
        """Keys of collected caches. The collector may strike mid-change, so they leave before the next."""
        self.groups: list[CacheGroup] = []
        self._keys = itertools.count()
        self._changer: threading.Thread | None = None
        self._committed = False
        self.interrupted = False
        """An exception that is not ours, and so may have struck at any line, has ended a change."""

        distinct = list(dict.fromkeys(kinds))
        self.layers = [
            CacheLayer(distinct.index(kind), kinds[:layer].count(kind), kind[1], rope)
            for layer, (kind, rope) in enumerate(zip(kinds, ropes, strict=True))
        ]
        states = HostStates([math.prod(each) for each in state_shapes], allocator)
        self.slots = Slots(states, state_shapes, lambda: (each.slot for each in sequences.values()))
        weakref.finalize(self, _close, self.groups, self.slots).atexit = False
        try:
            for index, (layout, window) in enumerate(distinct):
                part = replace(layout, layers=kinds.count((layout, window)))
                pool = choice.backend.pool(part, allocator, choice.target)
                own = Smoothing(*(self._of_group(index, each) for each in smoothing))
                self.groups.append(CacheGroup(pool, part, window, own, _column(sequences, index)))
        except BaseException:
            _close(self.groups, self.slots)
            raise
        self.spaces = [space for group in self.groups for space in group.spaces]
        self.empty = SequenceState(tuple(group.empty for group in self.groups))

    def layer(self, index: int) -> CacheLayer:
        if type(index) is not int or not 0 <= index < len(self.layers):
            index = checks.count("layer", index, least=0, most=len(self.layers) - 1)
        return self.layers[index]

    def state_index(self, index: int) -> int:
        if not self.slots.shapes:
            raise BadInput("this manager keeps no recurrent state: give it `states`")
        return checks.count("the state's index", index, least=0, most=len(self.slots.shapes) - 1)

    def add(self, sequence: SequenceState) -> int:
        with self.lock:
            self._require_open()
            key = next(self._keys)
            self.sequences[key] = sequence
            return key

    def sequence(self, key: int) -> SequenceState:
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
            stores: list[PageSpace | Slots] = [*self.spaces, self.slots]
            sizes = [(each, each.size) for each in stores]
            try:
                self._changer, self._committed = threading.current_thread(), False
                yield
                self._changer = None  # not in a `finally`, which an interrupt could cut short
            except BaseException as error:
                self._changer = None
                self.interrupted |= not isinstance(error, Error)
                with memory_errors():
                    if not self._committed:
                        for each, size in sizes:
                            with suppress(OutOfMemory, DeviceLost):  # a device needs room even to shrink
                                each.resize(min(size, each.size))
                    raise

    def commit(self, changed: dict[int, SequenceState]) -> None:
        self._committed = True
        self.sequences.update(changed)

    def truncated(self, sequence: SequenceState, length: int) -> SequenceState:
        if length == 0:
            return self.empty
        if length < sequence.length:
            self.require_no_states(f"go back to {length} tokens")
        both = zip(self.groups, sequence.tables, strict=True)
        return sequence._replace(tables=tuple(group.truncated(table, length) for group, table in both))

    def require_no_states(self, wish: str) -> None:
        if self.slots.shapes:
            raise BadInput(
                f"cannot {wish}: recurrent state cannot forget a token. Go on from an earlier fork, "
                "or truncate to 0 and feed the tokens again"
            )

    def trim(self) -> None:
        with self.change():
            slots, moved = self.slots.pack()
            sequences = self.sequences.items()
            self.commit({key: each._replace(slot=moved.get(each.slot, each.slot)) for key, each in sequences})
            self.slots.resize(slots)
            for index, group in enumerate(self.groups):
                for space in group.spaces:
                    self.shrink(index, space)

    def shrink(self, group: int, space: PageSpace) -> None:
        """Free the pages there that no sequence uses. Call it within a change."""
        count, repaged = self.groups[group].pack(space)

        def moved(sequence: SequenceState) -> SequenceState:
            tables = list(sequence.tables)
            tables[group] = repaged(tables[group])
            return sequence._replace(tables=tuple(tables))

        self.commit({key: moved(each) for key, each in self.sequences.items()})
        space.resize(count, trim=True)

    def close(self) -> None:
        with self.lock:
            self._require_idle()
            self.sequences.clear()
            _close(self.groups, self.slots)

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


def _close(groups: list[CacheGroup], slots: Slots) -> None:
    if groups:
        slots.size = 0
        slots.pool.close()
    while groups:
        groups.pop().pool.close()


def _column(sequences: dict[int, SequenceState], group: int) -> Callable[[], Iterable[PageTable]]:
    return lambda: (each.tables[group] for each in sequences.values())
