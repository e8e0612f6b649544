"""Device buffers of numbered items, such as pages, that grow and shrink all or nothing."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from edgeattn.errors import OutOfMemory
from edgeattn.gpu.device import Buffer, Copy
from edgeattn.gpu.memory import Memory
from edgeattn.op.rounding import ceil_div

TRANSFER_BYTES = 2**20
"""The most to map at once, which bounds a staging buffer."""
_MOVING_BYTES = 2**25  # held twice while they grow. A copy of as many takes far longer than its submit


class Segment(NamedTuple):
    """A buffer, and the items in it."""

    buffer: Buffer
    first: int
    end: int


class _Move(NamedTuple):
    """A layer's segment, and the new one that takes its place."""

    layer: int
    at: int
    old: Segment | None
    new: Segment


class Slabs:
    """An item has a part in every layer. A layer has one buffer, or several if one would be too large."""

    def __init__(self, memory: Memory, sizes: Sequence[int], grain: int = 1) -> None:
        """`sizes` are an item's bytes in each layer. Room to spare is a multiple of `grain` items."""
        self._memory, self._grain = memory, grain
        self.sizes = sizes
        self.most = max(memory.buffer_bytes // max(sizes), 1)
        """Items in one buffer."""
        self.layers: list[list[Segment]] = [[] for _ in sizes]
        self.count = 0
        self.capacity = 0
        """What every layer has room for."""

    def resize(self, count: int) -> None:
        """Growing copies every item, so it alone leaves room to spare: an eighth, if it may."""
        before = self.capacity
        if count < self.count:
            self.count = count
            self._hold(count)
        elif count == self.count:
            with suppress(OutOfMemory):
                self._hold(count)
        elif count > before:
            self._memory.require(count * sum(self.sizes))
            roomy = before + before // 8 // self._grain * self._grain
            try:
                self._grow(count, roomy)
            except BaseException:
                with suppress(OutOfMemory):  # then some layers keep room that the next attempt will use
                    self._hold(before)
                raise
        self.count = count

    def spare_nbytes(self, count: int) -> int:
        """What it may take beside that many items: the eighth, and one buffer that is being replaced."""
        return count // 8 * sum(self.sizes) + min(count + count // 8, self.most) * max(self.sizes)

    def bound(self, layer: int) -> list[Segment]:
        """For dispatches. Each ends where it would at its largest, so that growth changes no argument."""
        return [each._replace(end=each.first + self.most) for each in self.layers[layer]]

    def find(self, layer: int, item: int) -> tuple[Buffer, int]:
        """Its buffer, and its offset there."""
        segment, index = divmod(item, self.most)
        return self.layers[layer][segment].buffer, index * self.sizes[layer]

    def copy(self, source: int, target: int) -> None:
        if source != target:
            sizes = enumerate(self.sizes)
            self._memory.gpu.run([Copy(*self.find(x, source), *self.find(x, target), n) for x, n in sizes])

    def _grow(self, count: int, roomy: int) -> None:
        if roomy > count:
            with suppress(OutOfMemory):
                self._hold(roomy)
                return
        self._hold(count)

    def _hold(self, capacity: int) -> None:
        """A few buffers in each submit, or as few as there is room for. If this fails, no item is lost."""
        moves: list[_Move] = []
        moving = 0
        try:
            for layer, at, first, end in self._misfits(capacity):
                segments, nbytes = self.layers[layer], (end - first) * self.sizes[layer]
                old = segments[at] if at < len(segments) else None
                moving += (replaced := old.buffer.nbytes if old else 0)
                new = None
                if moves and moving <= _MOVING_BYTES:
                    with suppress(OutOfMemory):
                        new = self._memory.allocate(nbytes)
                if new is None:
                    self._move(moves)
                    new, moving = self._memory.allocate(nbytes), replaced
                moves.append(_Move(layer, at, old, Segment(new, first, end)))
            self._move(moves)
        except BaseException:
            for move in moves:
                self._memory.free(move.new.buffer)
            raise
        finally:
            self.capacity = min(each[-1].end if each else 0 for each in self.layers)

    def _misfits(self, capacity: int) -> Iterator[tuple[int, int, int, int]]:
        """Frees the segments past `capacity`. Gives each that must be made: its layer, index and items."""
        for layer, segments in enumerate(self.layers):
            while segments and segments[-1].first >= capacity:
                self._memory.free(segments.pop().buffer)
            for at in range(max(len(segments) - 1, 0), ceil_div(capacity, self.most)):
                first = at * self.most
                end = min(first + self.most, capacity)
                if at >= len(segments) or segments[at].end != end:
                    yield layer, at, first, end

    def _move(self, moves: list[_Move]) -> None:
        """Empties the list."""
        copies = [
            Copy(old.buffer, 0, new.buffer, 0, kept * self.sizes[layer])
            for layer, _, old, new in moves
            if old and (kept := min(old.end, new.end, self.count) - new.first) > 0
        ]
        if copies:
            self._memory.gpu.run(copies)
        while moves:
            layer, at, old, new = moves.pop(0)
            self.layers[layer][at : at + 1] = [new]
            if old:
                self._memory.free(old.buffer)
