"""A backend's Pool, called as the manager and the session call it. Its records are what files hold."""

import ctypes
import itertools
from contextlib import closing

import numpy as np

from edgeattn.op import Array, checks
from edgeattn.plugin import PageLayout, Pool, SequencePlan, StepPlan, native, records
from edgeattn.testing import compare, expected
from edgeattn.testing.case import Skipped, case
from edgeattn.testing.compare import require
from edgeattn.testing.mirror import STORED_AXES
from edgeattn.testing.rig import Rig

_LAYOUTS = [(16, 7, 5), (64, 32, 32), (32, 80, 26)]  # page size, dim, value dim
_PAGES = np.array([4, 0, 3], np.int32)


class _Bench:
    """A pool of two layers and six pages, and three pages' worth of tokens."""

    def __init__(self, rig: Rig, page_size: int, dim: int, value_dim: int) -> None:
        self.layout = PageLayout(2, 2, dim, value_dim, rig.kv, page_size, chunk_pages=2)
        self.spec = checks.spec(4, 2, dim, value_dim, kv=rig.kv, causal=True)
        rig.choice.require(self.spec)
        pool = rig.choice.backend.pool(self.layout, rig.allocator, rig.choice.target)
        self.pool: Pool = rig.closing.enter_context(closing(pool))
        pool.resize(6)
        self.length = 3 * page_size
        shapes = ((4, dim), (2, dim), (2, value_dim))
        self.q, self.k, self.v = (rig.guarded(rig.normal(self.length, *shape)) for shape in shapes)
        self._rig = rig

    def plan(self, pages: Array, appended: int) -> StepPlan:
        return StepPlan((SequencePlan(self.length, appended, self.length, 0, self._rig.guarded(pages)),))

    def attend(self, layer: int, pages: Array, appended: int) -> None:
        new = slice(self.length - appended, None)
        plan = self.plan(pages, appended)
        self.expect(self.pool.attend(plan, layer, self.spec, self.q, self.k[new], self.v[new]))

    def expect(self, out: Array) -> None:
        right = expected.ragged([(self.q, self.k, self.v)], causal=True)
        self._rig.expect(compare.by_sequence(out, [self.length]), right)

    def records(self) -> Array:
        """The tokens as NumPy stores them."""
        pages = np.zeros((3, 2), self.layout.record)
        for page, k, v in zip(pages, np.split(self.k, 3), np.split(self.v, 3), strict=True):
            records.append(page, 0, k, v)
        return pages

    def holds(self, layer: int, pages: Array, right: Array, what: str) -> None:
        held = self.pool.read(layer, pages)
        require(held.dtype == self.layout.record, f"read gave {held.dtype}, not the layout's record")
        for name in right.dtype.names or ():
            axes = ("page", "head", "row", "column")[: right[name].ndim]
            compare.identical(held[name], right[name], f"{name} {what}", axes=axes)


@case("pool", _LAYOUTS)
def read_gives_the_shared_format(rig: Rig, *sizes: int) -> None:
    bench = _Bench(rig, *sizes)
    bench.attend(1, _PAGES, bench.length)
    for held, right in zip(records.decode(bench.pool.read(1, _PAGES)), (bench.k, bench.v), strict=True):
        compare.close(held, right.astype(np.float64), rig.limit, axes=STORED_AXES, what="what read gives")
    require(bench.pool.read(0, _PAGES[:0]).shape == (0, 2), "reading no pages gave some")


@case("pool", _LAYOUTS)
def write_takes_the_shared_format(rig: Rig, *sizes: int) -> None:
    """Also in the middle of a page: appending goes on from what another backend has written."""
    bench = _Bench(rig, *sizes)
    pages = bench.records()
    bench.pool.write(1, _PAGES, rig.guarded(pages))
    bench.pool.write(0, _PAGES, rig.guarded(pages[::-1]))
    bench.holds(1, _PAGES, pages, "after write and read")
    for appended in (0, 5):
        bench.attend(1, _PAGES, appended)
    bench.holds(0, _PAGES, pages[::-1], "of another layer")


@case("pool", _LAYOUTS)
def copy_and_resize_keep_every_layer(rig: Rig, *sizes: int) -> None:
    bench = _Bench(rig, *sizes)
    layers = [bench.records(), bench.records()[::-1]]
    for layer, pages in enumerate(layers):
        bench.pool.write(layer, _PAGES, pages)
    moved = np.array([1, 0, 2], np.int32)
    bench.pool.copy(4, 1)
    bench.pool.copy(3, 2)

    def intact() -> None:
        for layer, pages in enumerate(layers):
            bench.holds(layer, moved, pages, "after copy and resize")

    for size in (4, 40, 8):
        rig.each_allocation_failing(lambda: bench.pool.resize(size), intact)  # noqa: B023
        intact()
    bench.attend(0, moved, 0)


@case("native-call", itertools.islice(_LAYOUTS, 2))
def writes_only_its_output(rig: Rig, *sizes: int) -> None:
    """The function pointer that a session calls. Here the output has guards too."""
    bench = _Bench(rig, *sizes)
    if not isinstance(bench.pool, native.NativePool):
        raise Skipped(f"not applicable, as backend {rig.choice.name} has no native function and needs none")
    binding, plan = bench.pool.bind(1, bench.spec), bench.plan(_PAGES, bench.length)
    bench.pool.enter(plan)
    block = rig.allocator.allocate(bench.length * 4 * bench.spec.value_dim * 4, "host")
    rig.closing.callback(rig.allocator.free, block)
    out = block.data.view(np.float32).reshape(bench.length, 4, -1)
    call = native.pack_call(bench.spec, bench.q, bench.k, bench.v, out)
    function = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)(binding.function)
    refusal = function(binding.argument, call)
    require(refusal is None, f"the native function refused the call: {refusal}")
    bench.expect(out)
