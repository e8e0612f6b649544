"""What a decoder's program is fed at each step, as plain data: indices to gather by, and RoPE's angles.

They have the names of the outputs of the program's host graph, and stand in for it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op.spec import MAX_DIM, Array
from edgeattn.program.weights import Files, TensorRef

_BLOCK = 32  # positions whose angles are computed together
_BLOCKS_KEPT = 64  # each sequence of a batch needs one
_MOST_FEEDS = 256
_LARGEST = 2**31  # of an offset, a frequency or a scale

Span: TypeAlias = tuple[int, int, bool]
"""A sequence's part in a step: its first position, its tokens, and whether it is beyond the RoPE switch."""


@dataclass(frozen=True)
class Indices:
    """int64: each token's id, each token's position, or the rows whose logits are wanted.

    It is divided by `divisor` and rounded down, and `offset` is added.
    """

    source: Literal["ids", "positions", "rows"]
    offset: int = 0
    divisor: int = 1


@dataclass(frozen=True)
class Wave:
    """scale * function(position * frequency), with a column for each frequency."""

    function: Literal["cos", "sin"]
    frequencies: tuple[float, ...]
    scale: float = 1.0
    rounds: bool = True
    """Whether the angle is rounded to float32 first, as it is in transformers."""
    op: Literal["wave"] = "wave"

    def at(self, positions: Array) -> Array:
        """float64 (positions, pairs)."""
        angles = np.multiply.outer(positions, self.frequencies, dtype=np.float64)
        if self.rounds:
            angles = angles.astype(np.float32).astype(np.float64)
        return np.asarray(self.scale * (np.cos(angles) if self.function == "cos" else np.sin(angles)))


@dataclass(frozen=True)
class Table:
    """A row for each position, which starts with its `pairs` numbers."""

    cells: TensorRef
    pairs: int
    op: Literal["table"] = "table"


@dataclass(frozen=True)
class Feeds:
    indices: dict[str, Indices]
    angles: dict[str, Wave | Table] = field(default_factory=dict)
    beyond: dict[str, Wave | Table] = field(default_factory=dict)
    """Those of `angles` that differ for a sequence beyond the RoPE switch."""


class Feeder:
    """Computes `feeds`, and keeps no file open. Raises BadInput if they contradict themselves."""

    def __init__(self, feeds: Feeds, files: Files) -> None:
        check_feeds(feeds, files)
        self._indices = [(name, x.source, x.offset, x.divisor) for name, x in feeds.indices.items()]
        self._needs_positions = any(each.source == "positions" for each in feeds.indices.values())
        self._names = tuple(feeds.angles)
        sides = [[side[name] for name in self._names] for side in (feeds.angles, feeds.angles | feeds.beyond)]
        tables = {each: files.read(each.cells)[:, : each.pairs] for each in _tables(feeds)}
        self._ends = [min((len(tables[x]) for x in side if x in tables), default=_LARGEST) for side in sides]

        def block(number: int, beyond: bool) -> list[Array]:
            """Always the same positions together, since a vectorised cosine may depend on its lane."""
            first, end = number * _BLOCK, (number + 1) * _BLOCK
            return [
                _block_of(x.at(np.arange(first, end)) if isinstance(x, Wave) else tables[x][first:end])
                for x in sides[beyond]
            ]

        self._block: Callable[[int, bool], list[Array]] = functools.lru_cache(_BLOCKS_KEPT)(block)

    def __call__(self, ids: Array, spans: Sequence[Span], rows: Array) -> dict[str, Array]:
        """Indices are int64 (n,), and angles contiguous float32 (tokens, pairs). None may be written to."""
        first, count, beyond = spans[0]
        start = first % _BLOCK
        if len(spans) == 1 and start + count <= _BLOCK and first + count <= self._ends[beyond]:
            fed = {}
            for name, block in zip(self._names, self._block(first // _BLOCK, beyond)):  # noqa: B905  (slow)
                fed[name] = block[start : start + count]
        else:
            pieces = zip(*(piece for span in spans for piece in self._pieces(*span)), strict=True)
            fed = dict(zip(self._names, map(np.concatenate, pieces), strict=True))
        sources = {"ids": ids, "rows": rows}
        if self._needs_positions:
            sources["positions"] = np.concatenate([np.arange(at, at + size) for at, size, _ in spans])
        for name, source, offset, divisor in self._indices:
            fed[name] = sources[source] // divisor + offset if offset or divisor > 1 else sources[source]
        return fed

    def _pieces(self, first: int, count: int, beyond: bool) -> Iterator[list[Array]]:
        if (end := first + count) > self._ends[beyond]:
            raise BadInput(
                f"the model has angles for {self._ends[beyond]} tokens, not {end}: shorten the text"
            )
        for start in range(first - first % _BLOCK, end, _BLOCK):
            yield [each[max(first - start, 0) : end - start] for each in self._block(start // _BLOCK, beyond)]


def _block_of(angles: Array) -> Array:
    """Left writeable, since the address of a read-only array takes several times as long to find."""
    return angles.astype(np.float32, order="C")


def _tables(feeds: Feeds) -> set[Table]:
    return {each for each in (*feeds.angles.values(), *feeds.beyond.values()) if isinstance(each, Table)}


def _pairs(angles: Wave | Table) -> int:
    """0 if they make no sense."""
    if isinstance(angles, Table):
        shape = angles.cells.shape
        fits = len(shape) == 2 and shape[0] > 0 and angles.pairs <= shape[1]
        return angles.pairs if fits and angles.cells.dtype != "uint8" else 0
    finite = all(abs(each) <= _LARGEST for each in (angles.scale, *angles.frequencies))
    return len(angles.frequencies) if finite else 0


def check_feeds(feeds: Feeds, files: Files) -> None:
    """Raises BadInput if they contradict themselves. Each side of the switch may read a table once."""
    tables = [each.cells for each in _tables(feeds)]
    pairs = {name: _pairs(each) for name, each in feeds.angles.items()}
    right = len(feeds.indices) + len(pairs) <= _MOST_FEEDS and not feeds.indices.keys() & pairs.keys()
    right &= all(abs(x.offset) <= _LARGEST and 0 < x.divisor <= _LARGEST for x in feeds.indices.values())
    right &= all(0 < count <= MAX_DIM // 2 for count in pairs.values())
    right &= all(_pairs(each) == pairs.get(name) for name, each in feeds.beyond.items())
    if not right or sum(x.nbytes for x in tables) > 2 * sum(map(files.size, {x.file for x in tables})):
        raise BadInput("the model's feeds contradict themselves: prepare the model again")
