"""The weight matrices of an ONNX export: which nodes use them, and their rows, read a few at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo

from edgeattn.errors import BadInput
from edgeattn.program.manifest import INPUT_IDS
from edgeattn_models.tensor import VALUES_PER_READ, Floats, Tensor, read_rows

_FLOATS: dict[int, str] = {TensorProto.FLOAT: "float32", TensorProto.FLOAT16: "float16"}
_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_VALUES_PER_STRIP = 1 << 22
_FEWEST_INPUTS = 16  # with fewer, a block would be mostly padding


@dataclass(frozen=True)
class ExportedWeight:
    """A stored float tensor, as a node sees it."""

    stored: TensorProto
    dtype: str
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.dims[:: -1 if self.transposed else 1])

    def transpose(self) -> "ExportedWeight":
        return replace(self, transposed=not self.transposed)

    def tensor(self, folder: Path) -> Tensor:
        def rows() -> Iterator[Floats]:
            for some in self._rows(folder):
                if not np.isfinite(some).all():
                    raise BadInput(f"{self.stored.name} in {folder} holds NaN or infinity: export it again")
                yield some

        return Tensor(self.stored.name, self.shape, rows)

    def _rows(self, folder: Path) -> Iterator[Floats]:
        if not self.stored.data_location:
            values = numpy_helper.to_array(self.stored).astype(np.float32)
            return iter([values.T if self.transposed else values])
        place, read = ExternalDataInfo(self.stored), _read_columns if self.transposed else read_rows
        dtype = _FLOATS[self.stored.data_type]
        return read(folder / place.location, place.offset or 0, dtype, tuple(self.stored.dims))


def _read_columns(path: Path, offset: int, dtype: str, shape: tuple[int, ...]) -> Iterator[Floats]:
    """The rows of the transpose. A strip of columns is in memory at a time."""
    height, width = shape
    strip, step = (max(1, values // height) for values in (_VALUES_PER_STRIP, VALUES_PER_READ))
    with path.open("rb", buffering=0) as stream:
        for start in range(0, width, strip):
            columns = np.empty((height, min(strip, width - start)), dtype)
            for index, row in enumerate(columns):
                stream.seek(offset + (index * width + start) * row.itemsize)
                stream.readinto(row.data)
            for first in range(0, columns.shape[1], step):
                yield np.ascontiguousarray(columns[:, first : first + step].T, np.float32)


def weights_in(graph: GraphProto, outer: Mapping[str, ExportedWeight]) -> dict[str, ExportedWeight]:
    """By the names of values. Tied embeddings reach one of their two uses through a Transpose."""
    stored = {each.name: each for each in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and isinstance(value := attributes(node).get("value"), TensorProto):
            stored[node.output[0]] = value
    found = dict(outer)
    found |= {
        name: ExportedWeight(x, _FLOATS[x.data_type]) for name, x in stored.items() if x.data_type in _FLOATS
    }
    for node in graph.node:
        if not node.input or (weight := found.get(node.input[0])) is None:
            continue
        given = attributes(node)
        if node.op_type == "Identity":
            found[node.output[0]] = weight
        elif node.op_type == "Cast" and given["to"] in _FLOATS:
            found[node.output[0]] = replace(weight, dtype=_FLOATS[given["to"]])
        elif node.op_type == "Transpose" and len(weight.shape) == 2 and given.get("perm", [1, 0]) == [1, 0]:
            found[node.output[0]] = weight.transpose()
    return found


def matmul_weight(node: NodeProto, weights: Mapping[str, ExportedWeight]) -> ExportedWeight | None:
    """(outputs, inputs), if the node is a plain linear layer."""
    if node.op_type not in ("MatMul", "FusedMatMul", "Gemm") or node.input[0] in weights:
        return None
    weight, given = weights.get(node.input[1]), attributes(node)
    is_plain = all(value == (key in ("alpha", "beta")) for key, value in given.items() if key != "transB")
    if weight is None or len(weight.shape) != 2 or not is_plain:
        return None
    weight = weight if given.get("transB") else weight.transpose()
    return weight if weight.shape[0] and weight.shape[1] >= _FEWEST_INPUTS else None


def token_tables(graph: GraphProto, weights: Mapping[str, ExportedWeight]) -> dict[str, ExportedWeight]:
    """By the outputs of the Gathers that look tokens up. Tables of positions and angles stay float."""
    ids, tables = {INPUT_IDS}, {}
    for node in graph.node:
        if node.op_type in _KEEP_VALUES and node.input[0] in ids:
            ids.add(node.output[0])
        elif node.op_type == "Gather" and node.input[1] in ids and not attributes(node).get("axis"):
            table = weights.get(node.input[0])
            if table and len(table.shape) == 2 and all(table.shape):
                tables[node.output[0]] = table
    return tables


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}
