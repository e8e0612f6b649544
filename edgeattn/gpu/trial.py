"""A small workload with known answers, on which the self-test and the tuner try a choice of kernels."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

from edgeattn.errors import Unsupported
from edgeattn.gpu.attention import AttentionKernels
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.pool import GpuPool
from edgeattn.gpu.tiling import Role, Shape
from edgeattn.op import STORAGE, Array, AttentionSpec, Rope, reference
from edgeattn.op.rounding import ceil_div
from edgeattn.plugin import HostAllocator, PageLayout, SequencePlan, StepPlan, ageing, records

_KV_HEADS = 2
_TIMED_SECONDS = 0.08
_AGEING_LIMIT = 0.04  # a code that is nearly halfway between two steps may go either way


def least_seconds(run: Callable[[], object]) -> float:
    """Of four runs, or of more where they are so short that waking a device or a thread would decide."""
    times: list[float] = []
    while len(times) < 4 or sum(times) < _TIMED_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


class Trial:
    def __init__(self, gpu: Gpu, shape: Shape, kernels: AttentionKernels) -> None:
        self._gpu = gpu
        self._shape = shape
        self._kernels = kernels
        self._random = np.random.default_rng(0)
        dims = (shape.head_dim, shape.value_dim)
        self._layout = PageLayout(1, _KV_HEADS, *dims, shape.kv, shape.page_size)
        self._spec = AttentionSpec(_KV_HEADS * shape.group, _KV_HEADS, *dims, dims[0] ** -0.5, shape.kv, True)

    def check(self) -> None:
        """A prefill and then a decode, plain and with every option. Raises Unsupported for a wrong result."""
        tokens, heads = 530, self._spec.heads
        options = replace(
            self._spec,
            window=520,
            softcap=4.0,
            alibi=np.linspace(0, 0.02, heads, dtype=np.float32),
            sinks=self._normal(heads),
            output_scale=2.0,
            mask=self._random.random((1, 1, 1, tokens)) < 0.9,
        )
        rope = Rope.from_theta(max(self._shape.head_dim, 2))
        for spec, turns in ((self._spec, False), (options, self._shape.head_dim > 1)):
            q, k, v = self._inputs(tokens)
            turn = rope.at(np.arange(tokens)).apply if turns else np.array
            right_q, right_k, right_v = turn(q), turn(k), v.copy()
            with closing(self._pool(tokens)) as pool:
                start, pages = 0, self._table(tokens)
                for role, end in ((None, tokens - 16), ("prefill", tokens - 1), ("decode", tokens)):
                    rows, start = slice(start, end), end
                    own = replace(spec, rotation=rope.at(np.arange(tokens)[rows])) if turns else spec
                    asked = q[rows] if role else q[:0]
                    plan = self._plan(len(asked), len(k[rows]), end, pages)
                    out = pool.attend(plan, 0, own, asked, k[rows], v[rows])
                    if role:
                        self._compare(role, out, spec, right_q[rows], right_k[:end], right_v[:end])
                    elif STORAGE[spec.kv].ages:
                        pages = self._age(pool, end, pages)
                        aged = np.repeat(pages < 0, self._shape.page_size)[:tokens]
                        right_k[aged], right_v[aged] = self._checked_aged(pool, pages)

    def seconds(self, role: Role) -> float:
        """At a context where the kernel outweighs its launch."""
        small = self._gpu.description.software
        keys, queries = (4096, 1) if role == "decode" else (1024, 256)
        keys, queries = (keys // 2, ceil_div(queries, 4)) if small else (keys, queries)
        q, k, v = self._inputs(keys)
        with closing(self._pool(keys)) as pool:
            pool.attend(self._plan(0, keys, keys, pages := self._table(keys)), 0, self._spec, q[:0], k, v)
            plan = self._plan(queries, 0, keys, self._age(pool, keys, pages))
            return least_seconds(lambda: pool.attend(plan, 0, self._spec, q[:queries], k[:0], v[:0]))

    def _age(self, pool: GpuPool, length: int, pages: Array) -> Array:
        """Returns the new table."""
        due, pages = np.array(self._layout.due_to_age(length), np.int32), pages.copy()
        if len(due):
            pool.aged.resize(len(due))
            pool.age(pages[due], due - due[0])
            pages[due] = ~(due - due[0])
        return pages

    def _checked_aged(self, pool: GpuPool, pages: Array) -> tuple[Array, Array]:
        """The keys and values that have aged. Their int8 pages are still there to compare with."""
        layout, sources = self._layout, np.flatnonzero(pages < 0)
        held = records.decode(ageing.read(pool, layout, 0, pages[sources]))
        expected = records.decode(ageing.widened(ageing.age(pool.read(0, sources), layout), layout))
        for x, right in zip(held, expected, strict=True):
            if not (error := np.linalg.norm(x - right) / np.linalg.norm(right)) <= _AGEING_LIMIT:
                raise Unsupported(f"an aged page is wrong by {error:.2g}, where {_AGEING_LIMIT:g} is allowed")
        return held

    def _compare(self, role: str, out: Array, spec: AttentionSpec, *qkv: Array) -> None:
        q, k, v = (x.transpose(1, 0, 2)[None] for x in qkv)
        expected = reference.attention(q, k, v, spec)[0].transpose(1, 0, 2)
        error = np.linalg.norm(out - expected) / np.linalg.norm(expected)
        if not error <= (limit := reference.LIMITS[spec.kv]):
            raise Unsupported(
                f"{spec.kv} {role} with {spec.heads} heads over {spec.kv_heads} is wrong by {error:.2g}, "
                f"where {limit:g} is allowed"
            )

    def _normal(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, np.float32)

    def _inputs(self, tokens: int) -> tuple[Array, Array, Array]:
        spec = self._spec
        return (
            self._normal(tokens, spec.heads, spec.head_dim),
            self._normal(tokens, spec.kv_heads, spec.head_dim),
            self._normal(tokens, spec.kv_heads, spec.value_dim),
        )

    def _pool(self, tokens: int) -> GpuPool:
        pool = GpuPool(self._gpu, self._layout, HostAllocator(), lambda _: self._kernels)
        pool.resize(ceil_div(tokens, self._shape.page_size))
        return pool

    def _table(self, tokens: int) -> Array:
        return np.arange(ceil_div(tokens, self._shape.page_size), dtype=np.int32)

    def _plan(self, queries: int, appended: int, length: int, table: Array) -> StepPlan:
        pages = table[: ceil_div(length, self._shape.page_size)]
        return StepPlan((SequencePlan(queries, appended, length, 0, pages),))
