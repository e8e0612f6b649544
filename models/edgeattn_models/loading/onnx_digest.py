"""A hash of what an ONNX model computes. Saved conversations hold it, so it never changes.

It leaves out notes, the producer, the names of nodes and of inner values, inferred shapes, the order of
initializers and attributes, and where tensors are stored. Any other field counts, even an unknown one.
"""

import hashlib
import mmap
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from edgeattn.errors import BadInput
from edgeattn.graph.external_data import RAW_DATA, external_span
from edgeattn.graph.messages import Message, TensorMessage
from edgeattn_models.layout import inside
from edgeattn_models.loading import digests


class _Fields(NamedTuple):
    """What becomes of a message's fields, by their numbers in onnx.proto."""

    ignored: Collection[int] = ()
    messages: dict[int, str] = {}  # noqa: RUF012  (never changed)
    unordered: Collection[int] = ()
    """Messages whose order means nothing."""
    names: Collection[int] = ()
    """Of values."""
    numbers: Collection[int] = ()
    """Lists that one writer packs and another does not."""
    optional: Collection[int] = ()
    """One writer leaves these out when they are empty, and another does not."""


_GRAPH_MESSAGES = {1: "node", 5: "initializer", 11: "port", 12: "port"}
_MESSAGES = {
    "model": _Fields((1, 2, 3, 4, 5, 6, 14), {7: "graph", 8: "opset", 25: "function"}, unordered=(8, 25)),
    "opset": _Fields(optional=(1,)),
    "graph": _Fields((2, 10, 13, 16), _GRAPH_MESSAGES, unordered=(5,)),
    "subgraph": _Fields((2, 10, 13, 16), _GRAPH_MESSAGES | {11: "inner port", 12: "inner port"}, (5,)),
    "function": _Fields((8, 12, 14), {7: "node", 9: "opset", 11: "attribute"}, (9, 11), names=(4, 5)),
    "port": _Fields((3, 4)),
    "inner port": _Fields((2, 3, 4), names=(1,)),
    "node": _Fields((3, 6, 9), {5: "attribute"}, unordered=(5,), names=(1, 2), optional=(7, 8)),
    "attribute": _Fields(
        (13,), {5: "tensor", 6: "subgraph", 10: "tensor", 11: "subgraph"}, numbers=(7, 8), optional=(21,)
    ),
    "initializer": _Fields((12, 13, 14, 16), names=(8,), numbers=(1, 5, 7, 11)),
    "tensor": _Fields((8, 12, 13, 14, 16), numbers=(1, 5, 7, 11)),
}
_GRAPH, _INPUTS, _OUTPUTS, _PORT_NAME, _INITIALIZERS, _TENSOR_NAME = 7, 11, 12, 1, 5, 8
_FLOAT_DATA, _DOUBLE_DATA = 4, 10  # the same bytes as raw data


def of_onnx(path: Path) -> str:
    with digests.opened(path) as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _Hasher(path, stream, data).digest("model", 0, len(data))
        except (ValueError, LookupError, RecursionError):
            raise BadInput(f"{path} is damaged or is not an ONNX model: export it again") from None


class _Hasher:
    def __init__(self, path: Path, stream: BinaryIO, data: Any) -> None:
        """`data` maps `stream`. Weights are read and not mapped, so that they do not stay in memory."""
        self._path, self._stream, self._data = path, stream, data
        graph = Message(data, 0, len(data)).messages(_GRAPH)[0]
        ports = [each.text(_PORT_NAME) for each in (*graph.messages(_INPUTS), *graph.messages(_OUTPUTS))]
        # The model's inputs and outputs keep their names. Other values are numbered as nodes mention them.
        self._names: dict[str, str | int] = defaultdict(lambda: len(self._names))
        self._names.update({name: name for name in ("", *ports)})

    def digest(self, kind: str, start: int, end: int) -> str:
        rules, message = _MESSAGES[kind], TensorMessage(self._data, start, end)
        found: dict[int, Any] = {}
        if kind in ("initializer", "tensor"):
            found[RAW_DATA] = self._elements(message)
        for number in sorted(
            message.spans, key=lambda each: (each == _INITIALIZERS, each)
        ):  # after their uses
            spans = message.spans[number]
            if not spans or number in rules.ignored:
                continue
            if inner := rules.messages.get(number):
                hashes = [self.digest(inner, *each) for each in spans if self._is_used(inner, *each)]
                if hashes:
                    found[number] = sorted(hashes) if number in rules.unordered else hashes
            elif number in rules.names:
                found[number] = [self._names[name] for name in message.texts(number)]
            elif number in rules.numbers:
                found[number] = self._of_spans(spans)
            elif number not in rules.optional or self._data[slice(*spans[-1])]:
                found[number] = [self._of_spans([each]) for each in spans]
        return digests.of_values(found)

    def _is_used(self, kind: str, start: int, end: int) -> bool:
        """An initializer that no node and no output mentions plays no part."""
        return kind != "initializer" or Message(self._data, start, end).text(_TENSOR_NAME) in self._names

    def _elements(self, tensor: TensorMessage) -> str:
        """The hash of its raw data, wherever that is. The fields that held it are taken out of `tensor`."""
        span = external_span(tensor)
        inline = [
            each for number in (RAW_DATA, _FLOAT_DATA, _DOUBLE_DATA) for each in tensor.spans.pop(number, ())
        ]
        if span is None:
            return self._of_spans(inline)
        with digests.opened(self._path.parent / inside(span.location, self._path)) as stream:
            return digests.of_span(stream, span.start, span.end)

    def _of_spans(self, spans: list[tuple[int, int]]) -> str:
        if len(spans) == 1:
            return digests.of_span(self._stream, *spans[0])
        return hashlib.sha256(b"".join(self._data[start:end] for start, end in spans)).hexdigest()
