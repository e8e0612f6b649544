"""Sample programs on the CPU's executable, and the interpreter as an executable."""

from contextlib import closing

import numpy as np

from edgeattn.plugin import HostAllocator, PageLayout, SequencePlan, StepPlan, Target
from edgeattn.plugin.compiling import Attending
from edgeattn.program.ops import Attend
from edgeattn.testing import expected
from edgeattn.testing.samples import EveryOp
from edgeattn_cpu import CpuBackend

SPEC = EveryOp.spec


def compiled(program, files, threads=1, allocators=None):
    allocators = allocators or (HostAllocator(), HostAllocator())
    return closing(CpuBackend().compile(program, files, [SPEC], allocators, Target(0, threads)))


def new_pool(threads=1, allocator=None, pages=5):
    pool = CpuBackend().pool(
        PageLayout(2, 2, 10, 5, "float32"), allocator or HostAllocator(), Target(0, threads)
    )
    pool.resize(pages)
    return pool


def attending(pool, tokens):
    """A step that starts a sequence."""
    plan = StepPlan((SequencePlan(tokens, tokens, tokens, 0, np.arange(-(-tokens // 64), dtype=np.int32)),))
    return Attending(pool, plan, SPEC.with_rotation(EveryOp.rope.at(np.arange(tokens))), {0: 1})


class Interpreted:
    """An executable that gives each op to the interpreter, and each attention to its pool."""

    def __init__(self, program, files):
        self.program, self.files = program, files

    def run(self, routine, host, attendings):
        routine, rows = self.program.routines[routine], {}
        for name, op in routine.ops.items():
            if isinstance(op, Attend):
                rows[name] = self._attend(op, rows[op.x].astype(np.float32), attendings)
            else:
                rows[name] = expected.op_result(op, rows, self.files, host)
        return {name: rows[each.source].astype(np.float32) for name, each in routine.outputs.items()}

    def close(self):
        pass

    def _attend(self, op, x, attendings):
        own = next(each for each in attendings if op.index in each.layers)
        heads = expected.split_heads(x, own.spec)
        return own.pool.attend(own.plan, own.layers[op.index], own.spec, *heads).reshape(len(x), -1)


def error(result, right):
    assert result.shape == right.shape
    return np.linalg.norm(result - right) / np.linalg.norm(right)
