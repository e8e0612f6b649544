"""The kernels' page layout, which `kernels/cpu.h` draws, to and from `PageLayout.record`."""

import numpy as np

from edgeattn.op import STORAGE, Array
from edgeattn.op.rounding import round_up
from edgeattn.plugin import PageLayout, ageing
from edgeattn.plugin.memory import ALIGNMENT
from edgeattn.plugin.plan import TOKEN_FLOATS
from edgeattn_cpu import library

_PANEL = 16


class SlabFormat:
    def __init__(self, layout: PageLayout, isa: library.Isa) -> None:
        self._layout = layout
        self._element, self._quantized, _ = STORAGE[layout.kv]
        self._depth = isa.depth if self._quantized else 1
        self._biases = {"keys": isa.key_bias, "values": isa.value_bias}
        self._lay_out(layout.record, self._element, self._depth, "float32")

    def _lay_out(self, record: np.dtype[np.void], name: str, group: int, floats: str) -> None:
        """`group` is the depth that one cell of a panel holds."""
        layout, tokens, depth = self._layout, self._layout.page_size, self._depth
        dim, value_dim = (round_up(each, _PANEL) for each in (layout.head_dim, layout.value_dim))
        fields: list[tuple[str, str, tuple[int, ...]]] = [
            ("keys", self._element, (tokens // _PANEL, dim // group, _PANEL, depth)),
            ("values", self._element, (value_dim // _PANEL, tokens // group, _PANEL, depth)),
        ]
        values_at, floats_at = np.dtype(fields[:1]).itemsize, np.dtype(fields).itemsize
        if self._quantized:
            fields += [(each, floats, (tokens,)) for each in TOKEN_FLOATS]
            # Slabs follow each other, and each begins at a cache line.
            total = round_up(3 * tokens + dim, ALIGNMENT // np.dtype(floats).itemsize)
            fields += [("key_offset", floats, (total - 3 * tokens,))]
        self._record, self.dtype = record, np.dtype(fields)
        self.struct = library.Slab(
            library.ELEMENT_TYPES.index(name), tokens, values_at, floats_at, self.dtype.itemsize
        )

    def to_records(self, slabs: Array) -> Array:
        records = np.empty(slabs.shape, self._record)
        records["keys"] = self._to_field(self._from_panels(slabs, "keys")[..., : self._layout.head_dim])
        values = self._from_panels(slabs, "values").swapaxes(-1, -2)
        records["values"] = self._to_field(values[..., : self._layout.value_dim])
        if self._quantized:
            records["key_offset"] = slabs["key_offset"][..., : self._layout.head_dim]
            for name in TOKEN_FLOATS:
                records[name] = slabs[name]
        return records

    def from_records(self, records: Array) -> Array:
        slabs = np.zeros(records.shape, self.dtype)
        self._to_panels(slabs, "keys", self._from_field(records["keys"]))
        self._to_panels(slabs, "values", self._from_field(records["values"]).swapaxes(-1, -2))
        if self._quantized:
            slabs["key_offset"][..., : self._layout.head_dim] = records["key_offset"]
            for name in TOKEN_FLOATS:
                slabs[name] = records[name]
        return slabs

    def _to_field(self, rows: Array) -> Array:
        return rows

    def _from_field(self, field: Array) -> Array:
        return field

    def _from_panels(self, slabs: Array, name: str) -> Array:
        """(..., panels, groups, 16, depth) -> (..., columns, all the depth)."""
        *outer, panels, groups, _, depth = slabs[name].shape
        cells = np.ascontiguousarray(self._cells(slabs[name])[..., 0].swapaxes(-1, -2))
        return self._flip_bias(cells.view(self._element), name).reshape(
            *outer, panels * _PANEL, groups * depth
        )

    def _to_panels(self, slabs: Array, name: str, matrix: Array) -> None:
        *outer, panels, groups, _, depth = slabs[name].shape
        shape = (*outer, panels * _PANEL, groups * depth)
        if matrix.shape != shape or matrix.strides[-1] != matrix.itemsize:
            matrix, given = np.zeros(shape, self._element), matrix
            matrix[..., : given.shape[-2], : given.shape[-1]] = given
        cells = self._cells(self._flip_bias(matrix, name)).reshape(*outer, panels, _PANEL, groups)
        self._cells(slabs[name])[..., 0] = cells.swapaxes(-1, -2)

    def _cells(self, x: Array) -> Array:
        """Each `depth` elements as one, which NumPy moves several times as fast."""
        return x.view(f"u{x.itemsize * self._depth}")

    def _flip_bias(self, x: Array, name: str) -> Array:
        """Adding 128 to a byte and taking it away are the same flip of its top bit."""
        return x ^ np.int8(-128) if self._quantized and self._biases[name] else x


class AgedSlabFormat(SlabFormat):
    """To and from `PageLayout.aged_record`. A byte pairs other codes here than there."""

    def __init__(self, layout: PageLayout, isa: library.Isa) -> None:
        super().__init__(layout, isa)
        self._biases = dict.fromkeys(self._biases, 0)
        self._lay_out(layout.aged_record, "int4", 2 * self._depth, "uint16")

    def _to_field(self, rows: Array) -> Array:
        return ageing.packed(rows)

    def _from_field(self, field: Array) -> Array:
        return ageing.unpacked(field)

    def _from_panels(self, slabs: Array, name: str) -> Array:
        pairs = super()._from_panels(slabs, name).view(np.uint8)
        cells = [self._cells(each) for each in (pairs & 15, pairs >> 4)]
        return np.stack(cells, axis=-1).reshape(*pairs.shape[:-1], 2 * cells[0].shape[-1]).view(np.uint8)

    def _to_panels(self, slabs: Array, name: str, matrix: Array) -> None:
        *outer, panels, groups, _, depth = slabs[name].shape
        codes = np.zeros((*outer, panels * _PANEL, 2 * groups * depth), np.uint8)
        codes[..., : matrix.shape[-2], : matrix.shape[-1]] = matrix
        cells = self._cells(codes)
        super()._to_panels(slabs, name, (cells[..., ::2] | cells[..., 1::2] << 4).view(np.int8))
