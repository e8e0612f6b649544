"""A pool's pages on the device: their layout, and the buffers that hold each layer's."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from edgeattn.errors import OutOfMemory
from edgeattn.gpu.device import Buffer, Copy
from edgeattn.gpu.memory import Memory
from edgeattn.op import Array
from edgeattn.op.rounding import ceil_div, round_up
from edgeattn.plugin import PageLayout

_TRANSFER_BYTES = 2**20  # bounds a staging buffer
_MOVING_BYTES = 2**25  # held twice while the cache grows. A copy of as many takes far longer than its submit
_PER_TOKEN = ("key_scales", "key_weights", "value_scales")


class Segment(NamedTuple):
    """A buffer, and the pages in it."""

    buffer: Buffer
    first: int
    end: int


class _Move(NamedTuple):
    """A layer's segment, and the new one that takes its place."""

    segments: list[Segment]
    at: int
    old: Segment | None
    new: Segment


class Pages:
    """Each layer has one buffer, or several where one would pass the device's limit."""

    def __init__(self, memory: Memory, layout: PageLayout) -> None:
        self._memory = memory
        self._layout = layout
        self._record = _device_record(layout)
        self.nbytes = layout.kv_heads * self._record.itemsize
        """Of one page of one layer."""
        self._segment_pages = max(memory.buffer_bytes // self.nbytes, 1)
        self.layers: list[list[Segment]] = [[] for _ in range(layout.layers)]
        self.count = 0
        self.capacity = 0
        """What every layer has room for."""

    def resize(self, count: int) -> None:
        """Growing copies every page, so it alone leaves room to spare: an eighth, if it may."""
        before = self.capacity
        if count < self.count:
            self.count = count
            self._hold(count)
        elif count == self.count:
            with suppress(OutOfMemory):
                self._hold(count)
        elif count > before:
            self._memory.require(count * self.nbytes * len(self.layers))
            roomy = before + before // 8 // self._layout.chunk_pages * self._layout.chunk_pages
            try:
                self._grow(count, roomy)
            except BaseException:
                with suppress(OutOfMemory):  # then some layers keep room that the next attempt will use
                    self._hold(before)
                raise
        self.count = count

    def spare_nbytes(self, count: int) -> int:
        """What it may take beside that many pages: the eighth, and one buffer that is being replaced."""
        return (count // 8 * len(self.layers) + min(count + count // 8, self._segment_pages)) * self.nbytes

    def bound(self, layer: int) -> list[Segment]:
        """For dispatches. Each ends where it would at its largest, so that growth changes no argument."""
        return [each._replace(end=each.first + self._segment_pages) for each in self.layers[layer]]

    def read(self, layer: int, pages: Array) -> Array:
        records = np.empty((len(pages), self._layout.kv_heads), self._layout.record)
        for rows, where in self._runs(layer, pages):
            with self._memory.mapped(*where, write=False) as view:
                # One pass in order, since the host may not cache this memory.
                _unpack(view.copy().view(self._record).reshape(records[rows].shape), records[rows])
        return records

    def write(self, layer: int, pages: Array, records: Array) -> None:
        for rows, where in self._runs(layer, pages):
            with self._memory.mapped(*where, write=True) as view:
                _pack(records[rows], view.view(self._record).reshape(records[rows].shape))

    def copy(self, source: int, target: int) -> None:
        if source != target:
            layers = range(len(self.layers))
            self._memory.gpu.run(
                [Copy(*self._find(each, source), *self._find(each, target), self.nbytes) for each in layers]
            )

    def _grow(self, count: int, roomy: int) -> None:
        if roomy > count:
            with suppress(OutOfMemory):
                self._hold(roomy)
                return
        self._hold(count)

    def _hold(self, capacity: int) -> None:
        """A few buffers in each submit, or as few as there is room for. If this fails, no page is lost."""
        moves: list[_Move] = []
        moving = 0
        try:
            for segments, at, first, end in self._misfits(capacity):
                old = segments[at] if at < len(segments) else None
                moving += (replaced := old.buffer.nbytes if old else 0)
                new = None
                if moves and moving <= _MOVING_BYTES:
                    with suppress(OutOfMemory):
                        new = self._memory.allocate((end - first) * self.nbytes)
                if new is None:
                    self._move(moves)
                    new, moving = self._memory.allocate((end - first) * self.nbytes), replaced
                moves.append(_Move(segments, at, old, Segment(new, first, end)))
            self._move(moves)
        except BaseException:
            for move in moves:
                self._memory.free(move.new.buffer)
            raise
        finally:
            self.capacity = min(map(_capacity, self.layers))

    def _misfits(self, capacity: int) -> Iterator[tuple[list[Segment], int, int, int]]:
        """Frees the segments past `capacity`. Gives each that must be made: its layer, index and pages."""
        for segments in self.layers:
            while segments and segments[-1].first >= capacity:
                self._memory.free(segments.pop().buffer)
            for at in range(max(len(segments) - 1, 0), ceil_div(capacity, self._segment_pages)):
                first = at * self._segment_pages
                end = min(first + self._segment_pages, capacity)
                if at >= len(segments) or segments[at].end != end:
                    yield segments, at, first, end

    def _move(self, moves: list[_Move]) -> None:
        """Empties the list."""
        copies = [
            Copy(old.buffer, 0, new.buffer, 0, kept * self.nbytes)
            for _, _, old, new in moves
            if old and (kept := min(old.end, new.end, self.count) - new.first) > 0
        ]
        if copies:
            self._memory.gpu.run(copies)
        while moves:
            segments, at, old, new = moves.pop(0)
            segments[at : at + 1] = [new]
            if old:
                self._memory.free(old.buffer)

    def _find(self, layer: int, page: int) -> tuple[Buffer, int]:
        segment, index = divmod(page, self._segment_pages)
        return self.layers[layer][segment].buffer, index * self.nbytes

    def _runs(self, layer: int, pages: Array) -> Iterator[tuple[slice, tuple[Buffer, int, int]]]:
        """Each run of neighbouring pages: its place in `pages`, and its buffer, offset and size."""
        listed, most, start = [int(page) for page in pages], max(_TRANSFER_BYTES // self.nbytes, 1), 0
        for end in range(1, len(listed) + 1):
            follows = end < len(listed) and listed[end] == listed[end - 1] + 1
            if follows and listed[end] % self._segment_pages and end - start < most:
                continue
            yield slice(start, end), (*self._find(layer, listed[start]), (end - start) * self.nbytes)
            start = end


def _capacity(segments: list[Segment]) -> int:
    return segments[-1].end if segments else 0


@functools.cache
def _device_record(layout: PageLayout) -> np.dtype[np.void]:
    """One kv head of one page, as kernels_cl/attention.h draws it."""
    size, dim = layout.page_size, round_up(layout.head_dim, 4)
    fields: list[tuple[str, str, tuple[int, ...]]] = [
        ("keys", layout.kv, (dim // 4, size, 4)),
        ("values", layout.kv, (size // 4, round_up(layout.value_dim, 4), 4)),
    ]
    if layout.kv == "int8":
        fields += [(name, "float32", (size,)) for name in _PER_TOKEN] + [("key_offset", "float32", (dim,))]
    return np.dtype(fields)


def _pack(records: Array, stored: Array) -> None:
    def padded(x: Array) -> Array:
        return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 4)])

    *leading, size, _ = records["values"].shape
    stored["keys"] = padded(records["keys"]).reshape(*leading, size, -1, 4).swapaxes(2, 3)
    stored["values"] = padded(records["values"]).reshape(*leading, size // 4, 4, -1).swapaxes(3, 4)
    if records["keys"].dtype == np.int8:
        stored["key_offset"] = padded(records["key_offset"])
        for name in _PER_TOKEN:
            stored[name] = records[name]


def _unpack(stored: Array, records: Array) -> None:
    *leading, size, dim = records["keys"].shape
    records["keys"] = stored["keys"].swapaxes(2, 3).reshape(*leading, size, -1)[..., :dim]
    values = stored["values"].swapaxes(3, 4).reshape(*leading, size, -1)
    records["values"] = values[..., : records["values"].shape[-1]]
    if records["keys"].dtype == np.int8:
        records["key_offset"] = stored["key_offset"][..., :dim]
        for name in _PER_TOKEN:
            records[name] = stored[name]
