"""Read an ONNX file, which is untrusted, without reading its weights."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from edgeattn.errors import BadInput, Error, Unsupported
from edgeattn.graph import wire
from edgeattn.graph.nodes import WRONG_GRAPH
from edgeattn.op import Array
from edgeattn.program.manifest import DOMAIN

MAX_NODES = 10**6
_ITSELF = "\0"  # stands for the model's own file until the files have a common folder
_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model itself: run `git lfs pull` there",
    b"GGUF": "is in llama.cpp's GGUF format: name an ONNX file or the original safetensors model",
}


@dataclass(frozen=True)
class SourceGraph:
    name: str
    model: ir.Model
    """In topological order. Its external data is relative to `folder`, with no links on the way."""
    folder: Path
    weights: dict[str, int]

    def serialize(self) -> bytes:
        return ir.serde.serialize_model(self.model).SerializeToString()  # type: ignore[no-any-return]


@contextmanager
def refusing(model: Path | bytes) -> Iterator[None]:
    """For all the work on a model: a damaged file can trip any of it."""
    try:
        yield
    except Error:
        raise
    except wire.TooDeep:
        raise Unsupported(f"{_name(model)} nests subgraphs more than {wire.MAX_NESTING} deep") from None
    except (*WRONG_GRAPH, DecodeError, RuntimeError, AssertionError) as error:
        raise BadInput(
            f"{_name(model)} is not an ONNX model, or is damaged or cut short: export or download it again"
        ) from error


def load(model: Path | bytes) -> SourceGraph:
    name = _name(model)
    proto = _parse(name, model)
    tensors = [tensor for graph in (proto.graph, *proto.functions) for tensor in _tensors(name, graph, 0)]
    folder, weights = _locate(name, model, [each for each in tensors if each.data_location])
    _bound_functions(name, proto)
    parsed = ir.serde.deserialize_model(proto)
    if parsed.functions:
        InlinePass()(parsed)
    try:
        parsed.graph.sort()
    except ValueError:
        raise BadInput(f"{name} has a cycle among its nodes: export it again") from None
    return SourceGraph(name, parsed, folder, weights)


def read(tensor: ir.TensorProtocol, folder: Path) -> Array:
    """A tensor's values. External ones are mapped, so only what is looked at is read."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    shape = tuple(tensor.shape.numpy())
    return np.memmap(folder / tensor.location, tensor.dtype.numpy(), "r", tensor.offset or 0, shape)


def _name(model: Path | bytes) -> str:
    return "the model" if isinstance(model, bytes) else str(model)


def _parse(name: str, model: Path | bytes) -> onnx.ModelProto:
    if isinstance(model, bytes):
        return _decode(name, model[:64], model)
    try:
        if model.exists() and not model.is_file():
            raise BadInput(f"{name} is not a file: name an .onnx file")
        with model.open("rb") as stream:
            start = stream.read(64)
            if not start or start.startswith(tuple(_LOOKALIKES)):
                return _decode(name, start, start)
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _decode(name, start, wire.without_weights(data, _ITSELF))
    except OSError as error:
        raise BadInput(f"cannot read {name} ({error.strerror}): check the path") from None


def _decode(name: str, start: bytes, data: bytes) -> onnx.ModelProto:
    if not data:
        raise BadInput(f"{name} is empty: export or download it again")
    for magic, what in _LOOKALIKES.items():
        if start.startswith(magic):
            raise BadInput(f"{name} {what}")
    proto: onnx.ModelProto = onnx.ModelProto.FromString(data)
    if not proto.graph.output or not proto.opset_import:
        raise ValueError("no graph")
    return proto


def _tensors(
    name: str, graph: onnx.GraphProto | onnx.FunctionProto, depth: int
) -> Iterator[onnx.TensorProto]:
    """Every tensor of a graph and its subgraphs, whose nodes are checked on the way."""
    if depth > wire.MAX_NESTING:
        raise wire.TooDeep
    if isinstance(graph, onnx.GraphProto):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            raise Unsupported(f"{name} has the sparse initializer {sparse.values.name!r}: export it dense")
    for node in graph.node:
        if node.domain.partition(".")[0] == DOMAIN:
            raise BadInput(f"{name} already holds {node.domain}.{node.op_type}: name the original model")
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
            for inner in _subgraphs(attribute):
                yield from _tensors(name, inner, depth + 1)


def _subgraphs(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else list(attribute.graphs)


def _bound_functions(name: str, proto: onnx.ModelProto) -> None:
    """Functions that call each other can stand for any number of nodes."""
    bodies = {(each.domain, each.name, each.overload): each for each in proto.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(graph: onnx.GraphProto | onnx.FunctionProto) -> int:
        total = 0
        for node in graph.node:
            key = (node.domain, node.op_type, node.overload)
            if key in bodies and key not in counts:
                counts[key] = MAX_NODES  # what a call from inside itself costs
                counts[key] = count(bodies[key])
            total += 1 + counts.get(key, 0) + sum(count(g) for a in node.attribute for g in _subgraphs(a))
        return total

    if (count(proto.graph) if bodies else len(proto.graph.node)) > MAX_NODES:
        raise Unsupported(f"{name} has more than {MAX_NODES} nodes, with its functions written out")


def _locate(name: str, model: Path | bytes, tensors: list[onnx.TensorProto]) -> tuple[Path, dict[str, int]]:
    """Check where each tensor's data lies, and point it at the real file."""
    if not tensors:
        return Path(), {}
    if isinstance(model, bytes):
        raise BadInput("this model keeps its weights in other files: pass its path instead of its bytes")
    entries = [{entry.key: entry for entry in tensor.external_data} for tensor in tensors]
    if not all("location" in each for each in entries):
        raise ValueError("external data with no location")
    files = {each: _real_file(model, each) for each in {entry["location"].value for entry in entries}}
    folder = Path(os.path.commonpath([file.parent for file in files.values()]))
    names = {each: file.relative_to(folder).as_posix() for each, file in files.items()}
    sizes = {names[each]: file.stat().st_size for each, file in files.items()}
    for tensor, entry in zip(tensors, entries, strict=True):
        location = entry["location"].value
        offset = int(entry["offset"].value) if "offset" in entry else 0
        nbytes = math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8
        if not 0 <= offset <= offset + nbytes <= sizes[names[location]]:
            file = name if location == _ITSELF else model.parent / location
            raise BadInput(f"{file} is too short for the tensor {tensor.name!r}: download it again")
        entry["location"].value = names[location]
    return folder, sizes


def _real_file(model: Path, location: str) -> Path:
    if location == _ITSELF:
        return model.resolve()
    path = PurePosixPath(location.replace("\\", "/"))
    outside = BadInput(f"{model} wants weights from {location!r}, outside its folder: move them beside it")
    if path.is_absolute() or ".." in path.parts or "\0" in location or ":" in location:
        raise outside
    homes = [model.parent.resolve(), model.resolve().parent]
    # The hub's cache is <cache>/<repository>/snapshots/<revision>/, full of links to files in <cache>.
    for above in homes[0].parents:
        if above.name == "snapshots" and above.parent.name.startswith("models--"):
            homes.append(above.parent.parent)
    for home in homes[:2]:
        if (home / path).is_file():
            file = (home / path).resolve()
            if not any(file.is_relative_to(each) for each in homes):
                raise outside
            return file
    raise BadInput(f"{model} keeps its weights in {location!r}, which is missing: copy that file too")
