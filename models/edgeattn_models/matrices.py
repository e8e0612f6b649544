"""A weight matrix in the graph: how it is stored, multiplied by, and looked up in.

Each is stored (outputs, inputs), as checkpoints have it, so tied embeddings and the head share their bytes.
Look-ups read them through an initializer of their own. onnxruntime can then let go of the head's once it
has repacked it, and only the rows of tokens that occur become resident.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from onnx import TensorProto

from edgeattn.errors import Unsupported
from edgeattn_models.quantize import quantize
from edgeattn_models.tensor import Tensor
from edgeattn_models.writer import MICROSOFT, Array, ExternalTensor, GraphWriter

# onnxruntime quantizes activations to int8 in the same blocks: its only fast path for 8 bits. Blocks of 64
# are a few percent faster, and nearly double the divergence from float32.
_BLOCK = 32
_INT8_ACTIVATIONS = 4


class GraphMatrix(Protocol):
    def multiply(self, x: str, output: str) -> str:
        """(..., inputs) -> (..., outputs)."""

    def gather(self, indices: str, output: str) -> str:
        """(...) -> (..., inputs)."""


def store_matrix(graph: GraphWriter, name: str, tensor: Tensor, weights: str) -> GraphMatrix:
    if weights.startswith("int"):
        return QuantizedMatrix(graph, name, tensor, bits=int(weights.removeprefix("int")))
    return _Float(graph, name, tensor, weights)


class _Float:
    def __init__(self, graph: GraphWriter, name: str, tensor: Tensor, dtype: str) -> None:
        self._graph, self._narrow = graph, dtype != "float32"
        self._stored = ExternalTensor(name, dtype, tensor.shape)
        graph.store(self._stored, _rows_that_fit(tensor, dtype))

    def multiply(self, x: str, output: str) -> str:
        matrix = self._stored.name
        if self._narrow:
            matrix = self._graph.node("Cast", [matrix], f"{output}/weight", to=TensorProto.FLOAT)
        return self._graph.node("FusedMatMul", [x, matrix], output, domain=MICROSOFT, transB=1)

    def gather(self, indices: str, output: str) -> str:
        table = self._graph.view(self._stored, f"{output}.table", self._stored.shape)
        if not self._narrow:
            return self._graph.node("Gather", [table, indices], output)
        rows = self._graph.node("Gather", [table, indices], f"{output}/narrow")
        return self._graph.node("Cast", [rows], output, to=TensorProto.FLOAT)


class QuantizedMatrix:
    """`dtype` is that of its inputs and outputs, and so of its scales."""

    def __init__(
        self, graph: GraphWriter, name: str, tensor: Tensor, bits: int, dtype: str = "float32"
    ) -> None:
        self._graph, self._bits = graph, bits
        self._outputs, self._inputs = tensor.shape
        blocks = -(-self._inputs // _BLOCK)
        self._codes = ExternalTensor(f"{name}.codes", np.uint8, (self._outputs, blocks, _BLOCK * bits // 8))
        self._scales = ExternalTensor(f"{name}.scales", dtype, (self._outputs, blocks))
        graph.store_together(
            [self._codes, self._scales],
            (quantize(rows, bits, _BLOCK) for rows in tensor.rows()),
        )

    def multiply(self, x: str, output: str) -> str:
        return self._graph.node(
            "MatMulNBits",
            [x, self._codes.name, self._scales.name],
            output,
            domain=MICROSOFT,
            K=self._inputs,
            N=self._outputs,
            bits=self._bits,
            block_size=_BLOCK,
            accuracy_level=_INT8_ACTIVATIONS,
        )

    def gather(self, indices: str, output: str) -> str:
        graph, padded = self._graph, self._inputs % _BLOCK != 0
        table = graph.view(
            self._codes, f"{output}.codes", (self._outputs, self._codes.nbytes // self._outputs)
        )
        scales = graph.view(self._scales, f"{output}.scales", self._scales.shape)
        rows = graph.node(
            "GatherBlockQuantized",
            [table, indices, scales],
            f"{output}/padded" if padded else output,
            domain=MICROSOFT,
            bits=self._bits,
            block_size=_BLOCK,
            gather_axis=0,
            quantize_axis=1,
        )
        if padded:
            graph.node("Slice", [rows, *(graph.constant([n]) for n in (0, self._inputs, -1))], output)
        return output


def _rows_that_fit(tensor: Tensor, dtype: str) -> Iterator[Array]:
    for rows in tensor.rows():
        if (peak := max(rows.max(), -rows.min())) > np.finfo(dtype).max:
            raise Unsupported(f"{tensor.name} holds {peak:g}, too large for {dtype}: use float32 weights")
        yield rows
