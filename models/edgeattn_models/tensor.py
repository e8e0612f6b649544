"""A tensor that is read only when its rows are asked for, and changes to one that keep it so."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    rows: Callable[[], Iterator[Floats]]
    """All rows in order, a few at a time. A vector's rows are its values."""

    def map(self, change: Callable[[Floats], Floats]) -> "Tensor":
        return replace(self, rows=lambda: map(change, self.rows()))

    def scale_columns(self, factors: Callable[[], Floats]) -> "Tensor":
        return self.map(lambda rows: rows * factors())

    def divide_rows(self, divisors: Callable[[], Floats]) -> "Tensor":
        def rows() -> Iterator[Floats]:
            left = divisors()
            for some in self.rows():
                yield (some.T / left[: len(some)]).T
                left = left[len(some) :]

        return replace(self, rows=rows)

    def widen(self, axis: int, run: int, wider: int) -> "Tensor":
        """Pad each `run` of entries along `axis` with zeros. This alone holds the whole tensor."""
        before, runs, after = self.shape[:axis], self.shape[axis] // run, self.shape[axis + 1 :]
        shape = (*before, runs * wider, *after)

        def rows() -> Iterator[Floats]:
            whole = np.concatenate([*self.rows()]).reshape(*before, runs, run, *after)
            padding = [(0, wider - run if n == axis + 1 else 0) for n in range(whole.ndim)]
            yield np.pad(whole, padding).reshape(shape)

        return Tensor(self.name, shape, rows)


def stack(name: str, parts: Sequence[Tensor]) -> Tensor:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Tensor(name, shape, lambda: (rows for part in parts for rows in part.rows()))
