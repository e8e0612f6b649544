"""Workloads that tests run in a process of their own, under a tool or on another driver.

    python workloads.py BACKEND WORKLOAD [ARGUMENT ...]

They build kernels directly, with no self-test, which an emulator would take minutes over.
"""

import gc
import json
import sys
import weakref
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgeattn.decode.decoder import Decoder
from edgeattn.gpu.attention import first_that_builds
from edgeattn.gpu.device import load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model import recurrent as recurrent_layers
from edgeattn.gpu.model import selection
from edgeattn.gpu.model.recurrent_trial import RecurrentTrial
from edgeattn.gpu.model.tiling import MatMulKind, arithmetics, tiles
from edgeattn.gpu.model.trial import ProgramTrial
from edgeattn.gpu.pool import GpuPool
from edgeattn.gpu.selection import Selector
from edgeattn.gpu.tiling import ROLES, Shape
from edgeattn.gpu.trial import Trial
from edgeattn.op import AttentionSpec, Rope, reference
from edgeattn.plugin import HostAllocator, PageLayout, SequencePlan, StepPlan, ageing, records
from edgeattn.plugin.registry import registry
from edgeattn.program.fused import Fused

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def pool_for(gpu, spec, page_size, pages, staged=False):
    layout = PageLayout(1, spec.kv_heads, spec.head_dim, spec.value_dim, spec.kv, page_size)
    features = None if staged else gpu.description.features
    pool = GpuPool(gpu, layout, HostAllocator(), lambda shape: first_that_builds(gpu, shape, features))
    pool.resize(pages)
    return pool


def features(gpu, *kvs):
    """The self-test with all of the device's features, which it prints."""
    for kv in kvs:
        shape = Shape(kv, 64, 3, 42, 22)
        Trial(gpu, shape, first_that_builds(gpu, shape, gpu.description.features)).check()
    print(json.dumps(gpu.description.features))


def everything(gpu, kv, way):
    """Every kernel, as small as can be: growth, a copy, and a mixed batch with all options."""
    spec = AttentionSpec(4, 2, 6, 5, 0.4, kv, causal=True, window=530, softcap=3.0)
    spec = replace(
        spec, alibi=np.float32([0, 0.01, 0.02, 0.03]), sinks=normal(4), mask=rng.random((1, 1, 1, 540)) < 0.9
    )
    lengths, tables = (540, 19), (np.arange(34, dtype=np.int32)[::-1], np.int32([35, 34]))
    q, k, v = ([normal(length, heads, dim) for length in lengths] for heads, dim in ((4, 6), (2, 6), (2, 5)))
    rope = Rope.from_theta(4)
    with closing(pool_for(gpu, spec, 16, 34, staged=way == "staged")) as pool:
        past = StepPlan((SequencePlan(0, 539, 539, 0, tables[0]),))
        turned = [[rope.at(np.arange(len(each))).apply(each) for each in x] for x in (q, k)]
        pool.attend(past, 0, replace(spec, mask=None), q[0][:0], turned[1][0][:539], v[0][:539])
        pool.resize(37)
        pool.copy(0, 36)
        pool.write(0, np.int32([0]), pool.read(0, np.int32([36])))
        plan = StepPlan((SequencePlan(1, 1, 540, 0, tables[0]), SequencePlan(19, 19, 19, 0, tables[1])))
        new = (np.concatenate([x[0][539:], x[1]]) for x in (q, k, v))
        out = pool.attend(plan, 0, replace(spec, rotation=rope.at(np.r_[539, 0:19])), *new)
    for index, rows in enumerate((out[:1], out[1:])):
        inputs = (turned[0][index][-len(rows) :], turned[1][index], v[index])
        right = reference.attention(*(x.transpose(1, 0, 2)[None] for x in inputs), spec)[0].transpose(1, 0, 2)
        assert np.linalg.norm(rows - right) < 2.5e-2 * np.linalg.norm(right)


def aged_pages(gpu, way):
    """An int4 cache's kernels: appending, ageing, and a mixed batch over both types of page."""
    spec = AttentionSpec(4, 2, 8, 6, 0.4, "int4", causal=True)
    q, k, v = normal(6, 4, 8), normal(75, 2, 8), normal(75, 2, 6)
    with closing(pool_for(gpu, spec, 16, 5, staged=way == "staged")) as pool:
        table = np.arange(5, dtype=np.int32)
        pool.attend(StepPlan((SequencePlan(0, 70, 70, 0, table),)), 0, spec, q[:0], k[:70], v[:70])
        pool.aged.resize(3)
        pool.age(table[1:4], np.int32([2, 0, 1]))
        table[1:4] = ~np.int32([2, 0, 1])
        plan = StepPlan((SequencePlan(5, 5, 75, 0, table), SequencePlan(1, 0, 40, 0, table[:3])))
        out = pool.attend(plan, 0, spec, q, k[70:], v[70:])
        held = records.decode(ageing.read(pool, pool._layout, 0, table))
    for x, given in zip(held, (k, v), strict=True):
        assert np.linalg.norm(x[:75] - given) < 0.1 * np.linalg.norm(given)
    for rows, length in ((slice(5), 75), (slice(5, 6), 40)):
        inputs = (q[rows], *(x[:length] for x in held))
        right = reference.attention(*(x.transpose(1, 0, 2)[None] for x in inputs), spec)[0].transpose(1, 0, 2)
        assert np.linalg.norm(out[rows] - right) < 2.5e-2 * np.linalg.norm(right)


