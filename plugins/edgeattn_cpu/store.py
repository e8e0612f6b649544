"""Pages in host memory, in chunks that never move."""

from array import array
from collections.abc import Callable

import numpy as np

from edgeattn.op import Array
from edgeattn.plugin import Allocator, PageLayout, native
from edgeattn.plugin.memory import Chunks
from edgeattn_cpu.slab import SlabFormat


class SlabStore:
    """A PageStore. Each page is [layer][kv head] slabs."""

    def __init__(
        self, layout: PageLayout, slabs: SlabFormat, allocator: Allocator, resizing: Callable[[bool], None]
    ) -> None:
        """`resizing` is called before `addresses` changes, and is told whether they will grow."""
        self._layout, self.format, self._resizing = layout, slabs, resizing
        self.page_nbytes = layout.layers * layout.kv_heads * slabs.dtype.itemsize
        self._chunks = Chunks(allocator, self.page_nbytes * layout.chunk_pages)
        self.addresses = array("Q")
        """Of each page."""

    def resize(self, pages: int) -> None:
        chunk_pages = self._layout.chunk_pages
        self._resizing(pages > len(self.addresses))
        del self.addresses[pages:]
        self._chunks.resize(pages // chunk_pages)
        for page in range(len(self.addresses), pages):
            chunk, index = divmod(page, chunk_pages)
            self.addresses.append(native.address(self._chunks[chunk].data) + index * self.page_nbytes)

    def read(self, layer: int, pages: Array) -> Array:
        slabs = np.empty((len(pages), self._layout.kv_heads), self.format.dtype)
        for slab, page in zip(slabs.view(np.uint8), pages.tolist(), strict=True):
            slab[:] = self._layers_of(page, layer, 1)
        return self.format.to_records(slabs)

    def write(self, layer: int, pages: Array, records: Array) -> None:
        for slab, page in zip(self.format.from_records(records).view(np.uint8), pages.tolist(), strict=True):
            self._layers_of(page, layer, 1)[:] = slab

    def copy(self, source: int, target: int) -> None:
        layers = self._layout.layers
        self._layers_of(target, 0, layers)[:] = self._layers_of(source, 0, layers)

    def _layers_of(self, page: int, first: int, count: int) -> Array:
        """Their bytes, for all kv heads."""
        chunk, index = divmod(page, self._layout.chunk_pages)
        size = self.page_nbytes // self._layout.layers
        start = index * self.page_nbytes + first * size
        return self._chunks[chunk].data[start : start + count * size]
