"""The CPU's Pool: its pages, and the calls into the kernels."""

import weakref
from array import array
from collections.abc import Iterable
from ctypes import addressof, c_void_p, cast

import numpy as np

from edgeattn.errors import Error
from edgeattn.op import STORAGE, Array, AttentionSpec, CallerPages
from edgeattn.plugin import Allocator, PageLayout, SequencePlan, StepPlan, native
from edgeattn_cpu import library
from edgeattn_cpu.plans import require_fit
from edgeattn_cpu.scratch import Scratch
from edgeattn_cpu.slab import AgedSlabFormat, SlabFormat
from edgeattn_cpu.store import SlabStore

_ANY_THREADS = 2**20  # more than a step can use


class _View:
    """The pool under one plan, as the kernels see it."""

    def __init__(self, state: library.CPool) -> None:
        self.state = state
        self.plan: StepPlan | None = None
        self._sequences = array("B")

    def show(self, plan: StepPlan, own: SlabStore, aged: SlabStore) -> None:
        self.plan, state = None, self.state
        if (count := len(plan.sequences)) != state.sequence_count:
            state.sequence_count = 0
            self._sequences = array("B", bytes(count * library.SEQUENCE.size))
            state.pages = own.addresses.buffer_info()[0]
            state.aged_pages = aged.addresses.buffer_info()[0] if aged.addresses else None
            state.sequences = self._sequences.buffer_info()[0]
            state.sequence_count = count
        at = 0
        for queries, appended, length, start, pages in plan.sequences:
            library.SEQUENCE.pack_into(
                self._sequences, at, queries, appended, length, start, native.address(pages)
            )
            at += library.SEQUENCE.size
        self.plan = plan


