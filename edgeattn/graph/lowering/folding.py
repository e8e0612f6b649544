"""Fold ops into their neighbours, so that a Llama's layer is four products and an attention.

An op takes over the work of one that only it reads. What nothing reads afterwards is dropped.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from edgeattn.op.program import Elementwise, Join, Norm, Op, Product, operands
from edgeattn.op.weights import Constants, Stored


def fold(
    ops: dict[str, Op], widths: dict[str, int], constants: Constants, outputs: Sequence[str]
) -> dict[str, Op]:
    for fold_one in (_Pass.bias, _Pass.narrow, _Pass.finish, _Pass.pack, _Pass.normalise):
        ops = _Pass(_live(ops, outputs), widths, constants, outputs).run(fold_one)
    return _live(ops, outputs)


def _live(ops: dict[str, Op], outputs: Sequence[str]) -> dict[str, Op]:
    wanted = set(outputs)
    for name in reversed(ops):
        if name in wanted:
            wanted.update(operands(ops[name]))
    return {name: op for name, op in ops.items() if name in wanted}


class _Pass:
    def __init__(
        self, ops: dict[str, Op], widths: dict[str, int], constants: Constants, outputs: Sequence[str]
    ) -> None:
        self._old, self._widths, self._constants = ops, widths, constants
        self._ops: dict[str, Op] = {}
        self._readers: dict[str, list[Op | None]] = defaultdict(list, {name: [None] for name in outputs})
        for op in ops.values():
            for name in operands(op):
                self._readers[name].append(op)

    def run(self, fold_one: Callable[["_Pass", Op], Op | None]) -> dict[str, Op]:
        for name, op in self._old.items():
            self._ops[name] = fold_one(self, op) or op
        return self._ops

    def bias(self, op: Op) -> Op | None:
        """Early, so that it does not stand between a product and what takes some of its columns."""
        is_bias = isinstance(op, Elementwise) and op.bias and isinstance(self._ops[op.x], Product)
        return self.finish(op) if is_bias else None

    def narrow(self, op: Op) -> Op | None:
        """Some columns of a product are a product with fewer outputs."""
        if not isinstance(op, Join) or len(op.parts) > 1:
            return None
        name, first, end = op.parts[0]
        whole = self._ops[name]
        cuts = sorted(
            x.parts[0] if isinstance(x, Join) and len(x.parts) == 1 else (name, 0, self._widths[name])
            for x in self._readers[name]
        )
        apart = all(a[2] <= b[1] for a, b in itertools.pairwise(cuts))
        if not isinstance(whole, Product) or not apart:
            return None
        bias = whole.bias and self._constants.add(self._constants.get(whole.bias)[first:end])
        return replace(whole, matrices=(whole.matrices[0].part(first, end),), bias=bias)

    def finish(self, op: Op) -> Op | None:
        """An elementwise op is the end of the one before it."""
        if not isinstance(op, Elementwise):
            return None
        todo = [name for name in ("activation", "times", "gain", "bias", "onto") if getattr(op, name)]
        if len(todo) != 1:
            return None
        field, given = todo[0], getattr(op, todo[0])
        for x, other in ((op.x, given), (given, op.x))[: 1 + isinstance(given, str)]:
            before = self._own(x)
            if (
                isinstance(before, Product)
                and field == "times"
                and (gated := self._gated(before, self._own(other)))
            ):
                return gated
            stages = _STAGES.get(type(before), ())
            if field in stages and not any(getattr(before, each) for each in stages[stages.index(field) :]):
                return replace(before, **{field: other})  # type: ignore[type-var]
        return None

    def pack(self, op: Op) -> Op | None:
        """Queries, keys and values come from one product, and their heads' norms are one norm."""
        if not isinstance(op, Join) or any((a, b) != (0, self._widths[x]) for x, a, b in op.parts):
            return None
        names = [name for name, _, _ in op.parts]
        norms: list[Norm] = []
        while (
            len(norms) < len(names)
            and isinstance(norm := self._own(names[len(norms)]), Norm)
            and not norm.onto
        ):
            norms.append(norm)
        if len({(each.size, each.epsilon, each.centered) for each in norms}) > 1:
            return None
        product = self._side_by_side([self._own(x) for x in [*(x.x for x in norms), *names[len(norms) :]]])
        if product is None or not norms:
            return product
        name, widths = f"{norms[0].x}+", [self._widths[each] for each in names]
        self._ops[name] = product
        gain = self._joined([each.gain for each in norms], widths, 1)
        bias = self._joined([each.bias for each in norms], widths, 0)
        return replace(norms[0], x=name, columns=sum(widths[: len(norms)]), gain=gain, bias=bias)

    def normalise(self, op: Op) -> Op | None:
        """A product reads every element of its input anyway, so it takes over an RMS norm."""
        if not isinstance(op, Product) or not isinstance(norm := self._own(op.x), Norm):
            return None
        if norm.centered or norm.bias or norm.onto or norm.size != self._widths[op.x]:
            return None
        return replace(op, x=norm.x, epsilon=norm.epsilon, gain=norm.gain)

    def _own(self, name: str) -> Op | None:
        """The op, if it has one reader."""
        return self._ops[name] if len(self._readers[name]) == 1 else None

    def _gated(self, gate: Product, up: Op | None) -> Product | None:
        both = self._side_by_side([replace(gate, activation=None), up])
        if both is None or len(both.matrices) != 2 or both.matrices[0].format != both.matrices[1].format:
            return None
        return replace(both, activation=gate.activation, gated=True)

    def _side_by_side(self, ops: Sequence[Op | None]) -> Product | None:
        plain = [x for x in ops if isinstance(x, Product) and not (x.activation or x.gated or x.onto)]
        if len(plain) < len(ops) or len({each.x for each in plain}) > 1:
            return None
        widths = [sum(matrix.outputs for matrix in each.matrices) for each in plain]
        bias = self._joined([each.bias for each in plain], widths, 0)
        return Product(plain[0].x, tuple(matrix for each in plain for matrix in each.matrices), bias=bias)

    def _joined(
        self, vectors: Sequence[Stored | None], widths: Sequence[int], default: float
    ) -> Stored | None:
        if not any(vectors):
            return None
        parts = itertools.zip_longest(vectors, widths)
        arrays = [self._constants.get(x) if x else np.full(width, default, np.float32) for x, width in parts]
        return self._constants.add(np.concatenate(arrays))


# What each op does last, in order. A stage can be filled in while it and all later ones are empty.
_STAGES: dict[type, tuple[str, ...]] = {
    Product: ("bias", "activation", "gated", "onto"),
    Norm: ("gain", "bias", "onto"),
    Elementwise: ("activation", "times", "gain", "bias", "onto"),
}
