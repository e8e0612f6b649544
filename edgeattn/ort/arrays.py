"""Presents as real arrays, for libraries that hand them to torch or bind them to memory.

An array is a copy, which its owner may move, reorder or change. So a past is known by its content: each row's
hash leads to the cache that already holds those tokens. Only a row that is new is copied into the cache.
"""

import weakref
from collections.abc import Sequence

import numpy as np

from edgeattn.cache import KVCache
from edgeattn.errors import desktop_packages
from edgeattn.op import Array


class RowHashes:
    """Of the first `counts[row]` tokens of each row, over the keys and values of every layer."""

    def __init__(self, counts: Sequence[int]) -> None:
        with desktop_packages("giving presents as arrays"):
            from xxhash import xxh3_128

        self._rows = [(xxh3_128(), count) for count in counts]

    def add(self, layer: int, array: Array) -> None:
        """`array` is (batch, kv_heads, slots, dim)."""
        for (state, count), row in zip(self._rows, array, strict=True):
            tokens = row[:, :count]
            state.update(f"{layer} {tokens.shape} {tokens.dtype.char}".encode())
            for run in [tokens] if tokens.flags.c_contiguous else tokens:
                state.update(np.ascontiguousarray(run).view(np.uint8).data)

    def digests(self) -> list[bytes]:
        return [state.digest() for state, _ in self._rows]


class KnownRows:
    """The caches of one manager that arrays were made of. It keeps none of them alive."""

    def __init__(self) -> None:
        self._caches = weakref.WeakValueDictionary[bytes, KVCache]()

    def find(self, hashes: RowHashes) -> list[KVCache | None]:
        return [self._caches.get(digest) for digest in hashes.digests()]

    def note(self, hashes: RowHashes, rows: Sequence[KVCache]) -> None:
        self._caches.update(zip(hashes.digests(), rows, strict=True))


def keep_while(array: Array, rows: Sequence[KVCache]) -> None:
    """The caches last as long as the array does."""
    weakref.finalize(array, len, rows).atexit = False


def fill(present: Array, past: Array | None, new: Sequence[Array], starts: Sequence[int]) -> None:
    """Each row gets `start` tokens of its past, then its `new` ones, which are (tokens, kv_heads, dim).

    A past that is as long as the present is a buffer, whose unused slots stay as they are.
    """
    is_buffer = past is not None and past.shape == present.shape
    if is_buffer:
        present[...] = past  # NumPy skips this if they are the same memory
    for row, (tokens, start) in enumerate(zip(new, starts, strict=True)):
        end = start + len(tokens)
        present[row, :, start:end] = tokens.transpose(1, 0, 2)
        if not is_buffer:
            present[row, :, :start] = 0 if past is None else past[row, :, :start]
            present[row, :, end:] = 0
