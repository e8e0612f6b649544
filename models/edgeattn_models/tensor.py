"""A tensor that is read only when its rows are asked for, and changes to one that keep it so."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float32]

ZERO = -1
"""Among the picks from a tensor, an entry of zeros."""
VALUES_PER_READ = 1 << 17  # stays in the processor's cache while it is quantized


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    rows: Callable[[], Iterator[Floats]]
    """All rows in order, a few at a time. A vector's rows are its values."""

    def map(self, change: Callable[[Floats], Floats]) -> "Tensor":
        return replace(self, rows=lambda: map(change, self.rows()))

    def times(self, factor: float) -> "Tensor":
        return self if factor == 1 else self.map(lambda rows: rows * np.float32(factor))

    def divide_rows(self, divisors: Callable[[], Floats]) -> "Tensor":
        def rows() -> Iterator[Floats]:
            left = divisors()
            for some in self.rows():
                yield (some.T / left[: len(some)]).T
                left = left[len(some) :]

        return replace(self, rows=rows)

    def slice_rows(self, start: int, stop: int) -> "Tensor":
        def rows() -> Iterator[Floats]:
            at = 0
            for some in self.rows():
                if len(part := some[max(start - at, 0) : stop - at]):
                    yield part
                if (at := at + len(some)) >= stop:
                    return

        return Tensor(self.name, (stop - start, *self.shape[1:]), rows)

    def pick_rows(self, run: int, picks: Sequence[int]) -> "Tensor":
        """Of each `run` rows, such as a head's, take those that `picks` numbers."""

        def rows() -> Iterator[Floats]:
            left = np.zeros((0, *self.shape[1:]), np.float32)
            for some in self.rows():
                left = np.concatenate([left, some])
                if whole := len(left) - len(left) % run:
                    yield _pick(left[:whole].T, run, picks).T
                    left = left[whole:]

        shape = (self.shape[0] // run * len(picks), *self.shape[1:])
        return self if [*picks] == [*range(run)] else Tensor(self.name, shape, rows)

    def pick_columns(self, run: int, picks: Sequence[int]) -> "Tensor":
        if [*picks] == [*range(run)]:
            return self
        shape = (self.shape[0], self.shape[1] // run * len(picks))
        return replace(self.map(lambda rows: _pick(rows, run, picks)), shape=shape)


@dataclass(frozen=True)
class Projection:
    """A linear layer's tensors. The weight is (outputs, inputs)."""

    weight: Tensor
    bias: Tensor | None = None

    def outputs(self, change: Callable[[Tensor], Tensor]) -> "Projection":
        """With the same change to the rows of both."""
        return Projection(change(self.weight), self.bias and change(self.bias))

    def slice(self, start: int, stop: int) -> "Projection":
        return self.outputs(lambda tensor: tensor.slice_rows(start, stop))

    def pick(self, run: int, picks: Sequence[int]) -> "Projection":
        return self.outputs(lambda tensor: tensor.pick_rows(run, picks))


def of_array(name: str, values: NDArray[Any]) -> Tensor:
    return Tensor(name, values.shape, lambda: iter([values.astype(np.float32)]))


def stack(name: str, parts: Sequence[Projection]) -> Projection:
    """One projection with the outputs of all."""

    def joined(tensors: Sequence[Tensor]) -> Tensor:
        shape = (sum(each.shape[0] for each in tensors), *tensors[0].shape[1:])
        return Tensor(name, shape, lambda: (rows for each in tensors for rows in each.rows()))

    biases = [part.bias for part in parts if part.bias]
    return Projection(joined([part.weight for part in parts]), joined(biases) if biases else None)


def read_rows(path: Path, offset: int, dtype: DTypeLike, shape: tuple[int, ...]) -> Iterator[Floats]:
    """Read and not mapped, since what is mapped stays resident. Raises ValueError if the file ends early."""
    width = math.prod(shape[1:])
    step = max(1, VALUES_PER_READ // width)
    with path.open("rb") as stream:
        stream.seek(offset)
        for start in range(0, shape[0], step):
            count = min(step, shape[0] - start)
            data = stream.read(count * width * np.dtype(dtype).itemsize)
            yield np.frombuffer(data, dtype).reshape(count, *shape[1:]).astype(np.float32)


def _pick(values: Floats, run: int, picks: Sequence[int]) -> Floats:
    runs = values.reshape(*values.shape[:-1], -1, run)
    return np.where(np.equal(picks, ZERO), np.float32(0), runs[..., picks]).reshape(*values.shape[:-1], -1)
