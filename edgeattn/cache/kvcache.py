"""One sequence in a manager."""

import weakref

from edgeattn.cache.store import Store, Tables
from edgeattn.errors import BadInput
from edgeattn.op import Array, checks
from edgeattn.plugin import records


class KVCache:
    """Made by `CacheManager.new`. Its pages are free again once it is closed, or no longer referenced."""

    def __init__(self, store: Store, tables: Tables) -> None:
        self._store = store
        self._key = store.add(tables)
        self._forget = weakref.finalize(self, store.sequences.pop, self._key, None)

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
            table = self._store.tables(self._key)[where.shelf]
            k, v = records.decode(self._store.shelves[where.shelf].pool.read(where.number, table.pages))
        held = table.length - table.start
        tokens = slice(max(held - (where.window or held), 0), held)
        return k[tokens], v[tokens]

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens."""
        store = self._store
        with store.change():
            length = checks.count("the length to truncate to", length, least=0, most=len(self))
            pairs = list(zip(store.shelves, store.tables(self._key), strict=True))
            for shelf, table in pairs:
                if not shelf.reaches(table, length):
                    raise BadInput(
                        f"cannot go back to {length} tokens: the layers with a window of {shelf.window} have "
                        f"dropped all before token {table.start}. Truncate to 0 and feed the tokens again"
                    )
            store.commit({self._key: tuple(shelf.truncated(table, length) for shelf, table in pairs)})

    def fork(self) -> "KVCache":
        """Another sequence with the same tokens. They share pages until one writes where the other reads."""
        with self._store.lock:
            return KVCache(self._store, self._store.tables(self._key))

    def close(self) -> None:
        with self._store.lock:
            self._forget()

    def __enter__(self) -> "KVCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
