"""One sequence in a manager."""

import weakref
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from edgeattn.cache.keep import keep, kept_tokens
from edgeattn.cache.state import CacheState, SequenceState
from edgeattn.op import Array, checks
from edgeattn.plugin import ageing, records


class KVCache:
    """Made by `CacheManager.new`. Its pages are free again once it is closed, or no longer referenced."""

    def __init__(self, state: CacheState, sequence: SequenceState) -> None:
        self._state = state
        self._key = state.add(sequence)
        weakref.finalize(self, state.dropped.append, self._key).atexit = False

    def __len__(self) -> int:
        return self._state.sequence(self._key).length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return (
            f"<KVCache of {len(self)} tokens>" if self._key in self._state.sequences else "<closed KVCache>"
        )

    def read(self, layer: int, start: int = 0) -> tuple[Array, Array]:
        """Keys (after RoPE) and values from `start` on, float32 (tokens, kv_heads, dim), within a window."""
        with self._state.lock:
            where = self._state.layer(layer)
            table, group = (
                self._state.sequence(self._key).tables[where.group],
                self._state.groups[where.group],
            )
            start = checks.count("start", start, least=0, most=table.length)
            first = max(group.first_kept(table.length), table.first, start)
            page, slot = divmod(first - table.start, self._state.page_size)
            k, v = records.decode(ageing.read(group.pool, group.layout, where.number, table.pages[page:]))
        tokens = slice(slot, slot + table.length - first)
        factors = table.smoothing.factors.get(where.number)
        return k[tokens] if factors is None else k[tokens] * factors, v[tokens]

    def read_state(self, index: int) -> Array:
        """One of its recurrent states, as it is after its last token."""
        state = self._state
        with state.lock:
            return state.slots.read(state.state_index(index), state.sequence(self._key).slot)

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens."""
        state = self._state
        with state.change():
            sequence = state.sequence(self._key)
            length = checks.count("the length to truncate to", length, least=0, most=sequence.length)
            state.commit({self._key: state.truncated(sequence, length)})

    def keep(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Keep these (start, length) ranges and close the gaps. The manager's RoPE moves with the keys."""
        state = self._state
        with state.change():
            sequence = state.sequence(self._key)
            state.commit({self._key: keep(state, sequence, kept_tokens(ranges, sequence.length))})

    def save(self, path: str | PathLike[str], *, notes: Mapping[str, Any] | None = None) -> None:
        """Write a file for `CacheManager.load`, on any backend. `notes` is JSON to keep in its header."""
        from edgeattn.cache import file

        with self._state.lock:
            file.save(self._state, self._state.sequence(self._key), path, notes)

    def fork(self) -> "KVCache":
        """Another sequence with the same tokens. They share pages until one writes where the other reads."""
        with self._state.lock:
            return KVCache(self._state, self._state.sequence(self._key))

    def close(self) -> None:
        with self._state.lock:
            self._state.sequences.pop(self._key, None)

    def __enter__(self) -> "KVCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
