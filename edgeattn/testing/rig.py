"""What a case works with: seeded inputs, guarded memory, and the public API bound to one backend."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from edgeattn.cache import RuntimeManager
from edgeattn.errors import OutOfMemory
from edgeattn.functional import attention, paged_attention
from edgeattn.op import KV, Array, reference
from edgeattn.plugin.choice import choose
from edgeattn.testing import compare, expected
from edgeattn.testing.allocators import FailingAllocator, Guarded
from edgeattn.testing.compare import Failure, require

T = TypeVar("T")


class Rig:
    """On leaving its `with` block: guards are intact, inputs unchanged, nothing leaked, and a kernel ran."""

    def __init__(
        self, backend: str, kv: KV, *, seed: int = 0, stream: int = 0, threads: int | None = None
    ) -> None:
        self.choice = choose(backend, threads, [])
        self.kv, self.limit = kv, reference.LIMITS[kv]
        self.threads = threads
        self.seed = seed
        self.rng = np.random.default_rng([seed, stream])
        self.allocator = FailingAllocator()
        self.closing = ExitStack()
        self._inputs: list[tuple[Guarded, bytes]] = []
        self._dispatches = self.dispatches

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.closing.close()
        if error is not None and not isinstance(error, Failure):
            return
        # Before a mismatch too, since a stray write explains it.
        self.allocator.verify(leaks=error is None)
        for memory, original in self._inputs:
            require(not (damage := memory.damage()), f"the guard of an input shows {damage}")
            require(memory.data.tobytes() == original, "a read-only input was written to")
        if error is None and self._dispatches is not None:
            require(self.dispatches != self._dispatches, "the backend's count of dispatches did not rise")

    @property
    def dispatches(self) -> int | None:
        """A backend may count its kernel launches, to show that no case passes on a fallback."""
        return getattr(self.choice.backend, "dispatches", None)

    @property
    def where(self) -> dict[str, Any]:
        return {
            "backend": self.choice.name,
            "kv": self.kv,
            "threads": self.threads,
            "allocator": self.allocator,
        }

    def normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape, np.float32)

    def qkv(
        self,
        queries: int,
        keys: int,
        *,
        batch: int = 1,
        heads: int = 4,
        kv_heads: int = 2,
        dim: int = 32,
        value_dim: int | None = None,
    ) -> tuple[Array, Array, Array]:
        return (
            self.normal(batch, heads, queries, dim),
            self.normal(batch, kv_heads, keys, dim),
            self.normal(batch, kv_heads, keys, value_dim or dim),
        )

    def options(self, names: str | None, heads: int = 4) -> dict[str, Any]:
        """Values for options such as "window+sinks", each large enough that ignoring it shows."""
        values = {
            "causal": True,
            "scale": 0.11,
            "window": 37,
            "softcap": 1.5,
            "alibi": (2 ** -np.linspace(3, 8, heads)).astype(np.float32),
            "sinks": np.linspace(5, -1, heads, dtype=np.float32),
            "output_scale": 0.4,
        }
        chosen = list(values) if names == "all" else names.split("+") if names else []
        return {name: values[name] for name in chosen} | ({"causal": True} if "window" in chosen else {})

    def guarded(self, x: T) -> T:
        """A read-only copy of an array, between guards of NaN. A read-only one stays as it is."""
        if not isinstance(x, np.ndarray) or not x.flags.writeable:
            return x
        memory = Guarded(x.nbytes)
        copy = memory.data.view(x.dtype).reshape(x.shape)
        copy[...] = x
        copy.flags.writeable = False
        self._inputs.append((memory, memory.data.tobytes()))
        return copy  # type: ignore[return-value]

    def call(self, function: Callable[..., Array], *arguments: Any, **options: Any) -> Array:
        guarded = {name: self.guarded(value) for name, value in options.items()}
        return function(*map(self.guarded, arguments), **guarded)

    def attention(self, q: Any, k: Any, v: Any, **options: Any) -> Array:
        return self.call(attention, q, k, v, **options, **self.where)

    def paged_attention(self, q: Array, keys: Array, values: Array, **options: Any) -> Array:
        """The result as (sequences, heads, most queries, dim)."""
        out = self.call(paged_attention, q, keys, values, **options, **self.where)
        return compare.by_sequence(out, options["query_lens"])

    def manager(self, **options: Any) -> RuntimeManager:
        return self.closing.enter_context(RuntimeManager(**self.where | options))

    def expect(self, result: Array, right: Array, what: str = "the result") -> None:
        compare.close(result, right, self.limit, what=what)

    def check_attention(self, q: Array, k: Array, v: Array, **options: Any) -> Array:
        out = self.attention(q, k, v, **options)
        self.expect(out, expected.dense(q, k, v, **options))
        return out

    def refuses(self, kind: type[Exception], words: Sequence[str], action: Callable[[], object]) -> None:
        """`action` raises, with all of `words` in the message, before any kernel runs."""
        before = self.dispatches
        try:
            action()
        except kind as error:
            require(all(word in str(error) for word in words), f"the error {str(error)!r} lacks {words}")
            require(self.dispatches == before, f"a kernel ran before the error {str(error)!r}")
        else:
            raise Failure(f"no {kind.__name__} was raised about {', '.join(words)}")

    def each_allocation_failing(self, action: Callable[[], T], after_fault: Callable[[], None]) -> T:
        """Run `action` with its first allocation failing, then its second, until it gets through."""
        for granted in itertools.count():
            faults = self.allocator.faults
            try:
                with self.allocator.failing(after=granted):
                    return action()
            except OutOfMemory:
                if self.allocator.faults == faults:
                    raise
            after_fault()
        raise AssertionError("unreachable")
