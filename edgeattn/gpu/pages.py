"""A pool's pages on the device: their layout, and the way to and from it."""

import functools
from collections.abc import Iterator

import numpy as np

from edgeattn.gpu.device import Buffer
from edgeattn.gpu.memory import Memory
from edgeattn.gpu.slabs import TRANSFER_BYTES, Slabs
from edgeattn.op import Array
from edgeattn.op.rounding import round_up
from edgeattn.plugin import PageLayout

_PER_TOKEN = ("key_scales", "key_weights", "value_scales")


class Pages(Slabs):
    def __init__(self, memory: Memory, layout: PageLayout) -> None:
        self._layout = layout
        self._record = _device_record(layout)
        self.nbytes = layout.kv_heads * self._record.itemsize
        """Of one page of one layer."""
        super().__init__(memory, [self.nbytes] * layout.layers, layout.chunk_pages)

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

    def _runs(self, layer: int, pages: Array) -> Iterator[tuple[slice, tuple[Buffer, int, int]]]:
        """Each run of neighbouring pages: its place in `pages`, and its buffer, offset and size."""
        listed, most, start = [int(page) for page in pages], max(TRANSFER_BYTES // self.nbytes, 1), 0
        for end in range(1, len(listed) + 1):
            follows = end < len(listed) and listed[end] == listed[end - 1] + 1
            if follows and listed[end] % self.most and end - start < most:
                continue
            yield slice(start, end), (*self.find(layer, listed[start]), (end - start) * self.nbytes)
            start = end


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