def as_on(gpu, vendor, dot, workload, *arguments):
    """That workload with a vendor's tiles, and a dot product spelt out for an OpenCL driver that has none."""
    from edgeattn_opencl import device

    real = device.source
    prefix = b"""
        #define cl_khr_integer_dot_product 1
        int added(int4 x) { return x.x + x.y + x.z + x.w; }
        #define dot_4x8packed_ss_int(a, b) added(convert_int4(as_char4(a)) * convert_int4(as_char4(b)))
        #define dot_4x8packed_su_int(a, b) added(convert_int4(as_char4(a)) * convert_int4(as_uchar4(b)))
    """
    device.source = lambda variant: prefix + real(variant)
    gpu.description = replace(gpu.description, vendor=vendor, features=(dot,))
    globals()[workload](gpu, *arguments)


def every_op(gpu, bits, role):
    """Of a program, with the tile that a phone starts from for this role. Decode gets uneven sizes."""
    kind = MatMulKind(int(bits), role == "prefill", int(bits) <= 8)
    tile = tiles(kind, role, replace(gpu.description, software=False))[0]
    ProgramTrial(gpu, kind, dict.fromkeys(ROLES, tile)).check(wide=40, counts=[1 + 4 * (role == "prefill")])


def recurrent(gpu, key_dim):
    """The self-test of both kernels. Its prompt takes two dispatches, and the second goes on in place."""
    recurrent_layers._MOST_ROWS = 32
    RecurrentTrial(gpu, [4], [int(key_dim)]).check()


def rounded_matmuls(gpu, bits, *wanted):
    """The self-test of these arithmetics, or of all that the device has, on a phone's tiles. Prints them."""
    hardware, tested = replace(gpu.description, software=False), set()
    for kind in (MatMulKind(int(bits), regular, True) for regular in (True, False)):
        for arithmetic in wanted or arithmetics(kind, hardware):
            every = {role: tiles(kind, role, hardware) for role in ROLES}
            own = {
                role: next((x for x in xs if x.arithmetic == arithmetic), xs[0]) for role, xs in every.items()
            }
            ProgramTrial(gpu, kind, own).check(wide=600, counts=[1, 9])
            tested.add(own["prefill"].arithmetic)
    print(json.dumps(sorted(tested)))


def one_token(gpu, folder, keys):
    """A decoder's step over pages that the host wrote, on a real GPU's tiles. Prints the model's bytes."""
    hardware = replace(gpu.description, software=False)
    selection._tiles = lambda _, __, kind, ___: {role: tiles(kind, role, hardware)[0] for role in ROLES}
    Selector.kernels = lambda _, gpu, layers, shape: first_that_builds(gpu, shape, ())
    Selector.verdict = lambda _: "not run"
    decoder = Decoder(Fused.read(Path(folder)), backend="opencl")
    cache = decoder.manager.new()
    with decoder.manager.uneven_step([(cache, int(keys) - 1, 0)]) as step:
        for layer in range(decoder.report.fused):
            pool, number, plan = step.place(layer)
            pages, layout = plan.sequences[0].pages, pool._layout
            pool.write(number, pages, np.ones((len(pages), layout.kv_heads), layout.record))
        step.ran_natively()
    decoder.forward([(cache, [5])])
    print(f"bytes: {decoder.executor.weight_nbytes + decoder.manager.nbytes}", flush=True)


def validated(gpu, workload, *arguments):
    """That workload on a device that is then destroyed, and a buffer of no bytes, which Vulkan forbids."""
    own = Gpu(load_driver("edgeattn_vulkan.driver"), 0)
    globals()[workload](own, *arguments)
    device = weakref.ref(own.device)
    del own
    gc.collect()
    assert device() is None
    import vulkan

    info = vulkan.VkBufferCreateInfo(size=0, usage=vulkan.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT)
    vulkan.vkCreateBuffer(gpu.device._device, info, None)


def one_step(gpu, kv, *sizes):
    """Attention over pages that the host wrote, so that only its kernels run. Prints their bytes."""
    heads, kv_heads, dim, queries, keys = map(int, sizes)
    spec = AttentionSpec(heads, kv_heads, dim, dim, dim**-0.5, kv, causal=queries == 1)
    pages = np.arange(keys // 64, dtype=np.int32)
    with closing(pool_for(gpu, spec, 64, len(pages))) as pool:
        layout, nbytes = pool._layout, 0
        aged = np.arange(len(due := layout.due_to_age(keys)), dtype=np.int32)
        pool.aged.resize(len(aged))
        pages[due] = ~aged
        for store, own, record in (
            (pool, pages[pages >= 0], layout.record),
            (pool.aged, aged, layout.aged_record),
        ):
            store.write(0, own, ones := np.ones((len(own), kv_heads), record))
            nbytes += ones.nbytes
        plan = StepPlan((SequencePlan(queries, 1, keys, 0, pages),))
        pool.attend(
            plan, 0, spec, normal(queries, heads, dim), normal(1, kv_heads, dim), normal(1, kv_heads, dim)
        )
    print(f"bytes: {nbytes}", flush=True)


if __name__ == "__main__":
    backend, workload, *arguments = sys.argv[1:]
    globals()[workload](registry().backends[backend].gpu(0), *arguments)
