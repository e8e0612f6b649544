"""Which of a folder's files are the model. The same rules serve a local folder and a hub repository."""

import mmap
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from edgeattn.errors import BadInput
from edgeattn.graph.messages import Message
from edgeattn_models.formats import PICKLES, check_file, gguf_error, pickle_error, read_json
from edgeattn_models.settings import JsonObject

GENAI_CONFIG = "genai_config.json"
TEXT_FILES = (
    "config.json",
    GENAI_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
"""All that a model may have beside its graph or its checkpoint."""
_INDEX = "model.safetensors.index.json"
# optimum writes the first; older versions wrote the second beside two halves that cannot run alone.
_USUAL_GRAPHS = ("model.onnx", "decoder_model_merged.onnx")
_GRAPH, _OUTPUTS = 7, 12  # fields of onnx.proto
# The fields, by their numbers in onnx.proto, that lead from each message to a tensor's external data.
_TO_EXTERNAL_DATA = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}


class Listing(Protocol):
    """Files by their relative names, with forward slashes. `str` names the place for an error."""

    @property
    def names(self) -> Collection[str]: ...

    def has(self, name: str) -> bool:
        """At any depth, and also beside the folder."""

    def fetch(self, name: str) -> Path: ...


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        found = [*path.glob("*"), *path.glob("onnx/*")]
        self.names = {file.relative_to(path).as_posix() for file in found if not file.name.startswith(".")}

    def has(self, name: str) -> bool:
        return os.path.exists(self._path / name)  # noqa: PTH110  (Path's raises for a name that is too long)

    def fetch(self, name: str) -> Path:
        return self._path / name

    def __str__(self) -> str:
        return str(self._path)


def choose_graph(listing: Listing) -> str | None:
    """The ONNX file to run, or None where there is a checkpoint to convert."""
    if GENAI_CONFIG in listing.names:
        path = listing.fetch(GENAI_CONFIG)
        decoder = JsonObject(read_json(path), path).section("model").section("decoder")
        return inside(decoder.values.get("filename", "model.onnx"), path)
    if _INDEX in listing.names or _top_level(listing, ".safetensors"):
        return None
    graphs = _top_level(listing, ".onnx") or _top_level(listing, ".onnx", "onnx")
    usual = [graph for name in _USUAL_GRAPHS for graph in graphs if PurePosixPath(graph).name == name]
    if usual or len(graphs) == 1:
        return (usual or graphs)[0]
    graphs = graphs or sorted(name for name in listing.names if name.lower().endswith(".onnx"))
    if graphs:
        raise BadInput(
            f"{listing} has no single ONNX model: add one of these to the name: {', '.join(graphs)}"
        )
    if _top_level(listing, ".gguf"):
        raise gguf_error(listing)
    if _top_level(listing, PICKLES):
        raise pickle_error(listing)
    raise BadInput(f"{listing} holds no .safetensors or .onnx file: name the model's own folder")


def checkpoint_files(listing: Listing) -> list[str]:
    if "model.safetensors" in listing.names:
        return ["model.safetensors"]
    if _INDEX in listing.names:
        path = listing.fetch(_INDEX)
        shards = JsonObject(read_json(path), path).section("weight_map").values.values()
        return sorted({inside(shard, path) for shard in shards})
    return _top_level(listing, ".safetensors")


def external_files(graph: Path) -> list[str]:
    """The files that an ONNX graph keeps its weights in, relative to its folder."""

    def locations(message: Message, kind: str) -> Iterator[str]:
        if kind == "entry" and message.text(1) == "location":
            yield message.text(2)
        for number, inner in _TO_EXTERNAL_DATA.get(kind, {}).items():
            for each in message.messages(number):
                yield from locations(each, inner)

    with _model_message(graph) as model:
        names = set(locations(model, "model"))
    return sorted(inside(name, graph) for name in names)


def graph_outputs(graph: Path) -> set[str]:
    with _model_message(graph) as model:
        return {port.text(1) for each in model.messages(_GRAPH) for port in each.messages(_OUTPUTS)}


@contextmanager
def _model_message(graph: Path) -> Iterator[Message]:
    data: Any
    with (
        check_file(graph).open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        try:
            yield Message(data, 0, len(data))
        except (ValueError, RecursionError):
            raise BadInput(f"{graph} is truncated or is not an ONNX model: download it again") from None


def inside(name: object, named_by: Path) -> str:
    """A relative path that one of the model's files gave. It may not lead out of the model's folder."""
    if isinstance(name, str) and "\0" not in name and ":" not in name:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.parts and not path.is_absolute() and ".." not in path.parts:
            return str(path)
    raise BadInput(f"{named_by} names {name!r}, which is not a file in its folder: download the model again")


def _top_level(listing: Listing, suffix: str | tuple[str, ...], folder: str = "") -> list[str]:
    return sorted(n for n in listing.names if n.lower().endswith(suffix) and n.rpartition("/")[0] == folder)
