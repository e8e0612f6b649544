"""A pool's pages on the device: their layout, and the way to and from it."""

from collections.abc import Iterator

import numpy as np

from edgeattn.gpu.device import Buffer
from edgeattn.gpu.memory import Memory
from edgeattn.gpu.slabs import TRANSFER_BYTES, Slabs
from edgeattn.op import STORAGE, Array
from edgeattn.op.rounding import round_up
from edgeattn.plugin import PageLayout, ageing
from edgeattn.plugin.plan import TOKEN_FLOATS


class Pages(Slabs):
    def __init__(self, memory: Memory, layout: PageLayout) -> None:
        self._layout = layout
        self._exchanged, self._record = self._records()
        self.nbytes = layout.kv_heads * self._record.itemsize
        """Of one page of one layer."""
        super().__init__(memory, [self.nbytes] * layout.layers, layout.chunk_pages)

    def read(self, layer: int, pages: Array) -> Array:
        records = np.empty((len(pages), self._layout.kv_heads), self._exchanged)
        for rows, where in self._runs(layer, pages):
            with self._memory.mapped(*where, write=False) as view:
                # One pass in order, since the host may not cache this memory.
                self._unpack(view.copy().view(self._record).reshape(records[rows].shape), records[rows])
        return records

    def write(self, layer: int, pages: Array, records: Array) -> None:
        for rows, where in self._runs(layer, pages):
            with self._memory.mapped(*where, write=True) as view:
                self._pack(records[rows], view.view(self._record).reshape(records[rows].shape))

    def _records(self) -> tuple[np.dtype[np.void], np.dtype[np.void]]:
        """The type that `read` and `write` exchange, and the device's."""
        return self._layout.record, _device_record(
            self._layout, STORAGE[self._layout.kv].element, "float32", 1
        )

    def _pack(self, records: Array, stored: Array) -> None:
        for name in ("keys", "values"):
            self._put(records, stored, name)
        if STORAGE[self._layout.kv].quantized:
            stored["key_offset"] = _padded(records["key_offset"])
            for name in TOKEN_FLOATS:
                stored[name] = records[name]

    def _unpack(self, stored: Array, records: Array) -> None:
        layout = self._layout
        for name, dim in (("keys", layout.head_dim), ("values", layout.value_dim)):
            records[name] = self._get(stored, name, dim)
        if STORAGE[layout.kv].quantized:
            records["key_offset"] = stored["key_offset"][..., : layout.head_dim]
            for name in TOKEN_FLOATS:
                records[name] = stored[name]

    def _put(self, records: Array, stored: Array, name: str) -> None:
        stored[name] = _to_quads(records[name], name)

    def _get(self, stored: Array, name: str, dim: int) -> Array:
        return _from_quads(stored[name], name)[..., :dim]

    def _runs(self, layer: int, pages: Array) -> Iterator[tuple[slice, tuple[Buffer, int, int]]]:
        """Each run of neighbouring pages: its place in `pages`, and its buffer, offset and size."""
        listed, most, start = [int(page) for page in pages], max(TRANSFER_BYTES // self.nbytes, 1), 0
        for end in range(1, len(listed) + 1):
            follows = end < len(listed) and listed[end] == listed[end - 1] + 1
            if follows and listed[end] % self.most and end - start < most:
                continue
            yield slice(start, end), (*self.find(layer, listed[start]), (end - start) * self.nbytes)
            start = end


class AgedPages(Pages):
    """Each is laid out as an int8 page, and then each two quads of its codes share their bytes."""

    def _records(self) -> tuple[np.dtype[np.void], np.dtype[np.void]]:
        return self._layout.aged_record, _device_record(self._layout, "uint8", "uint16", 2)

    def _put(self, records: Array, stored: Array, name: str) -> None:
        codes = _to_quads(ageing.unpacked(records[name]) ^ 8, name)
        stored[name] = codes[..., ::2, :] | codes[..., 1::2, :] << 4

    def _get(self, stored: Array, name: str, dim: int) -> Array:
        pairs = stored[name]
        codes = np.stack([pairs & 15, pairs >> 4], axis=-2).reshape(*pairs.shape[:-2], -1, 4)
        return ageing.packed(_from_quads(codes ^ 8, name)[..., :dim])


def _device_record(layout: PageLayout, element: str, floats: str, sharing: int) -> np.dtype[np.void]:
    """One kv head of one page, as kernels_cl/page.h draws it. `sharing` quads take the room of one."""
    size, dim = layout.page_size, round_up(layout.head_dim, 4)
    fields: list[tuple[str, str, tuple[int, ...]]] = [
        ("keys", element, (dim // 4, size // sharing, 4)),
        ("values", element, (size // 4, round_up(layout.value_dim, 4) // sharing, 4)),
    ]
    if STORAGE[layout.kv].quantized:
        fields += [(name, floats, (size,)) for name in TOKEN_FLOATS] + [("key_offset", floats, (dim,))]
    return np.dtype(fields)


def _padded(x: Array) -> Array:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 4)])


def _to_quads(rows: Array, name: str) -> Array:
    """From (pages, kv_heads, tokens, channels)."""
    *leading, size, _ = rows.shape
    if name == "keys":
        return _padded(rows).reshape(*leading, size, -1, 4).swapaxes(2, 3)
    return _padded(rows).reshape(*leading, size // 4, 4, -1).swapaxes(3, 4)


def _from_quads(quads: Array, name: str) -> Array:
    *leading, outer, inner, _ = quads.shape
    if name == "keys":
        return quads.swapaxes(2, 3).reshape(*leading, inner, -1)
    return quads.swapaxes(3, 4).reshape(*leading, 4 * outer, -1)
