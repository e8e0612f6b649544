"""The stand-in session's `present` outputs: handles to keys and values that stay in the cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from edgeattn.cache import CacheManager, KVCache
from edgeattn.op import Array
from edgeattn.program.manifest import Attention


class BufferCopy:
    """One row of past buffers as they were fed. It reads as a KVCache does."""

    def __init__(self, layers: Mapping[int, Sequence[Array]]) -> None:
        """For each layer its keys and its values, (kv_heads, slots, dim)."""
        self._layers = {at: [x.transpose(1, 0, 2).copy() for x in pair] for at, pair in layers.items()}
        self._slots = max(len(keys) for keys, _ in self._layers.values())

    def __len__(self) -> int:
        return self._slots

    def read(self, layer: int) -> Sequence[Array]:
        return self._layers[layer]


Stale: TypeAlias = tuple[KVCache | BufferCopy, ...]
"""What a row of a buffer held before, oldest first. It shows in the slots that the row does not use."""


@dataclass(frozen=True)
class BatchCaches:
    """A batch's keys and values in every layer. Nothing changes its caches: a step works on forks."""

    manager: CacheManager
    rows: tuple[KVCache, ...]
    length: int
    """Of the arrays that it stands for. A row that has more is cut there, and one with less ends in zeros."""
    stale: tuple[Stale, ...]
    """For each row, what takes the place of those zeros."""

    def picked(self, rows: Array, length: int) -> "BatchCaches":
        caches, stale = tuple(self.rows[at] for at in rows), tuple(self.stale[at] for at in rows)
        return BatchCaches(self.manager, caches, length, stale)


def first_held(tokens: int, capacity: int, window: int) -> int:
    """The first token in a buffer that evicts as onnxruntime's does: all that it can, whenever it is full."""
    evicted_at_once = capacity - window + 1
    return max(-((capacity - tokens) // evicted_at_once) * evicted_at_once, 0)


class Present(NDArrayOperatorsMixin):
    """One layer's keys or values, (batch, kv_heads, tokens, dim). Whatever is not here reads it as an array.

    It never changes. Picking rows of the batch, or the first tokens, gives another handle.
    """

    __slots__ = ("attention", "capacity", "snapshot", "which")
    ndim = 4

    def __init__(self, snapshot: BatchCaches, attention: Attention, which: int, capacity: int = 0) -> None:
        """`which` is 0 for keys and 1 for values. `capacity` is that of a buffer that evicts."""
        self.snapshot, self.attention, self.which, self.capacity = snapshot, attention, which, capacity

    @property
    def shape(self) -> tuple[int, int, int, int]:
        dim = self.attention.value_dim if self.which else self.attention.head_dim
        return len(self.snapshot.rows), self.attention.kv_heads, self.capacity or self.snapshot.length, dim

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.attention.dtype)

    def __len__(self) -> int:
        return len(self.snapshot.rows)

    def __repr__(self) -> str:
        return f"<edgeattn present {('keys', 'values')[self.which]}, {self.dtype} {self.shape}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a present lies in the cache's pages, so an array of it is always a copy")
        result = np.zeros(self.shape, self.dtype)
        for out, row, stale in zip(result, self.snapshot.rows, self.snapshot.stale, strict=True):
            for cache in (*stale, row):
                tokens = cache.read(self.attention.layer)[self.which][: self.snapshot.length]
                if self.capacity:
                    tokens = tokens[first_held(len(tokens), self.capacity, self.attention.window or 1) :]
                out[:, : len(tokens)] = tokens.transpose(1, 0, 2)
        return result if dtype is None else result.astype(dtype, copy=False)

    def __getitem__(self, index: Any) -> Any:
        match _one_for_each_axis(index):
            case [rows, heads, slice(start=None | 0, step=None | 1) as tokens, dim] if _all(heads, dim):
                cut = len(range(self.shape[2])[tokens])
                whole = cut == self.shape[2]
                if (whole or not self.capacity) and (picked := np.arange(len(self))[rows]).ndim == 1:
                    snapshot = self.snapshot.picked(picked, self.snapshot.length if whole else cut)
                    return Present(snapshot, self.attention, self.which, self.capacity)
        return np.asarray(self)[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a present is read-only: change np.array(present), and feed that")

    def __iter__(self) -> Iterator[Array]:
        return iter(np.asarray(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        results = options.pop("out", ())  # `present *= 2` makes a new array, as `+=` does to a tuple
        if results and not any(isinstance(each, Present) for each in results):
            options["out"] = results
        arrays = (np.asarray(each) if isinstance(each, Present) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __deepcopy__(self, memo: object) -> "Present":
        return self

    def __copy__(self) -> "Present":
        return self

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()


def _one_for_each_axis(index: Any) -> list[Any]:
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:at], parts[at + 1 :]
    return [*before, *[slice(None)] * (4 - len(before) - len(after)), *after]


def _all(*parts: Any) -> bool:
    return all(isinstance(part, slice) and part == slice(None) for part in parts)
