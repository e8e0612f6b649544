"""The Pool of every GPU backend: the cache stays on the device, and each step's tokens go there and back."""

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from edgeattn.gpu import plan as planning
from edgeattn.gpu.attention import Attention, Buffers
from edgeattn.gpu.gpu import Gpu, Program
from edgeattn.gpu.memory import Memory, Port
from edgeattn.gpu.pages import Pages
from edgeattn.gpu.slices import Part, cut
from edgeattn.gpu.tiling import Shape
from edgeattn.op import Array, AttentionSpec
from edgeattn.plugin import Allocator, PageLayout, StepPlan

_SPARE_BYTES = 2**18  # scratch may be this much more than four times what is needed, before it shrinks


class GpuPool:
    def __init__(
        self, gpu: Gpu, layout: PageLayout, allocator: Allocator, kernels: Callable[[Shape], Attention]
    ) -> None:
        self._gpu = gpu
        self._layout = layout
        self._kernels = functools.cache(kernels)
        self._memory = Memory(gpu, allocator)
        self._pages = Pages(self._memory, layout)
        self._scratch = _Scratch(Memory(gpu, allocator))
        self.page_nbytes = self._pages.nbytes * layout.layers
        self.read, self.write, self.copy = self._pages.read, self._pages.write, self._pages.copy

    def resize(self, pages: int) -> None:
        with self._gpu.in_use():
            if not self._pages.count <= pages <= self._pages.capacity:
                self._scratch.release()  # its programs name buffers that are about to go
            self._pages.resize(pages)

    def close(self) -> None:
        with self._gpu.in_use():
            self._scratch.release()
            self._memory.close()

    def attend(self, plan: StepPlan, layer: int, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        out = np.zeros((len(q), spec.heads, spec.value_dim), np.float32)
        if not self._pages.count:
            return out
        layout = self._layout
        kernels = self._kernels(Shape(layout.kv, layout.page_size, spec.group, spec.head_dim, spec.value_dim))
        with self._gpu.in_use():
            try:
                for parts in cut(plan, functools.partial(kernels.load, spec)):
                    self._run(kernels, parts, layer, spec, (q, k, v), out)
            except BaseException:
                self._scratch.release()
                raise
        return out

    def _run(
        self,
        kernels: Attention,
        parts: Sequence[Part],
        layer: int,
        spec: AttentionSpec,
        qkv: tuple[Array, Array, Array],
        out: Array,
    ) -> None:
        plan = planning.make(parts, spec, kernels.grain, self._pages.capacity)
        q, k, v = qkv
        inputs = [q[part.query_rows] for part in parts] + [x[part.key_rows] for x in (k, v) for part in parts]
        outputs = [out[part.query_rows] for part in parts]
        plan_bytes = 4 * max(min(plan.room, self._memory.buffer_bytes // 4), len(plan.words))
        crossing = (plan_bytes, sum(x.nbytes for x in inputs), sum(x.nbytes for x in outputs))

        scratch = self._scratch
        scratch.reserve((*crossing, *kernels.scratch_bytes(plan.outline)))
        plan_port, input_port, output_port = scratch.ports
        key = (kernels, plan.outline, crossing)
        if scratch.keys.get(layer) != key:
            submits = kernels.submits(plan.outline, scratch.buffers, self._pages.layers[layer])
            submits[0][:0] = plan_port.upload(crossing[0]) + input_port.upload(crossing[1])
            submits[-1] += output_port.download(crossing[2]) if crossing[2] else []
            scratch.keep(layer, key, [Program(self._gpu, commands) for commands in submits])

        _fill(plan_port, [plan.words])
        _fill(input_port, inputs)
        for program in scratch.programs[layer]:
            program.run()
        if crossing[2]:
            with output_port.host.mapped(0, crossing[2], write=False) as view:
                for rows, stored in zip(outputs, _carve(view, outputs), strict=True):
                    rows[...] = stored


class _Scratch:
    """The buffers that all layers share, and each layer's last programs over them."""

    ports: list[Port]
    buffers: Buffers

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._sizes: Sequence[int] = ()
        self.keys: dict[int, Hashable] = {}
        self.programs: dict[int, list[Program]] = {}

    def reserve(self, sizes: Sequence[int]) -> None:
        """In the order of Buffers."""
        if self._sizes and sum(self._sizes) <= 4 * sum(sizes) + _SPARE_BYTES:
            if all(held >= size for held, size in zip(self._sizes, sizes, strict=True)):
                return
            sizes = [max(pair) for pair in zip(self._sizes, sizes, strict=True)]  # layers may differ
        self.release()
        self.ports = [Port(self._memory, size) for size in sizes[:3]]
        self.buffers = Buffers(*(port.device for port in self.ports), *map(self._memory.allocate, sizes[3:]))
        self._sizes = sizes

    def keep(self, layer: int, key: Hashable, programs: list[Program]) -> None:
        self._forget(layer)
        self.programs[layer], self.keys[layer] = programs, key

    def release(self) -> None:
        self._sizes = ()
        for layer in list(self.programs):
            self._forget(layer)
        self._memory.close()

    def _forget(self, layer: int) -> None:
        self.keys.pop(layer, None)
        for program in self.programs.pop(layer, ()):
            program.free()


def _fill(port: Port, arrays: Sequence[Array]) -> None:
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
