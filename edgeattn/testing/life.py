"""All that may happen to a cache, as a list of operations that each succeed whole or not at all."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edgeattn.cache import CacheManager, KVCache, RuntimeManager
from edgeattn.op import Array, checks
from edgeattn.plugin.choice import choose
from edgeattn.program.fused import Fused
from edgeattn.program.ops import MatMul, Op
from edgeattn.testing.allocators import FailingAllocator
from edgeattn.testing.compiled import CompiledSample
from edgeattn.testing.samples import SmallLlama

if TYPE_CHECKING:
    from edgeattn.decode.decoder import Decoder

_HEADS, _KV_HEADS, _DIM = 4, 2, 32


class _SmallHybrid(SmallLlama):
    """With a convolution and a delta rule after the embedding."""

    def __init__(self, bits: int, *, quantizes: bool) -> None:
        super().__init__(bits, quantizes=quantizes)
        table, heads, dim = self.ops.pop("embedding"), 2, 12
        hidden = 3 * heads * dim  # as wide as the embedding
        first: dict[str, Op] = {
            "table": table,
            "convolved": self.convolve("table", 4, hidden, 0),
            "gates": MatMul("table", (self.matrix(2 * heads, hidden),)),
            "delta": self.delta_rule("convolved", "gates", (heads, heads, dim, dim), 1),
            "embedding": MatMul("delta", (self.matrix(hidden, heads * dim),), residual="table"),
        }
        self.ops = first | self.ops


class Life:
    """A manager and its sequences by name. Tokens depend only on that name and on their position."""

    manager: CacheManager
    _windows = (None, 100, None)

    def __init__(self, backend: str, kv: str, threads: int | None, model: Fused | None, file: Path) -> None:
        self.allocator = FailingAllocator()
        self.caches: dict[str, KVCache] = {}
        self.has_a_model = model is not None
        self._options: dict[str, Any] = {"backend": backend, "kv": kv, "threads": threads}
        self._options["allocator"] = self.allocator
        self._model, self._file = model, file
        self._decoder: Decoder | None = None
        self._layers, self._states = len(self._windows), 0

    def open(self) -> None:
        if self._model is None:
            sizes: dict[str, Any] = {"layers": self._layers, "kv_heads": _KV_HEADS, "head_dim": _DIM}
            self.manager = CacheManager(
                **sizes, windows=self._windows, rope=1e4, capacity_hint=1, **self._options
            )
        else:
            from edgeattn.decode.decoder import Decoder

            self._decoder = Decoder(self._model, prefill_size=80, **self._options)
            self.manager, manifest = self._decoder.manager, self._model.manifest
            self._layers = sum(not each.shared for each in manifest.attentions)
            self._states = len(manifest.generation.states) if manifest.generation else 0
        self.caches = {name: self.manager.new() for name in "ab"}

    def close(self) -> None:
        if self._decoder is not None:
            self._decoder.close()
        elif self.caches:
            self.manager.close()

    def step(self, **counts: int) -> list[Array]:
        parts = [(self.caches[name], count) for name, count in counts.items()]
        rng = self._random(counts)
        if (decoder := self._decoder) is not None:
            return [
                decoder.forward([(cache, rng.integers(decoder.vocab_size, size=n)) for cache, n in parts])
            ]
        shape = (self._layers, sum(counts.values()), _HEADS + 2 * _KV_HEADS, _DIM)
        qkv = np.split(rng.standard_normal(shape, np.float32), [_HEADS, _HEADS + _KV_HEADS], axis=2)
        with self.manager.step(parts) as step:
            return [step.attend(layer, *(x[layer] for x in qkv)) for layer in range(self._layers)]

    def read(self, name: str) -> list[Array]:
        cache = self.caches[name]
        states = [cache.read_state(index) for index in range(self._states)]
        return states + [x for layer in range(self._layers) for x in cache.read(layer)]

    def fork(self, name: str, source: str) -> None:
        self.caches[name] = self.caches[source].fork()

    def save(self, name: str) -> None:
        self.caches[name].save(self._file)

    def load(self, name: str) -> None:
        self.caches[name] = self.manager.load(self._file)

    def _random(self, names: Iterable[str]) -> np.random.Generator:
        return np.random.default_rng([n for name in names for n in (ord(name), len(self.caches[name]))])


class LongLife(Life):
    """Its window is wide enough for pages to age within it."""

    _windows = (None, 400, None)


class ProgramLife(Life):
    """The steps are those of a made-up decoder, which the backend runs whole."""

    manager: RuntimeManager
    _sample: type[SmallLlama] = SmallLlama

    def open(self) -> None:
        sample, options = self._sample(4, quantizes=True), self._options
        choice, kv = choose(options["backend"], options["threads"], []), checks.kv_type(options["kv"])
        with ExitStack() as stack:
            self._compiled = compiled = CompiledSample(sample, ["head"], choice, kv, self.allocator)
            stack.enter_context(closing(compiled))
            self.manager = stack.enter_context(RuntimeManager(**compiled.cache_options, **options))
            self.caches = {name: self.manager.new() for name in "ab"}
            self._layers, self._states = len(sample.windows), len(sample.recurrent)
            self._closing = stack.pop_all()

    def close(self) -> None:
        if self.caches:
            self._closing.close()

    def step(self, **counts: int) -> list[Array]:
        ends = np.cumsum(list(counts.values()))
        host = {"ids": self._random(counts).integers(SmallLlama.vocab_size, size=ends[-1]), "rows": ends - 1}
        parts = [(self.caches[name], count) for name, count in counts.items()]
        return [self._compiled.step(self.manager, parts, host)["head"]]


class RecurrentLife(ProgramLife):
    """That decoder has recurrent layers too, whose states the backend keeps."""

    _sample = _SmallHybrid


class Operation(NamedTuple):
    name: str
    run: Callable[[Life], list[Array] | None]
    optional: bool = False
    """A model with a narrow window, or with recurrent state, may be unable to go back as this needs."""


# Pages hold 64 tokens. No page is free until the window drops one, so all before that must allocate.
OPERATIONS = (
    Operation("open", Life.open),
    Operation("prefill", lambda life: life.step(a=63)),
    Operation("decode", lambda life: life.step(a=1)),
    Operation("decode into a new page", lambda life: life.step(a=1)),
    Operation("prefill beside a decode", lambda life: life.step(a=10, b=70)),
    Operation("fork", lambda life: life.fork("c", "a")),
    Operation("copy on write", lambda life: life.step(a=1, c=2)),
    Operation("fork again", lambda life: life.fork("d", "a")),
    Operation("truncate", lambda life: life.caches["d"].truncate(40), optional=True),
    Operation("step after truncate", lambda life: life.step(d=3)),
    Operation("keep", lambda life: life.caches["c"].keep([(0, 60), (62, 3), (70, 2)]), optional=True),
    Operation("step after keep", lambda life: life.step(c=1)),
    Operation("read", lambda life: life.read("b")),
    Operation("save", lambda life: life.save("b")),
    Operation("load", lambda life: life.load("e")),
    Operation("step after load", lambda life: life.step(e=1)),
    Operation("prefill past the window", lambda life: life.step(b=130)),
    Operation("close a sequence", lambda life: life.caches.pop("a").close()),
    Operation("trim", lambda life: life.manager.trim()),
    Operation("step after trim", lambda life: life.step(b=60, d=1)),
)

# A sequence's second page ages when it has 256 tokens.
AGEING_OPERATIONS = (
    Operation("open for ageing", Life.open),
    Operation("prefill to just before ageing", lambda life: life.step(a=255)),
    Operation("fork before ageing", lambda life: life.fork("c", "a")),
    Operation("decode that ages a page", lambda life: life.step(a=1)),
    Operation("batch that ages several", lambda life: life.step(a=130, c=2)),
    Operation("truncate into an aged page", lambda life: life.caches["c"].truncate(100), optional=True),
    Operation("step from an aged page", lambda life: life.step(c=1)),
    Operation("keep aged tokens", lambda life: life.caches["a"].keep([(0, 70), (72, 314)]), optional=True),
    Operation("save aged pages", lambda life: life.save("a")),
    Operation("trim aged pages", lambda life: life.manager.trim()),
    Operation("load aged pages", lambda life: life.load("d")),
    Operation("step from loaded aged pages", lambda life: life.step(d=1)),
)

# The last step is longer than any before it, so activations need more memory even if pages do not.
PROGRAM_OPERATIONS = (
    Operation("compile a program", lambda life: life.open()),
    Operation("program's prefill", lambda life: life.step(a=8)),
    Operation("program's decode", lambda life: life.step(a=1)),
    Operation("program's batch", lambda life: life.step(a=1, b=65)),
)

# A step takes a new slot for each sequence, and frees the old one unless a fork holds it.
RECURRENT_OPERATIONS = (
    Operation("compile a recurrent program", lambda life: life.open()),
    Operation("first states", lambda life: life.step(a=5)),
    Operation("next states", lambda life: life.step(a=1)),
    Operation("fork states", lambda life: life.fork("c", "a")),
    Operation("states in a batch", lambda life: life.step(a=1, b=3, c=2)),
    Operation("save states", lambda life: life.save("c")),
    Operation("trim states", lambda life: life.manager.trim()),
    Operation("load states", lambda life: life.load("d")),
    Operation("step from loaded states", lambda life: life.step(d=1)),
)
