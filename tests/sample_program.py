"""A small program with every op and option, on uneven sizes, and the interpreter as an executable."""

from contextlib import closing
from pathlib import Path

import numpy as np

from edgeattn.op import AttentionSpec, Rotation
from edgeattn.plugin import HostAllocator, PageLayout, SequencePlan, StepPlan, Target
from edgeattn.plugin.compiling import Attending
from edgeattn.program.interpreter import interpret
from edgeattn.program.ops import (
    FUNCTIONS,
    Activation,
    Attend,
    Elementwise,
    Gather,
    Input,
    Join,
    MatMul,
    Norm,
    Output,
    Program,
    Routine,
    operands,
)
from edgeattn.program.weights import Blocks, Constants, Files, Matrix, TensorRef
from edgeattn_cpu import CpuBackend

SPEC = AttentionSpec(4, 2, 10, 5, 0.3, causal=True)


class Sample:
    def __init__(self, bits, wide=150, quantizes=False):
        self.bits, self.random, self.constants = bits, np.random.default_rng(0), Constants()
        matrix, vector, table = self.matrix, self.vector, self.matrix(45, 70)
        gate, silu = (matrix(wide, 70), matrix(wide, 70, zeros=False)), Activation("silu")
        mixed = (matrix(30, wide, 16), self.floats(7, wide, turned=True), matrix(50, wide, 128).part(9, 42))
        self.ops = {
            "input": Input("x", 70),
            "table": Gather((table, "input"), "indices"),
            "gate": MatMul("table", gate, 1e-5, vector(70), vector(2 * wide), silu, True, None, quantizes),
            "matmul": MatMul("gate", mixed, residual="table", quantizes_activations=quantizes),
            "norm": Norm("matmul", 70, 70, 1e-5, True, vector(70), vector(70), residual="table"),
            "heads": Norm("norm", 20, 40, 1e-6, False, vector(70)),
            "join": Join((("heads", 5, 70), ("table", 0, 5))),
            "qkv": MatMul("join", (matrix(32, 70), matrix(38, 70)), gain=vector(70)),
            "attend": Attend("qkv", 0),
            "out": MatMul("attend", (matrix(70, 20),), residual="join"),
        }
        for name in FUNCTIONS:
            self.ops[name] = Elementwise("out", Activation(name, 3.0, 0.5), "norm", vector(70), vector(70))
        self.ops["last"] = Gather(("gelu",), "rows")
        cap = Activation("tanh", 0.5, 2.0)
        self.ops["head"] = MatMul(
            "last", (table,), None, None, vector(45), cap, quantizes_activations=quantizes
        )

    def program(self, outputs=("head",)):
        named = {name: Output(name, "float32", None) for name in outputs}
        return Program((Routine(self.ops, named, TensorRef("", 0, "uint8", (0,))),))

    @property
    def files(self):
        return Files(Path(), bytes(self.constants.data))

    def host(self, rows):
        indices = self.random.integers(-48, 48, rows)
        return {"x": self.normal(3, 70), "indices": indices, "rows": np.arange(rows)}

    def matrix(self, outputs, inputs, block=32, zeros=True):
        if self.bits > 8:
            return self.floats(outputs, inputs, self.bits)
        count, add = -(-inputs // block), self.constants.add
        codes, points = (
            add(self.random.integers(0, 256, (outputs, -(-n * self.bits // 8)), np.uint8))
            for n in (count * block, count)
        )
        scales = add(inputs**-0.5 * 2 ** (1 - self.bits) * self.normal(outputs, count))
        blocks = Blocks(self.bits, block, scales, points if zeros else 1 << self.bits - 1)
        return Matrix(codes, inputs, 0, outputs, blocks=blocks)

    def floats(self, outputs, inputs, bits=32, turned=False):
        values = (inputs**-0.5 * self.normal(outputs + 2, inputs)).astype(f"float{bits}")
        return Matrix(self.constants.add(values.T if turned else values), inputs, 2, outputs + 2, turned)

    def vector(self, size):
        return self.constants.add(self.normal(size))

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)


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
    angles = np.outer(np.arange(tokens), [1, 0.1, 0.01]).astype(np.float32)
    spec = AttentionSpec(**vars(SPEC) | {"rotation": Rotation(np.cos(angles), np.sin(angles))})
    return Attending(pool, plan, spec, {0: 1})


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
                reads = {x: Input(f"rows of {x}", rows[x].shape[1]) for x in operands(op)}
                given = {f"rows of {x}": rows[x] for x in reads}
                rows[name] = interpret(reads | {name: op}, self.files, {**host, **given})[name]
        return {name: rows[each.source].astype(np.float32) for name, each in routine.outputs.items()}

    def close(self):
        pass

    def _attend(self, op, x, attendings):
        own = next(each for each in attendings if op.index in each.layers)
        spec = own.spec
        q, k, v = np.split(x, np.cumsum([spec.heads, spec.kv_heads]) * spec.head_dim, axis=1)
        heads = (
            y.reshape(len(x), n, -1)
            for y, n in zip((q, k, v), (spec.heads, *[spec.kv_heads] * 2), strict=True)
        )
        return own.pool.attend(own.plan, own.layers[op.index], spec, *heads).reshape(len(x), -1)


def error(result, right):
    assert result.shape == right.shape
    return np.linalg.norm(result - right) / np.linalg.norm(right)
