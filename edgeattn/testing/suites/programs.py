"""Whole programs, for a backend that compiles them.

Each op is held to float64 on the operands that the backend itself computed, so errors do not add up.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from edgeattn.op import Array
from edgeattn.program.ops import Attend, Gather, Input, MatMul, Op, Recurrent
from edgeattn.testing import compare, expected
from edgeattn.testing.case import case
from edgeattn.testing.compare import require
from edgeattn.testing.compiled import CompiledSample
from edgeattn.testing.mirror import Mirror, Tokens
from edgeattn.testing.rig import Rig
from edgeattn.testing.samples import EveryOp, Sample, SmallLlama

LIMIT = 1e-4
QUANTIZED_LIMIT = 4e-2  # where activations may be quantized to int8
AXES = ("row", "column")

FORMATS = (
    *("int4+quantized", "int8+zeros", "float16", "float32", "int4", "int4+zeros", "int4+zeros+quantized"),
    *("int8", "int8+quantized", "int8+zeros+quantized"),
)


def _format(rig: Rig, name: str) -> dict[str, Any]:
    kind, *options = name.split("+")
    bits, seed = int(kind.removeprefix("int").removeprefix("float")), int(rig.rng.integers(2**32))
    return {"bits": bits, "zeros": "zeros" in options, "quantizes": "quantized" in options, "seed": seed}


def compile_sample(rig: Rig, sample: Sample, outputs: Iterable[str]) -> CompiledSample:
    return rig.closing.enter_context(
        closing(CompiledSample(sample, outputs, rig.choice, rig.kv, rig.allocator))
    )


def _limit(op: Op) -> float:
    return QUANTIZED_LIMIT if isinstance(op, MatMul) and op.quantizes_activations else LIMIT


def check_ops(sample: Sample, host: Mapping[str, Array], results: Mapping[str, Array]) -> None:
    """All but those that depend on earlier steps."""
    files = sample.files
    for name, op in sample.ops.items():
        require(results[name].dtype == np.float32, f"op {name!r} gave {results[name].dtype}, not float32")
        if not isinstance(op, Attend | Recurrent):
            right = expected.op_result(op, results, files, host)
            compare.close(results[name], right, _limit(op), axes=AXES, what=f"op {name!r}")


class Twins:
    """A sample compiled twice. One gives every op's result. The other gives only the head's, so that it
    may reuse memory and fuse ops as it does in a real model."""

    def __init__(self, rig: Rig, sample: Sample, sequences: int) -> None:
        self._rig, self._sample, spec = rig, sample, sample.spec
        self._mirror, self._other = (
            Mirror(
                rig,
                heads=spec.heads,
                kv_heads=spec.kv_heads,
                dim=spec.head_dim,
                value_dim=spec.value_dim,
                windows=sample.windows,
                rope=sample.rope,
            )
            for _ in range(2)
        )
        self._every, self._head = (
            compile_sample(rig, sample, sample.ops),
            compile_sample(rig, sample, ["head"]),
        )
        self._sequences = [(self._mirror.new(), self._other.manager.new()) for _ in range(sequences)]

    def step(self, counts: Sequence[int], host: Mapping[str, Array]) -> None:
        """Add tokens to the first sequences, and check every op."""
        host = {name: self._rig.guarded(x) for name, x in host.items()}
        parts = list(zip(self._sequences, counts, strict=False))
        for (own, _), _ in parts:
            self._mirror.note_aged(own)
        results = self._every.step(self._mirror.manager, [(own.cache, n) for (own, _), n in parts], host)
        check_ops(self._sample, host, results)
        self._check_attentions(counts, results)
        head = self._head.step(self._other.manager, [(cache, n) for (_, cache), n in parts], host)["head"]
        limit = max(self._rig.limit, *map(_limit, self._sample.ops.values()))
        compare.close(head, results["head"], limit, axes=AXES, what="the head as the only output")

    def follow(self, steps: Iterable[Sequence[int]]) -> None:
        """A decoder's steps of random tokens. The first gives no logits."""
        for index, counts in enumerate(steps):
            rows = np.cumsum(counts) - 1 if index else np.empty(0, np.int64)
            self.step(
                counts, {"ids": self._rig.rng.integers(SmallLlama.vocab_size, size=sum(counts)), "rows": rows}
            )

    def _check_attentions(self, counts: Sequence[int], results: Mapping[str, Array]) -> None:
        spec, mirror = self._sample.spec, self._mirror
        attends = {name: op for name, op in self._sample.ops.items() if isinstance(op, Attend)}
        new = Tokens(*expected.split_heads(np.stack([results[op.x] for op in attends.values()]), spec))
        parts = [(own, count) for (own, _), count in zip(self._sequences, counts, strict=False)]
        for own, count in parts:
            own.tokens, new = own.tokens + new[:count], new[count:]
        for name, op in attends.items():
            result = compare.by_sequence(results[name].reshape(-1, spec.heads, spec.value_dim), counts)
            self._rig.expect(result, mirror.right(op.index, parts, scale=spec.scale), f"op {name!r}")
        for own, _ in parts:
            mirror.verify(own)


@case("programs", FORMATS, quick=2, kv=["float32"])
def every_op(rig: Rig, weights: str) -> None:
    sample = EveryOp(**_format(rig, weights))
    twins = Twins(rig, sample, 1)
    for rows in (1, 19, 3):
        twins.step([rows], sample.host(rows))


@case("programs", FORMATS, quick=0, kv=["float32"])
def matmuls(rig: Rig, weights: str) -> None:
    """Sizes around tiles and blocks, and the ways in which exporters store weights."""
    sample = Sample(**_format(rig, weights))
    sizes = [(7, 1, 16), (17, 31, 32), (33, 65, 64), (130, 257, 256), (9, 1100, 32)]
    for at, (outputs, inputs, block) in enumerate(sizes):
        if sample.bits > 8:
            matrix = sample.floats(outputs, inputs, sample.bits, transposed=at % 2 == 1)
        else:
            matrix = sample.matrix(outputs, inputs, block, scales=("float32", "float16")[at % 2])
            matrix = replace(matrix, blocks=matrix.blocks and replace(matrix.blocks, signed=at > 2))
        sample.ops[f"x{at}"] = Input(f"x{at}", inputs)
        sample.ops[f"matmul{at}"] = MatMul(f"x{at}", (matrix,), quantizes_activations=sample.quantizes)
        sample.ops[f"lookup{at}"] = Gather((matrix,), "indices")
    compiled = compile_sample(rig, sample, sample.ops)
    for rows in (1, 2, 5, 67):
        host = {f"x{at}": rig.normal(rows, inputs) for at, (_, inputs, _) in enumerate(sizes)}
        host["indices"] = rig.rng.integers(-7, 7, rows)
        check_ops(sample, host, compiled.run({name: rig.guarded(x) for name, x in host.items()}))


@case("programs", FORMATS[:4])
def decoder(rig: Rig, weights: str) -> None:
    """A slice with no logits, the rest of a prompt, decodes into a new page, and batches."""
    sample = SmallLlama(**_format(rig, weights))
    Twins(rig, sample, 3).follow([[58], [5], [1], [1], [1, 7, 2], [1, 1, 1]])
