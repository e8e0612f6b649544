"""An ONNX graph under construction. Its weights are read only when it is saved, and go straight to disk."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo
from onnx_ir import DataType

from edgeattn.errors import Error

MICROSOFT = "com.microsoft"
_ALIGNMENT = 16_384  # the largest page that phones and laptops use, so onnxruntime can map any matrix
_SMALL_ALIGNMENT = 64  # for a tensor of less than a page
_CHUNK = 1 << 22

Array = NDArray[Any]


@dataclass(frozen=True)
class ExternalTensor:
    """A tensor in the data file."""

    name: str
    dtype: DTypeLike
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class GraphWriter:
    def __init__(self, model: onnx.ModelProto | None = None) -> None:
        """A new graph, or `model`, which is changed in place."""
        self._model = model or helper.make_model(
            helper.make_graph([], "decoder", [], []),
            opset_imports=[helper.make_opsetid("", 21)],
            ir_version=10,
            producer_name="edgeattn",
        )
        self._model.ir_version = max(self._model.ir_version, 4)  # before, an initializer had to be an input
        if all(each.domain != MICROSOFT for each in self._model.opset_import):
            self._model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
        self._graph = self._model.graph
        self._nodes = self._graph.node
        self._copies: dict[str, onnx.TensorProto] = {}
        self._constants: set[str] = set()
        self._branches: dict[str, onnx.GraphProto] = {}  # of the tensors that an If holds
        self._views: dict[ExternalTensor, ExternalTensor] = {}
        self._pending: list[tuple[Sequence[ExternalTensor], Iterable[Sequence[Array]]]] = []

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))
        return name

    def output(self, name: str, shape: Sequence[int | str]) -> str:
        self._graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name

    def node(self, op: str, inputs: Sequence[str], *outputs: str, **attributes: Any) -> str:
        """Add a node, named for its first output, and return that output."""
        self._nodes.append(helper.make_node(op, inputs, outputs, name=outputs[0], **attributes))
        return outputs[0]

    def replace_nodes(self, graph: onnx.GraphProto, replace: Callable[[onnx.NodeProto], bool]) -> None:
        """In the graph or one of its subgraphs. `replace` adds others in a node's place, or returns False."""
        old, self._nodes = onnx.GraphProto(node=graph.node), graph.node
        del graph.node[:]
        for node in old.node:
            if not replace(node):
                graph.node.append(node)
        self._nodes = self._graph.node

    def constant(self, value: float | list[int], dtype: DTypeLike = np.int64) -> str:
        name = f"{np.dtype(dtype)} {value}"
        if name not in self._constants:
            self._constants.add(name)
            self._graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def store(self, tensor: ExternalTensor, rows: Iterable[Array]) -> str:
        """Add a tensor whose `rows` are drawn, a few at a time, by `save`."""
        self.store_together([tensor], ([some] for some in rows))
        return tensor.name

    def store_together(self, tensors: Sequence[ExternalTensor], rows: Iterable[Sequence[Array]]) -> None:
        """Add tensors that are computed in one pass: each item of `rows` has the next rows of each."""
        self._pending.append((tensors, rows))

    def copy(self, proto: onnx.TensorProto, folder: Path) -> None:
        """Bring one of the model's tensors from its file in `folder` into the data file."""
        place, name = ExternalDataInfo(proto), f"copy {len(self._copies)}"
        nbytes = -(-math.prod(proto.dims) * DataType(proto.data_type).bitwidth // 8)

        def chunks() -> Iterator[Array]:
            for start in range(0, nbytes, _CHUNK):
                count, offset = min(_CHUNK, nbytes - start), (place.offset or 0) + start
                yield np.fromfile(folder / place.location, np.uint8, count, offset=offset)

        self._copies[name] = proto
        self.store(ExternalTensor(name, np.uint8, (nbytes,)), chunks())

    def view(self, tensor: ExternalTensor, name: str, shape: tuple[int, ...]) -> str:
        """A second initializer over `tensor`'s bytes in the file."""
        self._views[ExternalTensor(name, tensor.dtype, shape)] = tensor
        return name

    def choose(self, condition: str, if_true: Sequence[str], if_false: Sequence[str]) -> list[str]:
        """An If between two lists of stored float32 tensors, which nothing else may read."""
        outputs = [f"{name}/chosen" for name in if_true]
        self.node("If", [condition], *outputs)
        for key, names in (("then_branch", if_true), ("else_branch", if_false)):
            results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
            attributes = self._graph.node[-1].attribute
            attributes.append(helper.make_attribute(key, helper.make_graph([], key, [], results)))
            self._branches |= dict.fromkeys(names, attributes[-1].g)
        return outputs

    def save(self, path: Path, progress: Callable[[int, int], None] | None) -> Path:
        data = path.with_name(f"{path.name}.data")
        try:
            self._write_data(data, progress)
            path.write_bytes(self._model.SerializeToString())
        except BaseException as error:
            data.unlink(missing_ok=True)
            path.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise Error(
                    f"cannot write {self._nbytes() / 2**20:.0f} MiB to {path.parent} ({error.strerror}): "
                    "make room there, or use another folder"
                ) from error
            raise
        return path

    def _nbytes(self) -> int:
        return sum(tensor.nbytes for tensors, _ in self._pending for tensor in tensors)

    def _write_data(self, path: Path, progress: Callable[[int, int], None] | None) -> None:
        end, done, total = 0, 0, self._nbytes()
        with path.open("wb") as stream:
            for tensors, rows in self._pending:
                cursors = []
                for tensor in tensors:
                    cursors.append(
                        end + -end % (_ALIGNMENT if tensor.nbytes >= _ALIGNMENT else _SMALL_ALIGNMENT)
                    )
                    end = cursors[-1] + tensor.nbytes
                    for declared in (tensor, *(view for view, of in self._views.items() if of is tensor)):
                        self._declare(declared, path.name, cursors[-1])
                for arrays in rows:
                    for index, (tensor, array) in enumerate(zip(tensors, arrays, strict=True)):
                        stream.seek(cursors[index])
                        written = stream.write(np.ascontiguousarray(array, tensor.dtype).data)
                        cursors[index] += written
                        done += written
                    if progress:
                        progress(done, total)

    def _declare(self, tensor: ExternalTensor, location: str, offset: int) -> None:
        proto = self._copies.get(tensor.name) or self._branches.get(tensor.name, self._graph).initializer.add(
            name=tensor.name,
            data_type=_element_type(tensor.dtype),
            dims=tensor.shape,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        del proto.external_data[:]
        for key, value in (("location", location), ("offset", offset), ("length", tensor.nbytes)):
            proto.external_data.add(key=key, value=str(value))


def _element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
