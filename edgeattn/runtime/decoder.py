"""Tokens in, logits out: a fused decoder and the cache that feeds it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgeattn.cache import KVCache, RuntimeManager, RuntimeStep
from edgeattn.cache.budget import checked_allocator
from edgeattn.errors import BadInput, Unsupported, memory_errors
from edgeattn.graph import format1
from edgeattn.graph import manifest as names
from edgeattn.graph.fused import Fused
from edgeattn.graph.manifest import Attention
from edgeattn.graph.smoothing import stored_factors
from edgeattn.op import Array, checks
from edgeattn.plugin import Allocator
from edgeattn.plugin.mapping import trim_heap
from edgeattn.runtime.decode import DecodeStep, Run
from edgeattn.runtime.feeds import numpy_type
from edgeattn.runtime.hosted import Hosted
from edgeattn.runtime.offload import Offloaded, choose_for, offload
from edgeattn.runtime.report import Report

PREFILL_SIZE = 256


class _Piece(NamedTuple):
    """A sequence's part in one run of the graph."""

    cache: KVCache
    tokens: Array
    length: int
    """The sequence's, once its whole prompt is in."""
    is_last: bool = True
    """Whether it ends the sequence's tokens in this call."""


class Decoder:
    """Runs what `edgeattn.graph.fuse_decoder` made. It needs no onnx package.

    `prefill_size` bounds the tokens of one run of the graph, and with them the memory for activations.
    With `trace`, onnxruntime times each node, and at `close` writes a file whose name starts so.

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
        self._generation = manifest.generation
        self.vocab_size = manifest.generation.vocab_size
        self.weight_nbytes = manifest.generation.weight_nbytes
        self.context_length = manifest.context_length
        self.rope_switch = manifest.generation.rope_switch or format1.rope_switch(fused)
        self.prefill_size = (
            PREFILL_SIZE if prefill_size is None else checks.count("prefill_size", prefill_size)
        )

        # A layer that was left in onnxruntime attends there, but the cache still holds its tokens.
        stores = (
            Attention(each.past[0], "", each.kv_heads, each.kv_heads, each.head_dim, each.value_dim, 1.0)
            for each in manifest.generation.unfused
        )
        self._layers = layers = (*manifest.attentions, *stores)
        self._specs = specs = [each.spec(checks.kv_type(kv)) for each in layers]
        if len({(each.kv_heads, each.head_dim, each.value_dim) for each in layers}) > 1:
            raise Unsupported(
                "this model's layers differ in their kv heads or head size: use InferenceSession"
            )
        choice = choose_for(fused, backend, threads, specs)
        self.manager = RuntimeManager(
            layers=len(layers),
            kv_heads=layers[0].kv_heads,
            head_dim=layers[0].head_dim,
            value_dim=layers[0].value_dim,
            windows=[each.window for each in layers],
            kv=kv,
            backend=choice.name,
            threads=choice.target.threads,
            budget=budget,
            allocator=allocator,
            factors=stored_factors(manifest, specs),
        )
        self._hosted: Hosted | None = None
        self._decode: DecodeStep | None = None
        self._offloaded: Offloaded | None = None
        stepless: Run | None
        try:
            found = offload(fused, choice, specs, (checked_allocator(allocator), self.manager.allocator))
            if isinstance(found, str):
                self._hosted = hosted = Hosted(fused, specs, self.manager, choice.target.threads, trace)
                inputs, stepless = hosted.engine.inputs, hosted.run if hosted.native else None
            else:
                self._on_device = found.for_decoder(self.manager, self._generation.logits)
                self._offloaded, inputs, stepless = found, found.inputs, self._on_device
            if stepless and self._generation.mixes_sequences:
                self._decode = DecodeStep(inputs, stepless)
        except BaseException:
            self.close()
            raise
        trim_heap()
        obstacle = found if isinstance(found, str) else None
        self.report = Report(len(manifest.attentions), manifest.left, choice.name, obstacle)
        self._types = {name: numpy_type(each.type) for name, each in inputs.items()}

    def forward(
        self,
        batch: Sequence[tuple[KVCache, Sequence[int] | Array]],
        *,
        lengths: Sequence[int] | None = None,
        all_logits: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> Array:
        """Add each sequence's tokens to its cache, all or nothing.

        Returns float32 (sequences, vocab), the logits after each sequence's last token, or with `all_logits`
        (tokens, vocab). `progress(done, total)` counts tokens, and is called after each slice.

        A caller that cuts prompts itself gives `lengths`: each sequence's once its whole prompt is in.
        That chooses its side of `rope_switch`.
        """
        pieces = [
            _Piece(cache, ids := self._checked(cache, tokens), max(length, len(cache) + len(ids)))
            for (cache, tokens), length in zip(batch, lengths or [0] * len(batch), strict=True)
        ]
        if len(pieces) > 1 and len({id(each.cache) for each in pieces}) < len(pieces):
            raise BadInput("a cache can be in a batch only once: join its tokens, or fork it")
        total = sum(len(each.tokens) for each in pieces)
        slices = list(self._slices(pieces))
        with memory_errors():
            if len(slices) == 1 and progress is None:
                return self._run(pieces, all_logits)
            logits = np.empty((total if all_logits else len(pieces), self.vocab_size), np.float32)
            with self.manager.atomically([each.cache for each in pieces]) if slices else nullcontext():
                done = filled = 0
                for some in slices:
                    rows = self._run(some, all_logits)
                    logits[filled : filled + len(rows)] = rows
                    done, filled = done + sum(len(each.tokens) for each in some), filled + len(rows)
                    if progress is not None:
                        progress(done, total)
            return logits

    def decode(self, cache: KVCache, token: int) -> Array:
        """`forward` for one token. Returns float32 (vocab,)."""
        if self._decode and 0 <= token < self.vocab_size and len(cache) < (self.context_length or math.inf):
            logits = self.manager.step_in_page(cache, self._decode, token)
            if logits is not None:
                return logits if logits.itemsize == 4 else logits.astype(np.float32)
        return self.forward([(cache, [token])])[0]  # type: ignore[no-any-return]

    def close(self) -> None:
        try:
            if self._offloaded is not None:
                self._offloaded.close()
        finally:
            self.manager.close()
            self._hosted = self._decode = None

    def _checked(self, cache: KVCache, tokens: Sequence[int] | Array) -> Array:
        ids = checks.integers("the list of token ids", tokens, ("tokens",))
        if not len(ids):
            raise BadInput("there are no tokens to feed: give at least one")
        if (wide := ids.astype(np.int64)).view(np.uint64).max() >= self.vocab_size:
            outside = ids[wide.view(np.uint64) >= self.vocab_size][0]
            raise BadInput(f"token id {outside} is outside the model's vocabulary of {self.vocab_size}")
        if self.context_length is not None and len(cache) + len(ids) > self.context_length:
            raise BadInput(
                f"the context is full at {self.context_length} tokens: it holds {len(cache)}, and {len(ids)} "
                "more do not fit. Shorten the text or start again"
            )
        return wide

    def _slices(self, pieces: Sequence[_Piece]) -> Iterator[list[_Piece]]:
        some: list[_Piece] = []
        room = self.prefill_size
        for cache, tokens, length, _ in pieces:
            while len(tokens):
                now, tokens = tokens[:room], tokens[room:]
                some.append(_Piece(cache, now, length, is_last=not len(tokens)))
                room -= len(now)
                if not room or not self._generation.mixes_sequences:
                    yield some
                    some, room = [], self.prefill_size
        if some:
            yield some

    def _run(self, pieces: Sequence[_Piece], all_logits: bool) -> Array:
        with self.manager.uneven_step(
            [(cache, len(tokens), len(tokens)) for cache, tokens, *_ in pieces]
        ) as step:
            sequences, feeds = step.plans[0].sequences, self._feeds(step, pieces, all_logits)
            shape = (1, len(step.positions), sequences[0].length if len(sequences) == 1 else 1)
            if self._hosted is None:
                logits, *presents = self._on_device(feeds, step.plans, shape)
            else:
                logits, *presents = self._hosted.run(feeds, step.plans, shape, step)
            if presents:
                self._keep(step, presents)
            step.ran_natively()
            return logits[0].astype(np.float32, copy=False)  # type: ignore[no-any-return]

    def _keep(self, step: RuntimeStep, presents: Sequence[Array]) -> None:
        """Append the new tokens of the unfused layers."""
        count = len(step.positions)
        new = [each[0, :, -count:].transpose(1, 0, 2).astype(np.float32) for each in presents]
        for index, (k, v) in enumerate(zip(new[::2], new[1::2], strict=True), self.report.fused):
            step.append(index, self._specs[index], k, v)

    def _feeds(self, step: RuntimeStep, pieces: Sequence[_Piece], all_logits: bool) -> dict[str, Array]:
        rows, end = [], 0
        for piece in pieces:
            end += len(piece.tokens)
            if piece.is_last:
                rows.append(end - 1)
        known: dict[str, Any] = {
            names.INPUT_IDS: np.concatenate([each.tokens for each in pieces])[None],
            names.POSITIONS: step.positions[None],
            names.POSITION_IDS: step.positions[None],
            names.ROWS: np.arange(end) if all_logits else rows,
        }
        if not self._generation.mixes_sequences:
            length, layer = step.plans[0].sequences[0].length, self._layers[0]
            known[names.ATTENTION_MASK] = np.ones((1, length), np.int64)
            for index, unfused in enumerate(self._generation.unfused, self.report.fused):
                for name, tokens in zip(unfused.past, pieces[0].cache.read(index), strict=True):
                    known[name] = tokens.transpose(1, 0, 2)[None]
            known[names.LENGTH] = pieces[0].length
            if names.LENGTH not in self._types and length <= (self.rope_switch or 0) < pieces[0].length:
                raise Unsupported(
                    f"this folder's graph cannot read more than {self.rope_switch} tokens in slices, since "
                    "its RoPE changes there: prepare the model again"
                )
            past = (1, layer.kv_heads, length - end, layer.head_dim)
            known.update({name: past for name in self._types if name.startswith(names.SHAPE_OF)})
        return {name: np.asarray(known[name], dtype) for name, dtype in self._types.items() if name in known}
