"""One sequence in a manager."""

import weakref
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from edgeattn.cache.keep import keep, kept_tokens
from edgeattn.cache.store import Store, Tables
from edgeattn.op import Array, checks
from edgeattn.plugin import records


class KVCache:
    """Made by `CacheManager.new`. Its pages are free again once it is closed, or no longer referenced."""

    def __init__(self, store: Store, tables: Tables) -> None:
        self._store = store
        self._key = store.add(tables)
        weakref.finalize(self, store.dropped.append, self._key).atexit = False

    def __len__(self) -> int:
        return self._store.tables(self._key)[0].length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return (
            f"<KVCache of {len(self)} tokens>" if self._key in self._store.sequences else "<closed KVCache>"
        )

    def read(self, layer: int) -> tuple[Array, Array]:
        """Keys (after RoPE) and values, float32 (tokens, kv_heads, dim); of a window, just that."""
        with self._store.lock:
            where = self._store.layer(layer)
            table, shelf = self._store.tables(self._key)[where.shelf], self._store.shelves[where.shelf]
            k, v = records.decode(shelf.pool.read(where.number, table.pages))
            first = max(shelf.first_kept(table.length), table.first)
        tokens = slice(first - table.start, table.length - table.start)
        factors = table.smoothing.factors.get(where.number)
        return k[tokens] if factors is None else k[tokens] * factors, v[tokens]

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens."""
        store = self._store
        with store.change():
            tables = store.tables(self._key)
            length = checks.count("the length to truncate to", length, least=0, most=tables[0].length)
            store.commit({self._key: store.truncated(tables, length)})

    def keep(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Keep these (start, length) ranges and close the gaps. The manager's RoPE moves with the keys."""
        store = self._store
        with store.change():
            tables = store.tables(self._key)
            store.commit({self._key: keep(store, tables, kept_tokens(ranges, tables[0].length))})

    def save(self, path: str | PathLike[str], *, notes: Mapping[str, Any] | None = None) -> None:
        """Write a file for `CacheManager.load`, on any backend. `notes` is JSON to keep in its header."""
        from edgeattn.cache import file

        with self._store.lock:
            file.save(self._store, self._store.tables(self._key), path, notes)

    def fork(self) -> "KVCache":
        """Another sequence with the same tokens. They share pages until one writes where the other reads."""
        with self._store.lock:
            return KVCache(self._store, self._store.tables(self._key))

    def close(self) -> None:
        with self._store.lock:
            self._store.sequences.pop(self._key, None)

    def __enter__(self) -> "KVCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
