"""Describe a graph's constants as a program's weights. Those in a file stay there, unread."""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from edgeattn.graph.facts import Facts
from edgeattn.graph.nodes import FLOATS, RESHAPES, NoMatch, attribute, kind, made_by, optional
from edgeattn.op import Array
from edgeattn.program.weights import Blocks, Constants, Matrix, TensorRef

_TYPES = {ir.DataType.FLOAT: "float32", ir.DataType.FLOAT16: "float16"}
_TYPES |= dict.fromkeys([ir.DataType.UINT8, ir.DataType.UINT4, ir.DataType.INT4], "uint8")
_VIEWS = ("Cast", "Identity", "Transpose", *RESHAPES)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Pow", "Reciprocal")
_FOLDED = {*_VIEWS, *_ARITHMETIC, "Concat", "Slice", "Split"}


class Tensors:
    def __init__(self, facts: Facts, constants: Constants, nodes: Iterable[ir.Node]) -> None:
        self._facts, self._constants = facts, constants
        self._computed: set[ir.Value] = set()
        """Floats that the graph makes of constants alone, as it does Gemma's 1 + gain."""
        for node in (each for each in nodes if kind(each) in _FOLDED):
            floats = all(facts[each].dtype in FLOATS for each in (*node.inputs[:1], *node.outputs))
            if floats and all(self.is_constant(each) for each in node.inputs if each):
                self._computed.update(node.outputs)

    def is_constant(self, value: ir.Value | None) -> bool:
        return value in self._computed or self._behind(value) is not None

    def array(self, value: ir.Value | None) -> Array:
        """A constant's values, as float32."""
        if value is None or not self.is_constant(value):
            raise NoMatch(f"{value and value.name!r} is not constant")
        return np.asarray(self._evaluated(value), np.float32)

    def matrix(self, rows: Array) -> Matrix:
        return Matrix(self._constants.add(rows), rows.shape[1], 0, len(rows))

    def floats(self, value: ir.Value, *, transposed: bool = False, axis: int = -1) -> Matrix:
        """With a row for each index of the axes before `axis`, or if `transposed` for each column."""
        shape = self._shape(value)
        sizes = (math.prod(shape[:axis]), math.prod(shape[axis:]))
        found = self._behind(value)
        turned = found is not None and found[1]
        values = self._stored(value, sizes[turned], turned)
        outputs, inputs = sizes[::-1] if transposed else sizes
        return _fitting(Matrix(values, inputs, 0, outputs, transposed != turned))

    def blocks(self, node: ir.Node) -> Matrix:
        """Of a MatMulNBits or a GatherBlockQuantized."""
        matmul = kind(node) == "ms.MatMulNBits"
        codes, scales, zeros = node.inputs[1 if matmul else 0], node.inputs[2], optional(node, 3)
        dtype, outputs = self._facts[codes].dtype, self._shape(codes)[0]
        bits = attribute(node, "bits", 4) if dtype == ir.DataType.UINT8 else 4
        if bits not in (4, 8):
            raise NoMatch(f"its weights have {bits} bits")
        if matmul and optional(node, 4) is not None:
            raise NoMatch("its blocks are reordered by g_idx")
        if attribute(node, "weight_prepacked"):
            raise NoMatch("its weights are packed for CUDA")
        outputs = attribute(node, "N") if matmul else outputs
        values = self._stored(codes, outputs)
        points: TensorRef | int = (dtype == ir.DataType.UINT8) << bits - 1
        if self._facts[zeros].dtype in FLOATS:
            whole = self._float_zeros(node)[0]
            if bits == 4:
                whole = np.pad(whole, [(0, 0), (0, whole.shape[1] % 2)])
                whole = whole[:, ::2] | whole[:, 1::2] << 4
            points = self._constants.add(whole)
        elif zeros is not None:
            points = self._stored(zeros, outputs)
        size, signed = attribute(node, "block_size", 128), dtype == ir.DataType.INT4
        blocks = Blocks(bits, size, self._stored(scales, outputs), points, signed)
        inputs = attribute(node, "K") if matmul else values.shape[1] * 8 // bits
        return _fitting(Matrix(values, inputs, 0, outputs, blocks=blocks))

    def fractions(self, node: ir.Node) -> Matrix | None:
        """(outputs, blocks): by how much a MatMulNBits' weights are more than `blocks` says, if they are."""
        if (
            self._facts[optional(node, 3)].dtype not in FLOATS
            or not (excess := self._float_zeros(node)[1]).any()
        ):
            return None
        return self.matrix(excess * self.array(node.inputs[2]).reshape(excess.shape))

    def _float_zeros(self, node: ir.Node) -> tuple[Array, Array]:
        """The nearest codes, and by how much those are greater."""
        zeros = self.array(node.inputs[3]).reshape(attribute(node, "N"), -1)
        whole = np.nan_to_num(zeros).round().clip(0, 2 ** attribute(node, "bits", 4) - 1)
        return whole.astype(np.uint8), whole - zeros

    def _evaluated(self, value: ir.Value) -> Array:
        if (array := self._facts.array(value)) is not None:
            return array
        if (node := value.producer()) is None or kind(node) not in _FOLDED:
            raise NoMatch(f"the type of {value.name!r} is not one of floats")
        from onnx.reference import ReferenceEvaluator  # slow to import, and few graphs come here

        evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": self._facts.opset})
        feeds = {str(each.name): self._evaluated(each) for each in node.inputs if each}
        with np.errstate(all="ignore"):
            return np.asarray(next(iter(evaluator.run([str(value.name)], feeds))))

    def _shape(self, value: ir.Value | None) -> tuple[int, ...]:
        return tuple(map(int, self._facts.shape(value)))  # type: ignore[arg-type]

    def _stored(self, value: ir.Value | None, rows: int, turned: bool = False) -> TensorRef:
        """As a matrix, whatever its shape, so that a table and a head that share their bytes are equal."""
        found = self._behind(value)
        if found is None and value in self._computed:
            array = self._evaluated(value)
            array = array if array.dtype == np.float16 else array.astype(np.float32, copy=False)
            return self._constants.add(array.reshape(rows, -1))
        if found is None or found[1] != turned or (tensor := self._facts.tensor(found[0])) is None:
            raise NoMatch("its weights are not constant")
        if (dtype := _TYPES.get(tensor.dtype)) is None:
            raise NoMatch(f"its weights are {tensor.dtype.name.lower()}")
        columns, rest = divmod(tensor.nbytes // np.dtype(dtype).itemsize, rows)
        if rest:
            raise NoMatch("the rows of its weights do not end on whole bytes")
        if isinstance(tensor, ir.ExternalTensor):
            return TensorRef(str(tensor.location), tensor.offset or 0, dtype, (rows, columns))  # type: ignore[arg-type]
        return self._constants.add(np.frombuffer(tensor.tobytes(), dtype).reshape(rows, columns))

    def _behind(self, value: ir.Value | None) -> tuple[ir.Value, bool] | None:
        """The constant that `value` is a view of, and whether it is that one transposed."""
        facts, turned, reshaped = self._facts, False, False
        while node := made_by(value, *_VIEWS):
            before, after = facts[node.inputs[0]], facts[value]
            if kind(node) == "Cast" and not {before.dtype, after.dtype} <= {*FLOATS}:
                return None
            if kind(node) == "Transpose":
                if (
                    reshaped
                    or len(before.shape or ()) != 2
                    or tuple(attribute(node, "perm", (1, 0))) != (1, 0)
                ):
                    return None
                turned = not turned
            if kind(node) in RESHAPES:
                if turned or not all(isinstance(size, int) for size in after.shape or [None]):
                    return None
                reshaped = True
            value = node.inputs[0]
        return None if value is None or facts.tensor(value) is None else (value, turned)


def _fitting(matrix: Matrix) -> Matrix:
    if not matrix.fits():
        raise NoMatch("its weights do not have the sizes that it states")
    return matrix
