"""Small programs with random weights of uneven sizes, built in NumPy alone."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgeattn.op import Array, AttentionSpec, Rope
from edgeattn.op.rounding import ceil_div
from edgeattn.program.ops import (
    FUNCTIONS,
    Activation,
    Attend,
    Convolve,
    DeltaRule,
    Elementwise,
    Gather,
    Input,
    Join,
    MatMul,
    Norm,
    Op,
    Output,
    Program,
    Recurrent,
    Routine,
)
from edgeattn.program.weights import Blocks, Constants, Files, Matrix, TensorRef


class Sample:
    """Weights in one format, and the ops that read them. It has an attention for each of `windows`."""

    spec = AttentionSpec(4, 2, 10, 5, 0.3, causal=True)
    windows: tuple[int | None, ...] = (None,)
    rope = Rope((1, 0.1, 0.01))

    def __init__(self, bits: int, *, zeros: bool = True, quantizes: bool = False, seed: int = 0) -> None:
        """`zeros`: blocks have zero points. `quantizes`: activations may be quantized to int8."""
        self.bits, self.zeros, self.quantizes = bits, zeros, quantizes
        self.random, self.constants = np.random.default_rng(seed), Constants()
        self.ops: dict[str, Op] = {}

    def program(self, outputs: Iterable[str] = ("head",)) -> Program:
        named = {name: Output(name, "float32", None) for name in outputs}
        return Program((Routine(self.ops, named, TensorRef("", 0, "uint8", (0,))),))

    @property
    def specs(self) -> list[AttentionSpec]:
        return [replace(self.spec, window=window) for window in self.windows]

    @property
    def recurrent(self) -> dict[str, Recurrent]:
        """In the order of their states."""
        return {name: op for name, op in self.ops.items() if isinstance(op, Recurrent)}

    @property
    def state_sizes(self) -> list[int]:
        return [math.prod(op.state_shape) for op in self.recurrent.values()]

    @property
    def files(self) -> Files:
        return Files(Path(), bytes(self.constants.data))

    def matrix(
        self, outputs: int, inputs: int, block: int = 32, *, zeros: bool = True, scales: str = "float32"
    ) -> Matrix:
        if self.bits > 8:
            return self.floats(outputs, inputs, self.bits)
        count, add = ceil_div(inputs, block), self.constants.add
        codes, points = (
            add(self.random.integers(0, 256, (outputs, ceil_div(n * self.bits, 8)), np.uint8))
            for n in (count * block, count)
        )
        sizes = add((inputs**-0.5 * 2 ** (1 - self.bits) * self.normal(outputs, count)).astype(scales))
        blocks = Blocks(self.bits, block, sizes, points if zeros and self.zeros else 1 << self.bits - 1)
        return Matrix(codes, inputs, 0, outputs, blocks=blocks)

    def floats(self, outputs: int, inputs: int, bits: int = 32, *, transposed: bool = False) -> Matrix:
        values = (inputs**-0.5 * self.normal(outputs + 2, inputs)).astype(f"float{bits}")
        stored = self.constants.add(values.T if transposed else values)
        return Matrix(stored, inputs, 2, outputs + 2, transposed)

    def vector(self, size: int) -> TensorRef:
        return self.constants.add(self.normal(size))

    def convolve(self, x: str, taps: int, columns: int, state: int, *, plain: bool = False) -> Convolve:
        weights = self.constants.add(taps**-0.5 * self.normal(taps, columns))
        return Convolve(x, weights, state, *(() if plain else (self.vector(columns), Activation("silu"))))

    def delta_rule(self, x: str, gates: str, sizes: tuple[int, int, int, int], state: int) -> DeltaRule:
        """`sizes` are the key heads, value heads, key_dim and value_dim. Heads forget at unequal rates."""
        rates = self.constants.add(-np.geomspace(0.01, 16, sizes[1], dtype=np.float32))
        return DeltaRule(x, gates, *sizes, rates, self.vector(sizes[1]), 1e-6, sizes[2] ** -0.5, state)

    def normal(self, *shape: int) -> Array:
        return self.random.standard_normal(shape, np.float32)


class EveryOp(Sample):
    """Every op with every option."""

    def __init__(
        self, bits: int, *, zeros: bool = True, quantizes: bool = False, seed: int = 0, wide: int = 150
    ) -> None:
        super().__init__(bits, zeros=zeros, quantizes=quantizes, seed=seed)
        matrix, vector, table = self.matrix, self.vector, self.matrix(45, 70)
        gate, silu = (matrix(wide, 70), matrix(wide, 70, zeros=False)), Activation("silu")
        mixed = (
            matrix(30, wide, 16),
            self.floats(7, wide, transposed=True),
            matrix(50, wide, 128).part(9, 42),
        )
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

    def host(self, rows: int) -> dict[str, Array]:
        indices = self.random.integers(-48, 48, rows)
        return {"x": self.normal(3, 70), "indices": indices, "rows": np.arange(rows)}


class RecurrentOps(Sample):
    """Convolutions and delta rules, each on inputs of its own, in sizes around those of vectors and tasks."""

    CONVOLUTIONS = ((4, 70), (2, 1), (3, 531), (16, 32))
    DELTA_RULES = ((2, 4, 10, 37), (1, 1, 1, 1), (1, 3, 128, 128), (1, 1, 256, 5), (1, 1, 3, 256))

    def __init__(self, seed: int = 0) -> None:
        super().__init__(32, seed=seed)
        for state, (taps, columns) in enumerate(self.CONVOLUTIONS):
            x = self._input(f"x{state}", columns)
            self.ops[f"convolve{state}"] = self.convolve(x, taps, columns, state, plain=state % 2 == 1)
        for state, sizes in enumerate(self.DELTA_RULES, len(self.CONVOLUTIONS)):
            key_heads, value_heads, key_dim, value_dim = sizes
            x = self._input(f"x{state}", 2 * key_heads * key_dim + value_heads * value_dim)
            gates = self._input(f"gates{state}", 2 * value_heads)
            self.ops[f"delta{state}"] = self.delta_rule(x, gates, sizes, state)

    def host(self, rows: int) -> dict[str, Array]:
        return {name: self.normal(rows, op.width) for name, op in self.ops.items() if isinstance(op, Input)}

    def _input(self, name: str, width: int) -> str:
        self.ops[name] = Input(name, width)
        return name


class SmallDecoder(Sample):
    """Layers between an embedding and its tied head. The host gives "ids", and the "rows" of logits."""

    spec = AttentionSpec(4, 2, 32, 32, 32**-0.5, causal=True)
    rope = Rope.from_theta(32)
    vocab_size, hidden = 101, 72

    def __init__(self, bits: int, *, zeros: bool = True, quantizes: bool = False, seed: int = 0) -> None:
        super().__init__(bits, zeros=zeros, quantizes=quantizes, seed=seed)
        table = self.matrix(self.vocab_size, self.hidden)
        self.ops = {"embedding": Gather((table,), "ids")}
        self.ops["last"] = Gather((self.layers("embedding"),), "rows")
        self.ops["head"] = self.normed("last", table)

    def layers(self, x: str) -> str:
        """Add their ops, and return the last one's name."""
        for layer in range(len(self.windows)):
            x = self.feed_forward(self.attention(x, layer), layer)
        return x

    def attention(self, x: str, index: int, *, shared: bool = False) -> str:
        spec, (qkv, attend, out) = self.specs[index], (f"{op}{index}" for op in ("qkv", "attend", "out"))
        heads = (spec.heads,) if shared else (spec.heads, spec.kv_heads, spec.kv_heads)
        self.ops[qkv] = self.normed(x, *(self.matrix(count * spec.head_dim, self.hidden) for count in heads))
        self.ops[attend] = Attend(qkv, index, shared=shared)
        self.ops[out] = self.added(attend, spec.heads * spec.value_dim, x)
        return out

    def feed_forward(self, x: str, layer: int, wide: int = 100) -> str:
        halves = self.matrix(wide, self.hidden), self.matrix(wide, self.hidden)
        self.ops[f"gate{layer}"] = self.normed(x, *halves, gate=Activation("silu"))
        self.ops[f"down{layer}"] = self.added(f"gate{layer}", wide, x)
        return f"down{layer}"

    def normed(self, x: str, *matrices: Matrix, gate: Activation | None = None) -> MatMul:
        return MatMul(
            x, matrices, 1e-5, self.vector(self.hidden), None, gate, bool(gate), None, self.quantizes
        )

    def added(self, x: str, inputs: int, residual: str) -> MatMul:
        matrix = self.matrix(self.hidden, inputs)
        return MatMul(x, (matrix,), residual=residual, quantizes_activations=self.quantizes)


