"""One element of a mask, worked out from the nodes that build it, for a symbolic (batch, head, query, key).

An integer is a polynomial in those four indices. Where the answer hangs on a comparison that the case at
hand does not settle, Undecided is raised, and masks.py tries both ways.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from edgeattn.graph.contents import ON_NUMBERS, ON_SIZES
from edgeattn.graph.facts import INTEGERS, Facts, Shape
from edgeattn.graph.nodes import BROADCASTING, COMPARISONS, RESHAPES, NoMatch, attribute, kind, optional
from edgeattn.graph.ports import input_behind
from edgeattn.graph.shapes import cuts, permutation
from edgeattn.graph.sizes import Poly, Size, at_least, divide, linear, symbol, symbols_of
from edgeattn.program.manifest import ATTENTION_MASK

Index: TypeAlias = tuple[Size, ...]

INDICES = ("<batch>", "<head>", "<query>", "<key>")
_MAX_DEPTH = 100
_MAX_TABLE = 2**26  # elements of a constant that are looked at
_MAX_BANDS = 4


class KeyFlag(NamedTuple):
    """A tensor that says yes or no for each key of each row."""

    value: ir.Value
    per_row: bool


@dataclass(frozen=True)
class PairSet:
    """Some of the pairs of a query and a key. Their distance is the query's position less the key's."""

    nearest: float = -math.inf
    farthest: float = math.inf
    truths: dict[KeyFlag | Size, bool] = field(default_factory=dict)
    """Of flags, and of whether a polynomial is at least 0."""


class Undecided(Exception):
    def __init__(self, *cases: PairSet) -> None:
        self.cases = cases


class Elements:
    def __init__(self, facts: Facts, sizes: Shape, *, unpadded: bool) -> None:
        self.facts = facts
        self.index: Index = tuple(
            0 if n == 1 else symbol(name) for name, n in zip(INDICES, sizes, strict=True)
        )
        self.binary_inputs: set[str] = set()
        self._sizes = dict(zip(INDICES, sizes, strict=True))
        self._distance = sizes[3] - sizes[2] + self.index[2] - self.index[3]
        self._unpadded = unpadded
        self._case = PairSet()
        self._found: dict[tuple[ir.Value, Index], Any] = {}
        self._bands: dict[ir.Value, list[tuple[float, Any]]] = {}
        self._depth = 0

    def of(self, mask: ir.Value, case: PairSet) -> Any:
        self._case, self._found, self._depth = case, {}, 0
        return self._operand(mask, self.index, tuple(self._sizes.values()))

    def _operand(self, value: ir.Value | None, index: Index, shape: Shape) -> Any:
        """The element of `value` that broadcasts to `index` of `shape`."""
        own = self.facts.shape(value)
        columns = list(zip(own[::-1], shape[::-1], index[::-1], strict=False))[::-1]
        if len(own) > len(shape) or not all(size == 1 or at_least(full, size) for size, full, _ in columns):
            raise NoMatch("sizes may differ")
        # A size that is written otherwise than the full one is 1 or equal to it, or the graph fails.
        # Counting from the end is right for both.
        moved = (0 if size == 1 else at - (full - size) for size, full, at in columns)
        return self._at(value, tuple(at if self._holds(at) else 0 for at in moved))

    def _at(self, value: ir.Value | None, index: Index) -> Any:
        assert value is not None
        if (value, index) not in self._found:
            depth, self._depth = self._depth, self._depth + 1
            try:
                if depth > _MAX_DEPTH:
                    raise NoMatch("too long a chain")
                found = self._compute(value, index)
            except NoMatch:
                found = self._flag(value, index) if self.facts[value].dtype == ir.DataType.BOOL else None
            self._found[value, index], self._depth = found, depth
        if (found := self._found[value, index]) is None:
            raise NoMatch("not known")
        return found

    def _compute(self, value: ir.Value, index: Index) -> Any:
        facts, node = self.facts, value.producer()
        contents, shape = facts[value].contents, facts.shape(value)
        if contents is not None and all(isinstance(each, int) for each in index):
            if (known := contents[index]) is not None:  # type: ignore[index]
                return known
        elif facts.tensor(value) is not None or facts.array(value) is not None:
            return self._of_table(value, index)
        if node is None:
            return self._of_input(value, index)

        op, first = kind(node), optional(node, 0)
        if op in ("Cast", "CastLike"):
            return self._converted(self._at(first, index), value)
        if op in ("Identity", "Expand", "Tile"):
            return self._operand(first, index, shape)
        if op in RESHAPES:
            return self._at(first, self._reindexed(index, shape, facts.shape(first)))
        if op == "Transpose":
            return self._at(first, tuple(index[axis] for axis in np.argsort(permutation(node, len(index)))))
        if op == "Slice":
            moved = list(index)
            for axis, cut in cuts(facts, node).items():
                if cut.start is None:
                    raise NoMatch("a slice starts anywhere")
                moved[axis] = cut.start + index[axis] * cut.step
            return self._at(first, tuple(moved))
        if op == "ConstantOfShape":
            fill = attribute(node, "value")
            return self._converted(0 if fill is None else fill.numpy().flat[0], value)
        if op == "Range" and facts[value].dtype in INTEGERS:
            return self._at(first, ()) + index[0] * self._at(node.inputs[2], ())
        if op == "Trilu":
            above = index[-1] - index[-2] - (self._at(node.inputs[1], ()) if optional(node, 1) else 0)
            kept = self._holds(above if attribute(node, "upper", 1) else -above)
            return self._at(first, index) if kept else self._converted(0, value)
        if op == "Concat":
            return self._of_concat(node, index)
        if op in ("Gather", "GatherND", "ScatterND"):
            return self._of_lookup(node, index)
        if op == "Where":
            return self._operand(node.inputs[1 if self._operand(first, index, shape) else 2], index, shape)
        if op in BROADCASTING or op in ("Abs", "Neg", "Not"):
            operands = [self._operand(each, index, shape) for each in node.inputs]
            return self._arithmetic(op, operands, facts[first].dtype in INTEGERS)
        raise NoMatch(f"{op} is not followed")

    def _arithmetic(self, op: str, operands: list[Any], integers: bool) -> Any:
        if not integers and op in ON_NUMBERS:
            with np.errstate(all="ignore"):
                return ON_NUMBERS[op](*operands)
        if integers and op in COMPARISONS:
            more = operands[0] - operands[1]
            if op == "Equal":
                return self._holds(more) and self._holds(-more)
            return self._holds((-more if op.startswith("Less") else more) - (not op.endswith("Equal")))
        exact = op in ("Add", "Sub", "Mul", "Neg") or all(isinstance(each, int) for each in operands)
        if integers and exact and op in ON_SIZES:
            return ON_SIZES[op](*operands)
        raise NoMatch(f"{op} is not followed")

    def _converted(self, element: Any, value: ir.Value) -> Any:
        dtype = self.facts[value].dtype
        if dtype in INTEGERS and (isinstance(element, Poly) or np.isfinite(element)):
            return element if isinstance(element, Poly) else int(element)
        if dtype is None or dtype in INTEGERS or isinstance(element, Poly):
            raise NoMatch("positions are used as other than integers")
        with np.errstate(all="ignore"):
            return np.array(element).astype(dtype.numpy())[()]

    def _of_input(self, value: ir.Value, index: Index) -> Any:
        if self._unpadded and value.name == ATTENTION_MASK:
            return self._converted(1, value)
        is_mask = "mask" in str(value.name) and input_behind(self.facts, value) is not None
        if is_mask and self.facts[value].dtype in INTEGERS and (flag := self._flag(value, index)) is not None:
            self.binary_inputs.add(str(value.name))
            return int(flag)
        raise NoMatch("an input may hold anything")

    def _flag(self, value: ir.Value, index: Index) -> bool | None:
        pairs = [(at, size) for at, size in zip(index, self.facts.shape(value), strict=True) if size != 1]
        row, _, _, key = self.index
        if [at for at, _ in pairs] not in ([key], [row, key]) or pairs[-1][1] != self._sizes[INDICES[3]]:
            return None
        if any(at == 0 for at, _ in pairs):
            return None
        return self._either(KeyFlag(value, len(pairs) == 2))

    def _of_table(self, value: ir.Value, index: Index) -> Any:
        """A constant that counts, or one that has the same value all along each diagonal."""
        if value not in self._bands:
            table = self.facts.array(value)
            if table is None or not 0 < table.size <= _MAX_TABLE:
                raise NoMatch("too large a table")
            if table.size == table.shape[-1] > 1 and np.array_equal(table.ravel(), np.arange(table.size)):
                return self._converted(index[-1], value)
            self._bands[value] = _bands(table)
        below = (index[-2] if len(index) > 1 else 0) - index[-1]
        element = next(
            each
            for start, each in self._bands[value]
            if start == -math.inf or self._holds(below - int(start))
        )
        return self._converted(element, value)

    def _of_concat(self, node: ir.Node, index: Index) -> Any:
        axis, moved = attribute(node, "axis"), list(index)
        for part in node.inputs[:-1]:
            size = self.facts.shape(part)[axis]
            if not self._holds(moved[axis] - size):
                return self._at(part, tuple(moved))
            moved[axis] -= size
        return self._at(node.inputs[-1], tuple(moved))

    def _of_lookup(self, node: ir.Node, index: Index) -> Any:
        data, indices = node.inputs[:2]
        shape, looked = self.facts.shape(data), self.facts.shape(indices)
        if kind(node) == "Gather":
            axis = attribute(node, "axis", 0) % len(shape)
            at = self._at(indices, index[axis : axis + len(looked)])
            return self._at(data, (*index[:axis], self._natural(at), *index[axis + len(looked) :]))
        if (
            attribute(node, "batch_dims")
            or attribute(node, "reduction", "none") != "none"
            or looked[-1] != len(shape)
        ):
            raise NoMatch("a lookup of more than single elements")
        if kind(node) == "ScatterND" and looked[:-1] != shape:
            raise NoMatch("a scatter into a part")
        if kind(node) == "GatherND":
            return self._at(
                data, tuple(self._natural(self._at(indices, (*index, n))) for n in range(len(shape)))
            )
        # `mask[...] = x`. Every update must land on its own place, or another could land on this one.
        anywhere = tuple(0 if size == 1 else at for size, at in zip(shape, self.index, strict=True))
        if any(size not in (1, full) for size, full in zip(shape, self._sizes.values(), strict=True)):
            raise NoMatch("a scatter of another shape")
        if tuple(self._at(indices, (*anywhere, n)) for n in range(len(shape))) != anywhere:
            raise NoMatch("a scatter that moves elements")
        return self._at(node.inputs[2], index)

    def _natural(self, index: Size) -> Size:
        if not at_least(self._extreme(index, lowest=True), 0):
            raise NoMatch("an index may count from the end")
        return index

    def _reindexed(self, index: Index, shape: Shape, other: Shape) -> Index:
        """The index of the same element after a Reshape."""
        if [size for size in shape if size != 1] == [size for size in other if size != 1]:
            kept = iter(at for at, size in zip(index, shape, strict=True) if size != 1)
            return tuple(0 if size == 1 else next(kept) for size in other)
        flat: Size = 0
        for at, size in zip(index, shape, strict=True):
            flat = flat * size + at
        result: list[Size] = []
        for size in other[:0:-1]:
            whole: Size = 0
            for name in INDICES:
                whole += (divide(linear(flat, name), size) or 0) * symbol(name)
            rest = self._natural(flat - whole * size)
            if not at_least(size - 1, self._extreme(rest, lowest=False)):
                raise NoMatch("a reshape mixes indices")
            result.append(rest)
            flat = whole
        return (flat, *result[::-1])[: len(other)]

    def _extreme(self, number: Size, *, lowest: bool) -> Size:
        """Over all values of the four indices."""
        for name, size in self._sizes.items():
            factor = linear(number, name)
            rising = at_least(factor, 0)
            if not rising and not at_least(0, factor):
                raise NoMatch("an index may raise or lower a number")
            number = number - factor * symbol(name) + (0 if rising == lowest else factor * (size - 1))
        if symbols_of(number) & {*INDICES}:
            raise NoMatch("indices are multiplied")
        return number

    def _holds(self, number: Size) -> bool:
        """Whether number >= 0."""
        if at_least(self._extreme(number, lowest=True), 0):
            return True
        if at_least(-1, self._extreme(number, lowest=False)):
            return False
        case, slope = self._case, -linear(number, INDICES[3])
        if isinstance(slope, int) and slope:
            rest = number - slope * self._distance
            low, high = sorted((slope * case.nearest, slope * case.farthest))
            if low > -math.inf and at_least(self._extreme(rest, lowest=True), -int(low)):
                return True
            if high < math.inf and at_least(-1 - int(high), self._extreme(rest, lowest=False)):
                return False
            if isinstance(rest, int):
                edge = -(rest // slope) if slope > 0 else rest // -slope + 1
                raise Undecided(
                    PairSet(case.nearest, edge - 1, case.truths), PairSet(edge, case.farthest, case.truths)
                )
        return self._either(number)

    def _either(self, question: KeyFlag | Size) -> bool:
        case = self._case
        if question not in case.truths:
            answers = ({**case.truths, question: answer} for answer in (False, True))
            raise Undecided(*(PairSet(case.nearest, case.farthest, truths) for truths in answers))
        return case.truths[question]


def _bands(table: Any) -> list[tuple[float, Any]]:
    """Each value with the first (row - column) that has it, the highest first."""
    first = table.flat[0]
    if (table == first).all():
        return [(-math.inf, first)]
    if table.ndim < 2 or table.size != math.prod(table.shape[-2:]):
        raise NoMatch("a table that is no matrix")
    matrix = table.reshape(table.shape[-2:])
    diagonals = np.concatenate([matrix[0, :0:-1], matrix[:, 0]])
    starts = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if len(starts) > _MAX_BANDS or not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        raise NoMatch("a table that is not made of bands")
    return [
        *((int(at) - matrix.shape[1] + 1, diagonals[at]) for at in starts[::-1]),
        (-math.inf, diagonals[0]),
    ]
