"""Fold ops into their neighbours, so that a Llama's layer is four matmuls and an attention.

An op takes over the work of one that only it reads. What nothing reads afterwards is dropped.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from edgeattn.program.ops import Elementwise, Join, MatMul, Norm, Op, operands
from edgeattn.program.weights import Constants, Matrix, TensorRef

# What each op does last, in order. A stage can be filled in while it and all later ones are empty.
_STAGES: dict[type, tuple[str, ...]] = {
    MatMul: ("bias", "activation", "gated", "residual"),
    Norm: ("gain", "bias", "residual"),
    Elementwise: ("activation", "times", "gain", "bias", "residual"),
}


def fold(
    ops: dict[str, Op], widths: dict[str, int], constants: Constants, outputs: Sequence[str]
) -> dict[str, Op]:
    for rule in (_bias, _narrow, _finish, _pack, _normalise):
        ops = _live(ops, outputs)
        done = _Pass(ops, widths, constants, outputs)
        for name, op in ops.items():
            done.ops[name] = rule(done, op) or op
        ops = done.ops
    return _live(ops, outputs)


def _live(ops: dict[str, Op], outputs: Sequence[str]) -> dict[str, Op]:
    wanted = set(outputs)
    for name in reversed(ops):
        if name in wanted:
            wanted.update(operands(ops[name]))
    return {name: op for name, op in ops.items() if name in wanted}


class _Pass:
    """What a rule may look at: the ops before its own as they now are, and who read them at the start."""

    def __init__(
        self, ops: dict[str, Op], widths: dict[str, int], constants: Constants, outputs: Sequence[str]
    ) -> None:
        self.widths, self.constants = widths, constants
        self.ops: dict[str, Op] = {}
        self.readers: dict[str, list[Op | None]] = defaultdict(list, {name: [None] for name in outputs})
        for op in ops.values():
            for name in operands(op):
                self.readers[name].append(op)

    def own(self, name: str) -> Op | None:
        """The op, if it has one reader."""
        return self.ops[name] if len(self.readers[name]) == 1 else None

    def joined(
        self, vectors: Sequence[TensorRef | None], widths: Sequence[int], default: int
    ) -> TensorRef | None:
        if not any(vectors):
            return None
        parts = itertools.zip_longest(vectors, widths)
        arrays = [self.constants.get(x) if x else np.full(width, default, np.float32) for x, width in parts]
        return self.constants.add(np.concatenate(arrays))


def _bias(done: _Pass, op: Op) -> Op | None:
    """Early, so that it does not stand between a matmul and what takes some of its columns."""
    is_bias = isinstance(op, Elementwise) and op.bias and isinstance(done.ops[op.x], MatMul)
    return _finish(done, op) if is_bias else None


def _narrow(done: _Pass, op: Op) -> Op | None:
    """Some columns of a matmul are a matmul with fewer outputs, if no column would be computed twice."""
    if not isinstance(op, Join) or len(sources := set(operands(op))) > 1:
        return None
    name, own = sources.pop(), [(first, end) for _, first, end in op.parts]
    if not isinstance(whole := done.ops[name], MatMul):
        return None
    readers = {id(each): each for each in done.readers[name]}.values()
    taken = sorted(span for reader in readers for span in _spans(reader, name, done.widths[name]))
    if any(a[1] > b[0] for a, b in itertools.pairwise(taken)):
        return None
    bias = whole.bias
    if bias:
        bias = done.constants.add(np.concatenate([done.constants.get(bias)[slice(*span)] for span in own]))
    return replace(whole, matrices=tuple(x for span in own for x in _outputs(whole, *span)), bias=bias)


def _finish(done: _Pass, op: Op) -> Op | None:
    """An elementwise op that does one thing is the end of the op before it."""
    if not isinstance(op, Elementwise) or len(filled := _filled(op, _STAGES[Elementwise])) != 1:
        return None
    stage, operand = filled[0], getattr(op, filled[0])
    commutes = stage in ("times", "residual")
    for x, other in [(op.x, operand), (operand, op.x)] if commutes else [(op.x, operand)]:
        before = done.own(x)
        if stage == "times" and (gated := _gated(done, before, done.own(other))):
            return gated
        stages = _STAGES.get(type(before), ())
        if stage in stages and not _filled(before, stages[stages.index(stage) :]):
            return replace(before, **{stage: other})  # type: ignore[type-var]
    return None


def _pack(done: _Pass, op: Op) -> Op | None:
    """Queries, keys and values come from one matmul, and the norms of the first ones' heads are one norm."""
    if not isinstance(op, Join) or any((first, end) != (0, done.widths[x]) for x, first, end in op.parts):
        return None
    widths = [end for _, _, end in op.parts]
    parts = [done.own(name) for name, _, _ in op.parts]
    norms: list[Norm] = []
    while parts and isinstance(norm := parts[0], Norm) and not norm.residual:
        norms.append(norm)
        del parts[0]
    matmul = _side_by_side(done, [*(done.own(each.x) for each in norms), *parts])
    if matmul is None or not norms:
        return matmul
    if len({(each.size, each.epsilon, each.centered) for each in norms}) > 1:
        return None
    done.ops[name := f"{norms[0].x}+"] = matmul
    gain = done.joined([each.gain for each in norms], widths, 1)
    bias = done.joined([each.bias for each in norms], widths, 0)
    return replace(norms[0], x=name, columns=sum(widths[: len(norms)]), gain=gain, bias=bias)


