"""The kernels' page layout, which `kernels/cpu.h` draws, to and from `PageLayout.record`."""

import numpy as np

from edgeattn.op import Array
from edgeattn.op.rounding import round_up
from edgeattn.plugin import PageLayout
from edgeattn_cpu import library

_PANEL = 16
_TOKEN_FLOATS = ("key_scales", "key_weights", "value_scales")


class SlabFormat:
    def __init__(self, layout: PageLayout, isa: library.Isa) -> None:
        self._layout = layout
        self._int8 = layout.kv == "int8"
        self._depth = isa.depth if self._int8 else 1
        self._biases = {"keys": isa.key_bias, "values": isa.value_bias}

        tokens, depth = layout.page_size, self._depth
        dim, value_dim = (round_up(each, _PANEL) for each in (layout.head_dim, layout.value_dim))
        fields: list[tuple[str, str, tuple[int, ...]]] = [
            ("keys", layout.kv, (tokens // _PANEL, dim // depth, _PANEL, depth)),
            ("values", layout.kv, (value_dim // _PANEL, tokens // depth, _PANEL, depth)),
        ]
        values_at, floats_at = np.dtype(fields[:1]).itemsize, np.dtype(fields).itemsize
        if self._int8:
            fields += [(name, "float32", (tokens,)) for name in _TOKEN_FLOATS]
            fields += [("key_offset", "float32", (dim,))]
        self.dtype = np.dtype(fields)
        self.struct = library.Slab(
            library.ELEMENT_TYPES.index(layout.kv), tokens, values_at, floats_at, self.dtype.itemsize
        )

    def to_records(self, slabs: Array) -> Array:
        records = np.empty(slabs.shape, self._layout.record)
        records["keys"] = self._from_panels(slabs, "keys")[..., : self._layout.head_dim]
        records["values"] = self._from_panels(slabs, "values").swapaxes(-1, -2)[..., : self._layout.value_dim]
        if self._int8:
            records["key_offset"] = slabs["key_offset"][..., : self._layout.head_dim]
            for name in _TOKEN_FLOATS:
                records[name] = slabs[name]
        return records

    def from_records(self, records: Array) -> Array:
        slabs = np.zeros(records.shape, self.dtype)
        self._to_panels(slabs, "keys", records["keys"])
        self._to_panels(slabs, "values", records["values"].swapaxes(-1, -2))
        if self._int8:
            slabs["key_offset"][..., : self._layout.head_dim] = records["key_offset"]
            for name in _TOKEN_FLOATS:
                slabs[name] = records[name]
        return slabs

    def _from_panels(self, slabs: Array, name: str) -> Array:
        """(..., panels, groups, 16, depth) -> (..., columns, all the depth)."""
        *outer, panels, groups, _, depth = slabs[name].shape
        cells = np.ascontiguousarray(self._cells(slabs[name])[..., 0].swapaxes(-1, -2))
        return self._flip_bias(cells.view(self._layout.kv), name).reshape(
            *outer, panels * _PANEL, groups * depth
        )

    def _to_panels(self, slabs: Array, name: str, matrix: Array) -> None:
        *outer, panels, groups, _, depth = slabs[name].shape
        shape = (*outer, panels * _PANEL, groups * depth)
        if matrix.shape != shape or matrix.strides[-1] != matrix.itemsize:
            matrix, given = np.zeros(shape, self._layout.kv), matrix
            matrix[..., : given.shape[-2], : given.shape[-1]] = given
        cells = self._cells(self._flip_bias(matrix, name)).reshape(*outer, panels, _PANEL, groups)
        self._cells(slabs[name])[..., 0] = cells.swapaxes(-1, -2)

    def _cells(self, x: Array) -> Array:
        """Each `depth` elements as one, which NumPy moves several times as fast."""
        return x.view(f"u{x.itemsize * self._depth}")

    def _flip_bias(self, x: Array, name: str) -> Array:
        """Adding 128 to a byte and taking it away are the same flip of its top bit."""
        return x ^ np.int8(-128) if self._int8 and self._biases[name] else x
