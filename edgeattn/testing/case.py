"""One case of the kit, and the decorator that states cases."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import SkipTest

import numpy as np

from edgeattn.errors import Unsupported
from edgeattn.op import KV, KV_TYPES
from edgeattn.testing.compare import Failure
from edgeattn.testing.rig import Rig


class Declined(SkipTest):
    """The backend says that it cannot compute this. pytest and unittest report a skip."""


class Skipped(SkipTest):
    """The case does not apply to the backend, or needs a package that is not installed."""


@dataclass(frozen=True)
class Case:
    name: str
    """feature/what-its-sizes/kv."""
    feature: str
    kv: KV
    quick: bool
    """Part of the sample for slow devices."""
    _body: Callable[..., None] = field(repr=False)
    _arguments: tuple[Any, ...] = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def run(self, backend: str, *, seed: int = 0, threads: int | None = None) -> None:
        """Raises Failure, Declined or Skipped, or whatever the backend raises."""
        rig = Rig(backend, self.kv, seed=seed, stream=zlib.crc32(self.name.encode()), threads=threads)
        try:
            with rig, np.errstate(all="ignore"):
                self._body(rig, *self._arguments)
        except Unsupported as error:
            raise Declined(str(error)) from error
        except Failure as error:
            raise Failure(f"{error} (seed {seed})") from error


STATED: list[Case] = []


def case(
    feature: str, variants: Iterable[Any] = ((),), *, quick: int = 1, kv: Sequence[KV] = KV_TYPES
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """State `body(rig, *variant)` for each variant and cache type. The first `quick` variants are quick."""

    def state(body: Callable[..., None]) -> Callable[..., None]:
        for index, variant in enumerate(variants):
            arguments = variant if isinstance(variant, tuple) else (variant,)
            words = "-".join([body.__name__, *(str(each) for each in arguments if each is not None)])
            STATED.extend(
                Case(f"{feature}/{words}/{each}", feature, each, index < quick, body, arguments)
                for each in kv
            )
        return body

    return state


def element_type(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise Skipped("bfloat16 and fp8 need the ml_dtypes package, which is not installed") from None
    return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