class SmallLlama(SmallDecoder):
    """Three layers, one with a window."""

    windows = (None, 37, None)


class SmallHybrid(SmallDecoder):
    """A delta net as in Qwen3.5, an attention, and a convolution as in LFM2."""

    def layers(self, x: str) -> str:
        ops, hidden, qkv, values = self.ops, self.hidden, 2 * 2 * 24 + 4 * 20, 4 * 20
        ops["projected"] = self.normed(x, self.matrix(qkv, hidden))
        ops["convolved"] = self.convolve("projected", 4, qkv, 0)
        ops["gates"] = self.normed(x, self.matrix(4, hidden), self.matrix(4, hidden))
        ops["delta"] = self.delta_rule("convolved", "gates", (2, 4, 24, 20), 1)
        ops["delta out"] = self.added("delta", values, x)
        x = self.attention("delta out", 0)
        ops["short"] = self.convolve(x, 3, hidden, 2, plain=True)
        ops["short out"] = self.added("short", hidden, x)
        return self.feed_forward("short out", 0)


class SmallSharing(SmallDecoder):
    """As in Gemma 4: heads are larger where there is no window, and the last two layers have no keys."""

    windows = (37, 37, None, 37, None)
    rope = Rope.from_theta(16)

    def __init__(self, local_dim: int, global_dim: int, seed: int = 0) -> None:
        self._dims = [local_dim if window else global_dim for window in self.windows]
        super().__init__(32, seed=seed)

    @property
    def specs(self) -> list[AttentionSpec]:
        pairs = zip(self._dims, self.windows, strict=True)
        return [AttentionSpec(3, 1, dim, dim, dim**-0.5, causal=True, window=window) for dim, window in pairs]

    def layers(self, x: str) -> str:
        for index in range(len(self.windows)):
            x = self.attention(x, index, shared=index >= 3)
        return self.feed_forward(x, 0)
