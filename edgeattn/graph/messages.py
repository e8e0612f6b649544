"""Read the nodes and tensors of a serialized ONNX graph without the onnx package, which a phone lacks.

Fields go by their numbers in onnx.proto. Damage raises ValueError or LookupError.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from edgeattn.graph.wire import fields, read_varint
from edgeattn.op import Array
from edgeattn.program.weights import Files, TensorRef

DTYPES = {1: "float32", 6: "int32", 7: "int64", 9: "bool", 10: "float16", 11: "float64"}

_GRAPH = 7  # of a model
_NODE, _INITIALIZER = 1, 5  # of a graph
_INPUT, _OUTPUT, _OP, _ATTRIBUTE, _DOMAIN = 1, 2, 4, 5, 7  # of a node
_KEY, _INT, _TENSOR, _INTS, _KIND = 1, 3, 5, 8, 20  # of an attribute
_KIND_INT, _KIND_TENSOR, _KIND_INTS = 2, 4, 7
_DIMS, _DTYPE, _FLOATS, _INT32S, _INT64S, _NAME, _RAW, _DOUBLES, _EXTERNAL = 1, 2, 4, 5, 7, 8, 9, 10, 13
_VALUE = 2  # of an entry of external data, after its key


class Message:
    def __init__(self, data: bytes, start: int, end: int) -> None:
        self.data = data
        self.spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for number, _, body, last in fields(data, start, end):
            self.spans[number].append((body, last))

    def messages(self, number: int) -> list["Message"]:
        return [Message(self.data, *span) for span in self.spans[number]]

    def texts(self, number: int) -> list[str]:
        return [self.data[start:end].decode() for start, end in self.spans[number]]

    def text(self, number: int) -> str:
        return "".join(self.texts(number)[-1:])

    def ints(self, number: int) -> list[int]:
        """Packed or not."""
        found = []
        for at, end in self.spans[number]:
            while at < end:
                value, at = read_varint(self.data, at, end)
                found.append(value - (value >> 63 << 64))
        return found


class TensorMessage(Message):
    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.ints(_DIMS))

    @property
    def dtype(self) -> str | None:
        """None for a type that is not among DTYPES."""
        return DTYPES.get(self.ints(_DTYPE)[0])

    @property
    def is_external(self) -> bool:
        return bool(self.spans[_EXTERNAL])

    def place(self, graph_offset: int) -> tuple[str, int] | None:
        """The file and offset of its bytes, as in `TensorRef`, for a graph among a program's constants."""
        if self.is_external:
            entries = {each.text(_KEY): each.text(_VALUE) for each in self.messages(_EXTERNAL)}
            return entries["location"], int(entries.get("offset", 0))
        spans = self.spans[_RAW] + self.spans[_FLOATS]
        return ("", graph_offset + spans[0][0]) if len(spans) == 1 else None

    def array(self, files: Files) -> Array:
        """External data is mapped for as long as the array lives."""
        if self.dtype is None:
            raise ValueError("a tensor's type is not supported")
        dtype = np.dtype(self.dtype)
        if self.is_external and (place := self.place(0)):
            raw = files.map(TensorRef(*place, "uint8", (math.prod(self.shape) * dtype.itemsize,)))
            return np.asarray(raw).view(dtype).reshape(self.shape)
        if spans := self.spans[_RAW] + self.spans[_FLOATS] + self.spans[_DOUBLES]:
            content = b"".join(self.data[start:end] for start, end in spans)
            return np.frombuffer(content, dtype).reshape(self.shape)
        numbers = np.array(self.ints(_INT32S) + self.ints(_INT64S), np.int64).reshape(self.shape)
        return numbers.astype(np.uint16).view(dtype) if dtype == np.float16 else numbers.astype(dtype)


class Node(NamedTuple):
    op: str
    """After its domain, if it has one."""
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    """An int, a list of ints, a Tensor, or None for any other kind."""


def read_graph(model: bytes) -> tuple[list[Node], dict[str, TensorMessage]]:
    """The nodes in their order, and the initializers by name."""
    graph = Message(model, 0, len(model)).messages(_GRAPH)[0]
    tensors = (TensorMessage(model, *span) for span in graph.spans[_INITIALIZER])
    return [*map(_node, graph.messages(_NODE))], {each.text(_NAME): each for each in tensors}


def _node(node: Message) -> Node:
    op = ".".join(filter(None, (node.text(_DOMAIN), node.text(_OP))))
    attributes = {each.text(_KEY): _attribute(each) for each in node.messages(_ATTRIBUTE)}
    return Node(op, node.texts(_INPUT), node.texts(_OUTPUT), attributes)


def _attribute(attribute: Message) -> int | list[int] | TensorMessage | None:
    kind = attribute.ints(_KIND)
    if kind == [_KIND_INT]:
        return (attribute.ints(_INT) or [0])[-1]
    if kind == [_KIND_INTS]:
        return attribute.ints(_INTS)
    return TensorMessage(attribute.data, *attribute.spans[_TENSOR][0]) if kind == [_KIND_TENSOR] else None
