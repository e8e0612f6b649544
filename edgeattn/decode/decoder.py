"""Tokens in, logits out: a fused decoder and the cache that feeds it."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from edgeattn.cache import KVCache, RuntimeManager
from edgeattn.cache.budget import checked_allocator
from edgeattn.decode.executor import Chunk, Executor
from edgeattn.decode.program_executor import ProgramExecutor
from edgeattn.errors import BadInput, ContextFull, Unsupported, memory_errors
from edgeattn.op import Array, checks
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin import Allocator
from edgeattn.plugin.choice import choose
from edgeattn.plugin.compiled import require_smoothing, whole_model
from edgeattn.plugin.compiling import compiles_for_gpu
from edgeattn.plugin.mapping import trim_heap
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Attention, Generation, Manifest
from edgeattn.program.report import Report
from edgeattn.program.smoothing import smoothed_specs, stored_factors

PREFILL_SIZE = 256


class Decoder:
    """Runs what `edgeattn.graph.fuse_decoder` made. A program needs neither onnx nor onnxruntime.

    `prefill_size` bounds the tokens of one step, and with them the memory for activations.
    `trace` is for a graph that onnxruntime runs: see `GraphExecutor`.

    A sequence longer than `rope_switch` turns all of its tokens by other angles. A cache keeps its keys as
    they were turned, so the caller must fill a new one when a sequence crosses that length, either way.
    """

    def __init__(
        self,
        fused: Fused,
        *,
        backend: str = "auto",
        kv: str = "int8",
        threads: int | None = None,
        budget: int | str | None = None,
        prefill_size: int | None = None,
        allocator: Allocator | None = None,
        trace: Path | None = None,
    ) -> None:
        self.manifest = manifest = fused.manifest
        if manifest.generation is None or not (manifest.attentions or manifest.generation.unfused):
            raise BadInput("the fused model is not a decoder: prepare the model again")
        generation = manifest.generation
        self.vocab_size = manifest.generation.vocab_size
        self.context_length = manifest.context_length
        self.rope_switch = manifest.generation.rope_switch
        self.prefill_size = (
            PREFILL_SIZE if prefill_size is None else checks.count("prefill_size", prefill_size)
        )

        attentions = _attentions(manifest, generation)
        layers = [each for each in attentions if not each.shared]
        specs = [each.spec(checks.kv_type(kv)) for each in attentions]
        choice = choose(backend, threads, specs)
        stored = zip(attentions, stored_factors(manifest, specs), strict=True)
        factors = [own for each, own in stored if not each.shared]
        self.manager = RuntimeManager(
            layers=len(layers),
            kv_heads=[each.kv_heads for each in layers],
            head_dim=[each.head_dim for each in layers],
            value_dim=[each.value_dim for each in layers],
            windows=[each.window for each in layers],
            states=[each.shape for each in generation.states],
            kv=kv,
            backend=choice.name,
            threads=choice.target.threads,
            budget=budget,
            allocator=allocator,
            factors=factors,
        )
        places = [self.manager.pool(each.layer) for each in attentions]
        specs = smoothed_specs(
            specs, [factors[each.layer] for each in attentions], [(id(pool), at) for pool, at in places]
        )
        on_gpu = compiles_for_gpu(choice.backend)
        # A user's allocator governs a device's memory and the host's cache, but not the model in the host's.
        allocators = (checked_allocator(allocator if on_gpu else None), self.manager.allocator)

        def compiled() -> ProgramExecutor:
            for (pool, _), spec in zip(places, specs, strict=True):
                require_smoothing(pool, spec)
            return ProgramExecutor(fused, generation, choice, specs, allocators)

        try:
            found = whole_model(fused, choice, compiled)
            self.executor: Executor
            if isinstance(found, str):
                if not fused.graph:
                    raise Unsupported(f"this model has no graph for onnxruntime, and {found}")
                from edgeattn.decode.graph_executor import GraphExecutor

                threads = choice.target.threads
                self.executor = GraphExecutor(fused, generation, specs, self.manager, threads, trace)
            else:
                self.executor = found
                self.manager.keep_states_on_backend()
        except BaseException:
            self.manager.close()
            raise
        trim_heap()
        obstacle = found if isinstance(found, str) else None
        self.report = Report(
            len(manifest.attentions), manifest.left, choice.name, obstacle, on_gpu and not obstacle
        )

    def forward(
        self,
        batch: Sequence[tuple[KVCache, Sequence[int] | Array]],
        *,
        lengths: Sequence[int] | None = None,
        rows: Sequence[int] | None = None,
        all_logits: bool = False,
    ) -> Array:
        """Add each sequence's tokens to its cache, all or nothing.

        Returns float32 (sequences, vocab), the logits after each sequence's last token, or with `all_logits`
        (tokens, vocab). `rows` says for each sequence how many of its last tokens get a row.

        A caller that cuts prompts itself gives `lengths`: each sequence's once its whole prompt is in.
        That chooses its side of `rope_switch`.
        """
        chunks, total = [], 0
        for index, (cache, tokens) in enumerate(batch):
            ids = self._checked(cache, tokens)
            length = max(len(cache) + len(ids), lengths[index] if lengths else 0)
            chunks.append(Chunk(cache, ids, length, rows[index] if rows else len(ids) if all_logits else 1))
            total += len(ids)
        alone = len(chunks) == 1
        if not alone and len({id(each.cache) for each in chunks}) < len(chunks):
            raise BadInput("a cache can be in a batch only once: join its tokens, or fork it")
        if 0 < total <= self.prefill_size and (alone or self.executor.mixes_sequences):
            return self._step(chunks)

        with memory_errors():
            logits = np.empty((sum(each.rows for each in chunks), self.vocab_size), np.float32)
            with self.manager.atomically([each.cache for each in chunks]) if chunks else nullcontext():
                filled = 0
                for some in self._slices(chunks):
                    new = self._step(some)
                    logits[filled : filled + len(new)] = new
                    filled += len(new)
            return logits

    def close(self) -> None:
        try:
            self.executor.close()
        finally:
            self.manager.close()

    def _checked(self, cache: KVCache, tokens: Sequence[int] | Array) -> list[int]:
        # Between two steps the processor's caches are cold, and one call of NumPy takes tens of microseconds.
        if type(tokens) is list and len(tokens) == 1 and type(tokens[0]) is int:
            ids = tokens
        else:
            ids = checks.integers("the list of token ids", tokens, ("tokens",)).tolist()
        if not ids:
            raise BadInput("there are no tokens to feed: give at least one")
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise BadInput(f"token id {token} is outside the model's vocabulary of {self.vocab_size}")
        if len(cache) + len(ids) > (self.context_length or MAX_TOKENS):
            raise ContextFull(
                f"the context is full at {self.context_length} tokens: it holds {len(cache)}, and {len(ids)} "
                "more do not fit. Shorten the text or start again"
            )
        return ids

    def _slices(self, chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
        some: list[Chunk] = []
        room = self.prefill_size
        for cache, tokens, length, rows in chunks:
            while tokens:
                now, tokens = tokens[:room], tokens[room:]
                some.append(Chunk(cache, now, length, min(max(rows - len(tokens), 0), len(now))))
                room -= len(now)
                if not room or not self.executor.mixes_sequences:
                    yield some
                    some, room = [], self.prefill_size
        if some:
            yield some

    def _step(self, chunks: Sequence[Chunk]) -> Array:
        counts, ids, wanted = [], list[int](), list[int]()
        for cache, tokens, _, rows in chunks:
            counts.append((cache, len(tokens), len(tokens)))
            ids += tokens
            wanted += range(len(ids) - rows, len(ids))
        with self.manager.uneven_step(counts) as step:
            logits = self.executor.run(step, chunks, np.array(ids, np.int64), np.array(wanted, np.int64))
            step.ran_natively()
        return logits


def _attentions(manifest: Manifest, generation: Generation) -> list[Attention]:
    """The fused ones, then one for each that stayed in onnxruntime, whose tokens the cache holds too."""
    layers: list[Attention] = []
    for each in manifest.attentions:
        if not each.shared and each.layer == len(layers):
            layers.append(each)
        elif not (each.shared and 0 <= each.layer < len(layers) and _can_share(each, layers[each.layer])):
            raise BadInput("the manifest's layers are out of order: prepare the model again")
    return list(manifest.attentions) + [
        Attention(x.past[0], "", x.kv_heads, x.kv_heads, x.head_dim, x.value_dim, 1.0, layer=layer)
        for layer, x in enumerate(generation.unfused, len(layers))
    ]


def _can_share(reader: Attention, source: Attention) -> bool:
    sizes = {(each.kv_heads, each.head_dim, each.value_dim) for each in (reader, source)}
    return len(sizes) == 1 and (reader.window or MAX_TOKENS) <= (source.window or MAX_TOKENS)