def _normalise(done: _Pass, op: Op) -> Op | None:
    """A matmul reads every element of its input anyway, so matmuls take over an RMS norm of their own."""
    if not isinstance(op, MatMul) or not isinstance(norm := done.ops[op.x], Norm):
        return None
    if not all(isinstance(each, MatMul) and each.residual != op.x for each in done.readers[op.x]):
        return None
    if norm.centered or norm.bias or norm.residual or norm.size != done.widths[op.x]:
        return None
    return replace(op, x=norm.x, epsilon=norm.epsilon, gain=norm.gain)


def _gated(done: _Pass, gate: Op | None, up: Op | None) -> MatMul | None:
    if not isinstance(gate, MatMul):
        return None
    both = _side_by_side(done, [replace(gate, activation=None), up])
    if both is None or len(both.matrices) != 2 or both.matrices[0].format != both.matrices[1].format:
        return None
    return replace(both, activation=gate.activation, gated=True)


def _side_by_side(done: _Pass, ops: Sequence[Op | None]) -> MatMul | None:
    """Matmuls of the same rows, with nothing after them but a bias, as one."""
    plain = [x for x in ops if isinstance(x, MatMul) and not (x.activation or x.gated or x.residual)]
    if len(plain) < len(ops) or len({each.x for each in plain}) > 1:
        return None
    widths = [sum(matrix.outputs for matrix in each.matrices) for each in plain]
    bias = done.joined([each.bias for each in plain], widths, 0)
    allowed = {each.quantizes_activations for each in plain if any(x.blocks for x in each.matrices)}
    matrices = tuple(matrix for each in plain for matrix in each.matrices)
    return MatMul(plain[0].x, matrices, bias=bias, quantizes_activations=allowed == {True})


def _filled(op: Op | None, stages: Sequence[str]) -> list[str]:
    return [stage for stage in stages if getattr(op, stage)]


def _spans(reader: Op | None, name: str, width: int) -> list[tuple[int, int]]:
    """The columns of the op `name` that `reader` takes."""
    if isinstance(reader, Join) and set(operands(reader)) == {name}:
        return [(first, end) for _, first, end in reader.parts]
    return [(0, width)]


def _outputs(matmul: MatMul, first: int, end: int) -> Iterator[Matrix]:
    for matrix in matmul.matrices:
        if first < matrix.outputs and end > 0:
            yield matrix.part(max(first, 0), min(end, matrix.outputs))
        first, end = first - matrix.outputs, end - matrix.outputs
