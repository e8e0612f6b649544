"""Workloads that tests run in a process of their own, under a tool or on another driver.

    python workloads.py BACKEND WORKLOAD [ARGUMENT ...]

They build kernels directly, with no self-test, which an emulator would take minutes over.
"""

import json
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np

from edgeattn.gpu.attention import first_that_builds
from edgeattn.gpu.pool import GpuPool
from edgeattn.gpu.tiling import Shape
from edgeattn.gpu.trial import Trial
from edgeattn.op import AttentionSpec, Rope, reference
from edgeattn.plugin import HostAllocator, PageLayout, SequencePlan, StepPlan
from edgeattn.plugin.registry import registry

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


def validated(gpu, kv, way):
    """`everything`, and then a buffer of no bytes, which Vulkan forbids."""
    everything(gpu, kv, way)
    import vulkan

    info = vulkan.VkBufferCreateInfo(size=0, usage=vulkan.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT)
    vulkan.vkCreateBuffer(gpu.device._device, info, None)


def one_step(gpu, kv, *sizes):
    """Attention over pages that the host wrote, so that only its kernels run. Prints their bytes."""
    heads, kv_heads, dim, queries, keys = map(int, sizes)
    spec = AttentionSpec(heads, kv_heads, dim, dim, dim**-0.5, kv, causal=queries == 1)
    pages = np.arange(keys // 64, dtype=np.int32)
    with closing(pool_for(gpu, spec, 64, len(pages))) as pool:
        records = np.ones((len(pages), kv_heads), PageLayout(1, kv_heads, dim, dim, kv).record)
        pool.write(0, pages, records)
        plan = StepPlan((SequencePlan(queries, 1, keys, 0, pages),))
        pool.attend(
            plan, 0, spec, normal(queries, heads, dim), normal(1, kv_heads, dim), normal(1, kv_heads, dim)
        )
    print(f"cache bytes: {records.nbytes}", flush=True)


if __name__ == "__main__":
    backend, workload, *arguments = sys.argv[1:]
    globals()[workload](registry().backends[backend].gpu(0), *arguments)
