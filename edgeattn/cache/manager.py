"""The owner of a model's KV memory."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from edgeattn.cache.budget import Budget, checked_allocator, parse_bytes
from edgeattn.cache.group import Smoothing
from edgeattn.cache.kvcache import KVCache
from edgeattn.cache.opening import token_type
from edgeattn.cache.state import CacheState, LayerKind
from edgeattn.cache.step import Request, Step, stepping
from edgeattn.errors import BadInput
from edgeattn.op import MAX_DIM, STORAGE, Rope, checks
from edgeattn.op.rounding import ceil_div
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin import Allocator, PageLayout
from edgeattn.plugin.choice import choose
from edgeattn.plugin.memory import format_bytes
from edgeattn.plugin.plan import PAGE_SIZES

if TYPE_CHECKING:
    from edgeattn.cache.archive import Saved

M = TypeVar("M", bound="CacheManager")
_MOST_STATE = 2**30  # floats


class CacheManager:
    """Pages for any number of sequences, in a pool that grows by `chunk` tokens at a time.

    The sizes, `windows` (tokens) and `rope` (a Rope, or just its theta) are one for all layers, or one per
    layer. `states` has the shape of each recurrent state that a sequence keeps beside its pages.
    `max_tokens` bounds each sequence, and `budget` the bytes of all pages, states and scratch.
    """

    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int | Sequence[int],
        head_dim: int | Sequence[int],
        value_dim: int | Sequence[int] | None = None,
        windows: int | Sequence[int | None] | None = None,
        rope: Rope | float | Sequence[Rope | float | None] | None = None,
        states: Sequence[Sequence[int]] = (),
        kv: str = "int8",
        backend: str = "auto",
        threads: int | None = None,
        chunk: int = 64,
        capacity_hint: int = 0,
        max_tokens: int | None = None,
        budget: int | str | None = None,
        allocator: Allocator | None = None,
    ) -> None:
        chunk = checks.count("chunk", chunk)
        page_size = next((size for size in PAGE_SIZES if size >= chunk), PAGE_SIZES[-1])
        layers, kv = checks.count("layers", layers, most=2**12), checks.kv_type(kv)
        sizes = zip(
            _sizes("kv_heads", kv_heads, layers, 2**12),
            _sizes("head_dim", head_dim, layers, MAX_DIM),
            _sizes("value_dim", head_dim if value_dim is None else value_dim, layers, MAX_DIM),
            strict=True,
        )
        layouts = [PageLayout(1, *each, kv, page_size, ceil_div(chunk, page_size)) for each in sizes]
        kinds: list[LayerKind] = [
            (layout, None if window is None else checks.count("a window", window))
            for layout, window in zip(layouts, _per_layer("windows", windows, layers), strict=True)
        ]
        ropes = list(map(_as_rope, _per_layer("rope", rope, layers), layouts))
        ropes = [ropes[ropes.index(each)] for each in ropes]  # equal layers share one object
        shapes = _state_shapes(states)
        capacity_hint = checks.count("capacity_hint", capacity_hint, least=0)
        max_tokens = MAX_TOKENS if max_tokens is None else checks.count("max_tokens", max_tokens)
        limit = None if budget is None else parse_bytes(budget)

        specs = [
            checks.spec(x.kv_heads, x.kv_heads, x.head_dim, x.value_dim, kv=kv, causal=True, window=window)
            for x, window in dict.fromkeys(kinds)
        ]
        self._budget = Budget(checked_allocator(allocator), limit)
        choice, smoothing = choose(backend, threads, specs), self._smoothing(layouts)
        self._state = CacheState(choice, kinds, ropes, shapes, smoothing, self._budget, max_tokens)
        try:
            self._reserve(capacity_hint)
        except BaseException:
            self.close()
            raise

    @property
    def backend(self) -> str:
        return self._state.choice.name

    @property
    def capacity(self) -> int:
        """The tokens that the pages have room for, over all sequences."""
        pages = (sum(space.size for space in group.spaces) for group in self._state.groups)
        return max(pages, default=0) * self._state.page_size

    @property
    def nbytes(self) -> int:
        """What the pages and the recurrent states take. Scratch comes on top."""
        pages, slots = sum(x.nbytes for group in self._state.groups for x in group.spaces), self._state.slots
        return pages + slots.size * slots.pool.slot_nbytes

    def new(self) -> KVCache:
        return KVCache(self._state, self._state.empty)

    def load(self, path: str | PathLike[str]) -> KVCache:
        """A new cache from what `KVCache.save` wrote, for the same model, on any backend and in any type."""
        from edgeattn.cache import archive

        with archive.opened(path) as saved:
            return self._read(saved)

    def step(self, tokens: Iterable[tuple[KVCache, int]]) -> AbstractContextManager[Step]:
        """Add that many tokens to each cache. Inside the block, attend for each layer and write each state.

        If anything is raised, every sequence stays as it was.
        """
        return stepping(self._state, self._requests((each, n, n) for each, n in _pairs(tokens)), Step)

    def trim(self) -> None:
        """Give back the memory that no sequence uses."""
        self._state.trim()

    def close(self) -> None:
        """Close every cache and free all memory, at once."""
        self._state.close()
        if self._state.interrupted:  # otherwise what is left is a backend's leak, which tests should see
            self._budget.free_all()

    def __enter__(self: M) -> M:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, saved: "Saved") -> KVCache:
        from edgeattn.cache import file

        with self._state.change():
            cache = self.new()
            self._state.commit({cache._key: file.load(self._state, saved)})
            return cache

    def _smoothing(self, layouts: Sequence[PageLayout]) -> Smoothing:
        """Of a new sequence. With no model to measure, each sequence learns its own."""
        learning = enumerate(layouts if STORAGE[layouts[0].kv].quantized else ())
        return Smoothing({}, {layer: np.empty(0, token_type(layout)) for layer, layout in learning})

    def _requests(self, tokens: Iterable[tuple[KVCache, int, int]]) -> list[Request]:
        requests = []
        for cache, appended, queries in tokens:
            if cache._state is not self._state:
                raise BadInput("this cache belongs to another manager")
            appended = checks.count("a step's token count", appended, least=0)
            requests.append(Request(cache._key, appended, queries, cache))
        if len({request.key for request in requests}) < len(requests):
            raise BadInput("a cache can be in a step only once: add its token counts, or fork it")
        return requests

    def _reserve(self, tokens: int) -> None:
        groups, layout = self._state.groups, self._state.groups[0].layout
        one_chunk = sum(group.pool.page_nbytes for group in groups) * layout.chunk_pages
        one_chunk += 2 * self._state.slots.pool.slot_nbytes  # a step reads one, and writes another
        if self._budget.limit is not None and self._budget.limit < one_chunk:
            raise BadInput(
                f"the budget of {format_bytes(self._budget.limit)} is below one chunk of "
                f"{layout.chunk_pages * layout.page_size} tokens, which takes {format_bytes(one_chunk)}: "
                "raise it",
                about="budget",
            )
        for group in groups:
            kept = tokens if group.window is None else min(tokens, group.window + layout.page_size)
            for space, pages in zip(group.spaces, group.pages_for(kept), strict=True):
                space.reserve(pages)


def _pairs(tokens: Any) -> list[tuple[KVCache, int]]:
    try:
        pairs = [(cache, count) for cache, count in tokens]
        if all(isinstance(cache, KVCache) for cache, _ in pairs):
            return pairs
    except (TypeError, ValueError):
        pass
    raise BadInput(f"a step takes a list of (cache, token count), not {tokens!r}")


def _per_layer(name: str, value: Any, layers: int) -> list[Any]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value] * layers
    if len(values) != layers:
        raise BadInput(f"{name} has {len(values)} entries for {layers} layers: give one, or one per layer")
    return values


def _sizes(name: str, value: Any, layers: int, most: int) -> list[int]:
    return [checks.count(name, each, most=most) for each in _per_layer(name, value, layers)]


def _as_rope(value: Any, layout: PageLayout) -> Rope | None:
    if value is None:
        return None
    head_dim = layout.head_dim
    rope = value if isinstance(value, Rope) else Rope.from_theta(head_dim, checks.number("rope", value))
    if 2 * len(rope.frequencies) > head_dim:
        raise BadInput(f"rope turns {2 * len(rope.frequencies)} channels, but head_dim is {head_dim}")
    return rope


def _state_shapes(states: Any) -> list[tuple[int, ...]]:
    try:
        shapes = [tuple(checks.count("a state's size", size) for size in shape) for shape in states]
    except TypeError:
        raise BadInput(f"states is a list of shapes, such as [(3, 512)], not {states!r}") from None
    if (floats := sum(map(math.prod, shapes))) > _MOST_STATE:
        raise BadInput(f"the states have {floats} floats, and a sequence can keep {_MOST_STATE}")
    return shapes
