"""The Pool of every GPU backend: the cache stays on the device, and each step's tokens go there and back."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from edgeattn.gpu import ageing
from edgeattn.gpu import plan as planning
from edgeattn.gpu.attention import AttentionKernels, Buffers, LayerPages
from edgeattn.gpu.gpu import Gpu, Submit
from edgeattn.gpu.memory import Memory, StagedBuffer
from edgeattn.gpu.pages import AgedPages, Pages
from edgeattn.gpu.scratch import GpuScratch, Scratches
from edgeattn.gpu.slices import Part, cut
from edgeattn.gpu.tiling import Shape, plain_threads, variant
from edgeattn.op import Array, AttentionSpec
from edgeattn.op.rounding import ceil_div
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin import Allocator, PageLayout, StepPlan, smoothing

_LEAST_TABLE = 256  # pages that a plan has room for, so that few growths change its size


class GpuStore:
    """A PageStore: pages, and the scratches that must follow their buffers."""

    def __init__(self, gpu: Gpu, pages: Pages, scratches: Scratches) -> None:
        self._gpu, self._pages, self.scratches = gpu, pages, scratches
        self.page_nbytes = sum(pages.sizes)
        self.read, self.write, self.copy = pages.read, pages.write, pages.copy

    def resize(self, pages: int) -> None:
        with self._gpu.in_use():
            self.scratches.resize(self._pages, pages)


class GpuPool(GpuStore):
    applies_smoothing = True

    def __init__(
        self, gpu: Gpu, layout: PageLayout, allocator: Allocator, kernels: Callable[[Shape], AttentionKernels]
    ) -> None:
        self._layout = layout
        self._kernels = functools.cache(kernels)
        self._memory = Memory(gpu, allocator)
        super().__init__(gpu, Pages(self._memory, layout), Scratches())
        self._aged_pages = AgedPages(self._memory, layout)
        self.aged = GpuStore(gpu, self._aged_pages, self.scratches)
        self._scratch = GpuScratch(Memory(gpu, allocator))
        self.scratches.add(self._scratch)

    def age(self, sources: Array, targets: Array) -> None:
        gpu, layout = self._gpu, self._layout
        shape = Shape(layout.kv, layout.page_size, 1, layout.head_dim, layout.value_dim)
        kernel = gpu.kernel(variant("age", shape, plain_threads(gpu.description)))
        gpu.run([*ageing.dispatches(kernel, layout, (self._pages, self._aged_pages), sources, targets)])

    def working_memory(self, keys: int) -> dict[object, int]:
        """See `SizesSteps`. Of a step's scratch, only the page table grows with the keys."""
        pages = ceil_div(keys, self._layout.page_size)
        tables = 2 * 4 * _table_room(pages + pages // 8)  # on both sides of its port
        aged = len(self._layout.due_to_age(keys))
        spare = self._pages.spare_nbytes(pages - aged) + self._aged_pages.spare_nbytes(aged)
        return {self: spare + tables, **{x: x.nbytes for x in self.scratches}}

    def close(self) -> None:
        with self._gpu.closing():
            self.scratches.release()
            self._memory.close()

    def kernels(self, spec: AttentionSpec) -> AttentionKernels:
        layout = self._layout
        return self._kernels(Shape(layout.kv, layout.page_size, spec.group, spec.head_dim, spec.value_dim))

    def segments(self, layer: int) -> LayerPages:
        return LayerPages(layer, self._pages.bound(layer), self._aged_pages.bound(layer))

    def slices(
        self, kernels: AttentionKernels, step: StepPlan, spec: AttentionSpec, band: int | None = None
    ) -> Iterator[tuple[list[Part], planning.Plan]]:
        """With `band`, each token's queries, keys and values are a row, in buffers of that many rows."""
        capacity = self._pages.capacity + self._aged_pages.capacity
        limits = (_table_room(capacity) if spec.mask is None else capacity, self._memory.buffer_bytes)
        for parts in cut(step, functools.partial(kernels.load, spec), band or MAX_TOKENS):
            yield parts, planning.make(parts, spec, kernels.grain, limits, band)

    def attend(self, plan: StepPlan, layer: int, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        out = np.zeros((len(q), spec.heads, spec.value_dim), np.float32)
        if not self._pages.count + self._aged_pages.count:
            return out
        if (factors := spec.smoothing) is not None and len(factors) > 1:
            spec, q, k = smoothing.applied(plan, layer, spec, q, k)  # the kernel knows no token's sequence
        elif factors is not None and factors.shape[1] > 1:
            spec = spec.with_smoothing(factors[:, layer, None])  # so the plan has only one row to send
        kernels = self.kernels(spec)
        with self._gpu.in_use():
            self._scratch.tokens = len(k) / max(len(plan.sequences), 1)
            try:
                for parts, planned in self.slices(kernels, plan, spec):
                    self._run(kernels, parts, planned, layer, (q, k, v), out)
            except BaseException:
                self._scratch.release()
                raise
        return out

    def _run(
        self,
        kernels: AttentionKernels,
        parts: Sequence[Part],
        plan: planning.Plan,
        layer: int,
        qkv: tuple[Array, Array, Array],
        out: Array,
    ) -> None:
        q, k, v = qkv
        inputs = [q[part.query_rows] for part in parts] + [x[part.key_rows] for x in (k, v) for part in parts]
        outputs = [out[part.query_rows] for part in parts]
        crossing = (plan.nbytes, sum(x.nbytes for x in inputs), sum(x.nbytes for x in outputs))

        scratch = self._scratch
        scratch.reserve(crossing[:2], crossing[2:], kernels.scratch_bytes(plan.outline))
        plan_port, input_port, output_port = scratch.ports
        key = (kernels, plan.outline, crossing)
        if scratch.keys.get(layer) != key:
            buffers = Buffers(*(port.device for port in scratch.ports), *scratch.buffers)
            submits = kernels.submits(plan.outline, buffers, self.segments(layer)._replace(number=0))
            submits[0][:0] = plan_port.upload(crossing[0]) + input_port.upload(crossing[1])
            submits[-1] += output_port.download(crossing[2]) if crossing[2] else []
            scratch.keep(layer, key, [Submit(self._gpu, commands) for commands in submits])

        _fill(plan_port, [plan.words])
        _fill(input_port, inputs)
        self._gpu.run_in_order(scratch.submits[layer])
        if crossing[2]:
            with output_port.host.mapped(0, crossing[2], write=False) as view:
                for rows, stored in zip(outputs, _carve(view, outputs), strict=True):
                    rows[...] = stored


def _table_room(pages: int) -> int:
    return max(_LEAST_TABLE, 1 << (pages - 1).bit_length())


def _fill(port: StagedBuffer, arrays: Sequence[Array]) -> None:
    with port.host.mapped(0, sum(x.nbytes for x in arrays), write=True) as view:
        for x, place in zip(arrays, _carve(view, arrays), strict=True):
            place[...] = x


def _carve(view: Array, like: Sequence[Array]) -> list[Array]:
    """Arrays like these, end to end in `view`."""
    carved, offset = [], 0
    for x in like:
        carved.append(view[offset : offset + x.nbytes].view(x.dtype).reshape(x.shape))
        offset += x.nbytes
    return carved
