"""Describe a graph's constants as a program's weights. Those in a file stay there, unread."""

import math

import numpy as np
import onnx_ir as ir

from edgeattn.graph.facts import Facts
from edgeattn.graph.nodes import FLOATS, RESHAPES, NoMatch, attribute, kind, made_by, optional
from edgeattn.op import Array
from edgeattn.op.weights import Blocks, Constants, Matrix, Stored

_TYPES = {ir.DataType.FLOAT: "float32", ir.DataType.FLOAT16: "float16"}
_TYPES |= dict.fromkeys([ir.DataType.UINT8, ir.DataType.UINT4, ir.DataType.INT4], "uint8")


class Tensors:
    def __init__(self, facts: Facts, constants: Constants) -> None:
        self._facts, self._constants = facts, constants

    def is_constant(self, value: ir.Value | None) -> bool:
        return self._behind(value) is not None

    def array(self, value: ir.Value) -> Array:
        """A small constant's values."""
        found = self._behind(value)
        array = None if found is None else self._facts.array(found[0])
        if found is None or array is None:
            raise NoMatch(f"{value.name!r} is not constant")
        return np.asarray(array.T if found[1] else array, np.float32).reshape(self._shape(value))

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
        product = kind(node) == "ms.MatMulNBits"
        codes, scales, zeros = node.inputs[1 if product else 0], node.inputs[2], optional(node, 3)
        dtype, outputs = self._facts[codes].dtype, self._shape(codes)[0]
        bits = attribute(node, "bits", 4) if dtype == ir.DataType.UINT8 else 4
        if bits not in (4, 8):
            raise NoMatch(f"its weights have {bits} bits")
        if product and optional(node, 4) is not None:
            raise NoMatch("its blocks are reordered by g_idx")
        if zeros is not None and self._facts[zeros].dtype in FLOATS:
            raise NoMatch("its zero points are not whole numbers")
        outputs = attribute(node, "N") if product else outputs
        values = self._stored(codes, outputs)
        blocks = Blocks(
            bits,
            attribute(node, "block_size", 128),
            self._stored(scales, outputs),
            (dtype == ir.DataType.UINT8) << bits - 1 if zeros is None else self._stored(zeros, outputs),
            signed=dtype == ir.DataType.INT4,
        )
        inputs = attribute(node, "K") if product else values.shape[1] * 8 // bits
        return _fitting(Matrix(values, inputs, 0, outputs, blocks=blocks))

    def _shape(self, value: ir.Value | None) -> tuple[int, ...]:
        return tuple(map(int, self._facts.shape(value)))  # type: ignore[arg-type]

    def _stored(self, value: ir.Value | None, rows: int, turned: bool = False) -> Stored:
        """As a matrix, whatever its shape, so that a table and a head that share their bytes are equal."""
        found = self._behind(value)
        if found is None or found[1] != turned or (tensor := self._facts.tensor(found[0])) is None:
            raise NoMatch("its weights are not constant")
        if (dtype := _TYPES.get(tensor.dtype)) is None:
            raise NoMatch(f"its weights are {tensor.dtype.name.lower()}")
        columns, rest = divmod(tensor.nbytes // np.dtype(dtype).itemsize, rows)
        if rest:
            raise NoMatch("the rows of its weights do not end on whole bytes")
        if isinstance(tensor, ir.ExternalTensor):
            return Stored(str(tensor.location), tensor.offset or 0, dtype, (rows, columns))  # type: ignore[arg-type]
        return self._constants.add(np.frombuffer(tensor.tobytes(), dtype).reshape(rows, columns))

    def _behind(self, value: ir.Value | None) -> tuple[ir.Value, bool] | None:
        """The constant that `value` is a view of, and whether it is that one transposed."""
        facts, turned, reshaped = self._facts, False, False
        while node := made_by(value, "Cast", "Identity", "Transpose", *RESHAPES):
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
