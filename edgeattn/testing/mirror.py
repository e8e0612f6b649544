"""A cache manager beside plain arrays of what its sequences should hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeattn.cache import KVCache
from edgeattn.op import STORAGE, Array, Rope
from edgeattn.plugin.plan import FIRST_TOKENS, LATEST_TOKENS
from edgeattn.testing import compare, expected
from edgeattn.testing.compare import require
from edgeattn.testing.rig import Rig

STORED_AXES = ("token", "head", "channel")
AGED_LIMIT = 0.13  # on what an int4 cache holds: 4 bits round normally distributed values by a tenth


@dataclass(frozen=True)
class Tokens:
    """Each (layers, tokens, heads, dim), before RoPE."""

    q: Array
    k: Array
    v: Array

    def __len__(self) -> int:
        return len(self.q[0])

    def __getitem__(self, index: slice | Array) -> "Tokens":
        return Tokens(self.q[:, index], self.k[:, index], self.v[:, index])

    def __add__(self, other: "Tokens") -> "Tokens":
        pairs = ((self.q, other.q), (self.k, other.k), (self.v, other.v))
        return Tokens(*(np.concatenate(pair, axis=1) for pair in pairs))


@dataclass
class Tracked:
    cache: KVCache
    tokens: Tokens
    longest: int = 0
    """The most tokens that it had before it was edited."""
    held: Sequence[Array] = ()
    """What it held before its last step, if some of that may have aged."""

    def truncate(self, length: int) -> None:
        self.cache.truncate(length)
        self.longest = max(self.longest, len(self.tokens))
        self.tokens = self.tokens[:length]

    def keep(self, *ranges: tuple[int, int]) -> None:
        self.cache.keep(ranges)
        self.longest = max(self.longest, len(self.tokens))
        self.tokens = self.tokens[np.concatenate([np.arange(start, start + n) for start, n in ranges])]

    def fork(self) -> "Tracked":
        return Tracked(self.cache.fork(), self.tokens, self.longest)


class Mirror:
    def __init__(
        self,
        rig: Rig,
        *,
        heads: int = 4,
        kv_heads: int = 2,
        dim: int = 32,
        value_dim: int | None = None,
        windows: Sequence[int | None] = (None,),
        rope: Rope | None = None,
        **options: Any,
    ) -> None:
        """There is a layer for each of `windows`."""
        self._rig, self._windows, self._rope = rig, windows, rope
        self._shapes = ((heads, dim), (kv_heads, dim), (kv_heads, value_dim or dim))
        sizes = {"layers": len(windows), "kv_heads": kv_heads, "head_dim": dim, "value_dim": value_dim}
        self.manager = rig.manager(**sizes, windows=windows, rope=rope, **options)

    def draw(self, count: int) -> Tokens:
        return Tokens(*(self._rig.normal(len(self._windows), count, *shape) for shape in self._shapes))

    def new(self) -> Tracked:
        return Tracked(self.manager.new(), self.draw(0))

    def filled(self, *steps: int | Tokens, **options: Any) -> Tracked:
        """A new sequence, after these steps."""
        sequence = self.new()
        for tokens in steps:
            self.step((sequence, tokens), **options)
        return sequence

    def step(self, *parts: tuple[Tracked, int | Tokens], **options: Any) -> Array:
        """`feed`, with every layer's result held to the reference."""
        drawn = [(sequence, self.draw(new) if isinstance(new, int) else new) for sequence, new in parts]
        out = self.feed(*drawn, **options)
        for layer, result in enumerate(out):
            right = self.right(layer, [(sequence, len(new)) for sequence, new in drawn], **options)
            self._rig.expect(result, right, f"layer {layer} at {len(parts[0][0].tokens)} tokens")
        return out

    def feed(self, *parts: tuple[Tracked, Tokens], **options: Any) -> Array:
        """One step -> (layers, sequences, heads, most queries, dim)."""
        counts = [len(new) for _, new in parts]
        joined = sum((new for _, new in parts[1:]), parts[0][1])
        for sequence, _ in parts:
            self.note_aged(sequence)
        with self.manager.step([(sequence.cache, len(new)) for sequence, new in parts]) as step:
            out = [
                compare.by_sequence(self._rig.call(step.attend, layer, *qkv, **options), counts)
                for layer, qkv in enumerate(zip(joined.q, joined.k, joined.v, strict=True))
            ]
        for sequence, new in parts:
            sequence.tokens += new
        return np.stack(out)

    def note_aged(self, sequence: Tracked) -> None:
        """Before a step. Held to what aged pages hold, its result must be as exact as any other."""
        sequence.held = self.stored(sequence) if self._may_have_aged(sequence) else ()

    def right(self, layer: int, parts: Sequence[tuple[Tracked, int]], **options: Any) -> Array:
        """What the last tokens of these sequences should have given."""
        sequences = []
        for sequence, count in parts:
            tokens, past = sequence.tokens, len(sequence.tokens) - count
            q = expected.rotated(tokens.q[layer, past:], self._rope, past)
            k, v = expected.rotated(tokens.k[layer], self._rope, 0), tokens.v[layer].copy()
            for x, held in zip((k, v), sequence.held[2 * layer : 2 * layer + 2], strict=False):
                x[past - len(held) : past] = held
            sequences.append((q, k, v))
        return expected.ragged(sequences, **{"causal": True, "window": self._windows[layer], **options})

    def verify(self, sequence: Tracked) -> None:
        """The cache reads back as its tokens."""
        length, tokens = len(sequence.cache), sequence.tokens
        require(length == len(tokens), f"the cache holds {length} tokens, not {len(tokens)}")
        limit = AGED_LIMIT if self._may_have_aged(sequence) else self._rig.limit
        for layer, window in enumerate(self._windows):
            right = (expected.rotated(tokens.k[layer], self._rope, 0), tokens.v[layer].astype(np.float64))
            for name, held, all_of in zip(("keys", "values"), sequence.cache.read(layer), right, strict=True):
                kept = all_of[-window:] if window else all_of
                what = f"what layer {layer} holds of the {name}"
                compare.close(held, kept, limit, axes=STORED_AXES, what=what)

    def stored(self, sequence: Tracked) -> list[Array]:
        return [x for layer in range(len(self._windows)) for x in sequence.cache.read(layer)]

    def still_holds(self, sequence: Tracked, stored: Sequence[Array], what: str) -> None:
        for now, before in zip(self.stored(sequence), stored, strict=True):
            compare.identical(now, before, what, axes=STORED_AXES)

    def _may_have_aged(self, sequence: Tracked) -> bool:
        longest = max(sequence.longest, len(sequence.tokens))
        return STORAGE[self._rig.kv].ages and longest > FIRST_TOKENS + LATEST_TOKENS
