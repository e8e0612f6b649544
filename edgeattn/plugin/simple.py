"""A backend from one function: the helper keeps the pages and folds most options into the mask."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from edgeattn.errors import Error
from edgeattn.op import Array, AttentionSpec
from edgeattn.plugin import ageing, records
from edgeattn.plugin.interface import Availability, DeviceInfo, Pool, Target
from edgeattn.plugin.memory import Allocator, Chunks
from edgeattn.plugin.plan import PageLayout, SequencePlan, StepPlan

_QUERY_BLOCK = 256  # bounds the mask, and the author's score matrix


class SimpleBackend(ABC):
    """Subclass it with a `name` and an `attention` method."""

    name: str
    interface = 1
    priority: int | None = None
    ages_pages = True
    supports: Collection[str] = ()
    """Which of "softcap" and "sinks" `attention` applies. The others are declined."""

    @abstractmethod
    def attention(self, q: Array, k: Array, v: Array, spec: AttentionSpec) -> Array:
        """float32 q (1, Hq, M, D), k (1, Hkv, N, D), v (1, Hkv, N, Dv) -> (1, Hq, M, Dv).

        Compute `softmax(q @ k.T * spec.scale + spec.mask) @ v`. The mask is always there, float32
        (1, Hq or 1, M, N), and holds causality, the window and ALiBi too. Every query sees some key.
        """

    def probe(self) -> Availability:
        return Availability((DeviceInfo("host"),))

    def declines(self, spec: AttentionSpec) -> str | None:
        lacking = sorted((spec.options & {"softcap", "sinks"}).difference(self.supports))
        return f"it has no {' and no '.join(lacking)}" if lacking else None

    def pool(self, layout: PageLayout, allocator: Allocator, target: Target) -> Pool:
        return HostPool(self, layout, allocator)


class HostPages:
    """Pages as records, in host memory."""

    def __init__(self, layout: PageLayout, record: np.dtype[np.void], allocator: Allocator) -> None:
        self._layout, self._record = layout, record
        self.page_nbytes = layout.layers * layout.kv_heads * record.itemsize
        self._chunks = Chunks(allocator, self.page_nbytes * layout.chunk_pages)

    def resize(self, pages: int) -> None:
        self._chunks.resize(pages // self._layout.chunk_pages)

    def read(self, layer: int, pages: Array) -> Array:
        result = np.empty((len(pages), self._layout.kv_heads), self._record)
        for index, page in enumerate(pages):
            result[index] = self._page(page)[layer]
        return result

    def write(self, layer: int, pages: Array, records: Array) -> None:
        for page, record in zip(pages, records, strict=True):
            self._page(page)[layer] = record

    def copy(self, source: int, target: int) -> None:
        self._page(target)[:] = self._page(source)

    def _page(self, page: int) -> Array:
        """(layers, kv_heads)."""
        layout = self._layout
        chunk, index = divmod(page, layout.chunk_pages)
        pages = self._chunks[chunk].data.view(self._record).reshape(-1, layout.layers, layout.kv_heads)
        return pages[index]  # type: ignore[no-any-return]


class HostPool(HostPages):
    def __init__(self, backend: SimpleBackend, layout: PageLayout, allocator: Allocator) -> None:
        super().__init__(layout, layout.record, allocator)
        self._backend = backend
        self.aged = HostPages(layout, layout.aged_record, allocator)

    def age(self, sources: Array, targets: Array) -> None:
        for layer in range(self._layout.layers):
            self.aged.write(layer, targets, ageing.age(self.read(layer, sources), self._layout))

    def close(self) -> None:
        self.resize(0)
        self.aged.resize(0)

    def attend(self, plan: StepPlan, layer: int, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        if spec.rotation is not None:
            q, k = spec.rotation.apply(q), spec.rotation.apply(k)
        out = np.zeros((len(q), spec.heads, spec.value_dim), np.float32)
        for index, (sequence, queries, new) in enumerate(plan.rows()):
            mask = spec.mask_of(index, sequence.queries, sequence.length)
            self._append(sequence, layer, k[new], v[new], mask)
            if sequence.queries:
                self._attend(sequence, layer, spec, mask, q[queries], out[queries])
        return out / np.float32(spec.output_scale)

    def _append(self, sequence: SequencePlan, layer: int, k: Array, v: Array, mask: Array | None) -> None:
        past = sequence.length - sequence.appended
        padding = None if mask is None else records.padding(mask[..., past:], self._layout.kv_heads)
        done = 0
        while done < sequence.appended:
            index, slot = divmod(past + done - sequence.start, self._layout.page_size)
            rows = slice(done, done + self._layout.page_size - slot)
            page = self._page(sequence.pages[index])[layer]
            records.append(page, slot, k[rows], v[rows], None if padding is None else padding[:, rows])
            done = rows.stop

    def _attend(
        self,
        sequence: SequencePlan,
        layer: int,
        spec: AttentionSpec,
        mask: Array | None,
        q: Array,
        out: Array,
    ) -> None:
        held = sequence.length - sequence.start
        k, v = (x[:held] for x in records.decode(ageing.read(self, self._layout, layer, sequence.pages)))
        positions = np.arange(sequence.length - sequence.queries, sequence.length)
        key_positions = np.arange(sequence.start, sequence.length)
        folded = replace(spec, causal=False, window=None, alibi=None, output_scale=1.0, rotation=None)
        for start in range(0, sequence.queries, _QUERY_BLOCK):
            rows = slice(start, start + _QUERY_BLOCK)
            block_mask = None if mask is None else mask[:, rows, sequence.start :]
            bias = spec.bias(block_mask, positions[rows], key_positions).astype(np.float32)
            seen = (bias != -np.inf).any(axis=(0, 1))
            if not seen.any():
                continue
            bias = bias[..., seen]
            blind = (bias == -np.inf).all(axis=-1, keepdims=True)
            inputs = (x.transpose(1, 0, 2)[None] for x in (q[rows], k[seen], v[seen]))
            result = self._call(
                *inputs, spec=replace(folded, mask=np.where(blind, np.float32(0), bias)[None])
            )
            out[rows] = np.where(blind, 0, result[0]).transpose(1, 0, 2)

    def _call(self, *inputs: Array, spec: AttentionSpec) -> Array:
        q, k, v = inputs
        result = np.asarray(self._backend.attention(q, k, v, spec))
        expected = (*q.shape[:3], spec.value_dim)
        if result.shape != expected:
            raise Error(f"backend {self._backend.name} returned shape {result.shape} in place of {expected}")
        return result