class CpuPool:
    applies_smoothing = True

    def __init__(self, layout: PageLayout, allocator: Allocator, threads: int) -> None:
        isa = library.chosen_isa()
        self._library = library.load()
        self.layout = layout
        self._pages = SlabStore(layout, SlabFormat(layout, isa), allocator, self._resizing)
        self.aged = SlabStore(layout, AgedSlabFormat(layout, isa), allocator, self._resizing)
        self.page_nbytes = self._pages.page_nbytes
        self._scratch = Scratch(allocator)
        self.scratches: weakref.WeakSet[Scratch] = weakref.WeakSet()
        """Programs' arenas. A resize frees them, so that the last prompt's leaves the budget to pages."""
        self._state = library.CPool(
            *(addressof(isa), threads, layout.kv_heads, layout.head_dim, layout.value_dim),
            *(STORAGE[layout.kv].ages, self._pages.format.struct, self.aged.format.struct),
        )
        self._bound: dict[tuple[int, int | None], library.CBinding] = {}
        """A binding for each way in which bound layers differ in the scratch that they need."""
        self._most_heads = 0
        """Of any binding so far."""
        self._views = (_View(self._state), _View(library.CPool.from_buffer_copy(self._state)))
        """The second is for a program's shared attentions, whose plan is in force beside the others'."""
        self._last: tuple[AttentionSpec, library.CBinding] | None = None
        self._sized_for: StepPlan | None = None
        """The plan under which the scratch suffices for `_last`."""

    def resize(self, pages: int) -> None:
        self._pages.resize(pages)

    def read(self, layer: int, pages: Array) -> Array:
        return self._pages.read(layer, pages)

    def write(self, layer: int, pages: Array, records: Array) -> None:
        self._pages.write(layer, pages, records)

    def copy(self, source: int, target: int) -> None:
        self._pages.copy(source, target)

    def age(self, sources: Array, targets: Array) -> None:
        slabs = self.layout.layers * self.layout.kv_heads
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            addresses = self._pages.addresses[source], self.aged.addresses[target]
            self._library.cpu_age(addressof(self._state), *addresses, slabs)

    def close(self) -> None:
        self.resize(0)
        self.aged.resize(0)

    def attend(self, plan: StepPlan, layer: int, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        if self._last is None or self._last[0] is not spec:
            self._last, self._sized_for = (spec, self.binding(layer, spec)), None
        binding = self._last[1]
        if self._sized_for is not plan:
            self._enter(plan, [binding])
            self._sized_for = plan
        binding.layer = layer
        q, k, v = native.adjacent(q), native.adjacent(k), native.adjacent(v)
        out = np.empty((len(q), spec.heads, spec.value_dim), np.float32)
        if failure := self._library.cpu_attend(addressof(binding), native.pack_call(spec, q, k, v, out)):
            raise Error(f"the CPU kernel refused a call: {failure.decode()}")
        return out

    def attend_foreign(self, spec: AttentionSpec, q: Array, pages: CallerPages) -> Array:
        """Attend over the caller's pages instead of this pool's."""
        self._state.foreign_keys = _foreign(pages.keys, pages.key_table, pages.key_descale)
        self._state.foreign_values = _foreign(pages.values, pages.value_table, pages.value_descale)
        lengths = zip(pages.query_lens.tolist(), pages.kv_lens.tolist(), pages.key_table, strict=True)
        plan = StepPlan(tuple(SequencePlan(queries, 0, keys, 0, table) for queries, keys, table in lengths))
        return self.attend(plan, 0, spec, q, q[:0], q[:0])

    def bind(self, layer: int, spec: AttentionSpec) -> native.Binding:
        binding = self._bound[spec.heads, spec.window] = self.binding(layer, spec)
        function = cast(self._library.cpu_attend, c_void_p).value or 0
        return native.Binding(function, addressof(binding), keep=(self, binding, spec))

    def enter(self, plan: StepPlan) -> None:
        self._enter(plan, self._bound.values())

    def enter_checked(
        self, plan: StepPlan, spec: AttentionSpec, binding: library.CBinding, shared: bool
    ) -> None:
        """For a program's step, whose sizes come from a file. `binding` is of `spec`."""
        held = range(-len(self.aged.addresses), len(self._pages.addresses))
        require_fit(plan, spec, self.layout.page_size, held, shared)
        self._enter(plan, (binding,), shared)

    def binding(self, layer: int, spec: AttentionSpec, shared: bool = False) -> library.CBinding:
        self._most_heads = max(self._most_heads, spec.heads)
        alibi, sinks = (None if x is None else native.address(x) for x in (spec.alibi, spec.sinks))
        smoothing = (0, 0, 0)
        if (x := spec.smoothing) is not None:
            sequences, layers, kv_heads, dim = x.shape
            each = kv_heads * dim
            smoothing = (native.address(x), each * layers * (sequences > 1), each * (layers > 1))
        return library.CBinding(
            addressof(self._views[shared].state),
            *(layer, spec.heads, spec.causal, spec.window or 0),
            *(spec.scale, spec.softcap or 0, spec.output_scale, alibi, sinks, *smoothing),
        )

    def working_memory(self, keys: int) -> dict[object, int]:
        """See `SizesSteps`. The attention's part is for as many threads as it could use."""
        state = library.CPool.from_buffer_copy(self._state)
        sequence = array("B", library.SEQUENCE.pack(1, 1, keys, 0, 0))
        state.threads, state.sequences, state.sequence_count = _ANY_THREADS, sequence.buffer_info()[0], 1
        binding = library.CBinding(addressof(state), heads=self._most_heads, causal=True)
        attention = self._library.cpu_scratch_bytes(addressof(binding)) if self._most_heads else 0
        return {self._scratch: attention, **{arena: arena.nbytes for arena in self.scratches}}

    def _enter(self, plan: StepPlan, bindings: Iterable[library.CBinding], shared: bool = False) -> None:
        """Show the kernels the plan, and give them the scratch that these bindings need under it."""
        view = self._views[shared]
        if view.plan is not plan:
            self._sized_for = None
            view.show(plan, self._pages, self.aged)
        for binding in bindings:
            if (needed := self._library.cpu_scratch_bytes(addressof(binding))) > view.state.scratch_bytes:
                self._free_scratch()
                self._scratch.reserve(needed)
                for each in self._views:
                    each.state.scratch, each.state.scratch_bytes = self._scratch.address, needed

    def _resizing(self, grows: bool) -> None:
        self._sized_for = None
        for view in self._views:
            view.plan, view.state.sequence_count = None, 0
        if not grows:
            self._free_scratch()
        for scratch in self.scratches:
            scratch.release()

    def _free_scratch(self) -> None:
        self._sized_for = None
        for view in self._views:
            view.state.scratch_bytes = 0
        self._scratch.release()


def _foreign(pages: Array, table: Array, descale: Array) -> library.Foreign:
    return library.Foreign(
        native.address(pages),
        library.ELEMENT_TYPES.index(pages.dtype.name),
        pages.shape[1],
        *pages.strides,
        native.address(table),
        table.shape[1],
        native.address(descale),
    )
