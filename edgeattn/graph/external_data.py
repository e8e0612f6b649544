"""Tensors that a serialized ONNX model keeps in other files, without the onnx package."""

import math
from collections.abc import Callable
from typing import NamedTuple

from edgeattn.graph.messages import TensorMessage
from edgeattn.graph.wire import fields

# Fields, by their numbers in onnx.proto. These lead from each message to a tensor.
_HOLDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "subgraph"},
    "subgraph": {1: "node", 5: "tensor"},
}
DATA_TYPE, RAW_DATA, EXTERNAL_DATA, DATA_LOCATION = 2, 9, 13, 14  # of a tensor
# Of an element, for each data type from 1 on.
_BITS = (32, 8, 8, 16, 16, 32, 64, 0, 8, 16, 64, 32, 64, 64, 128, 16, 8, 8, 8, 8, 4, 4, 4, 8, 2, 2, 6, 6)


class Span(NamedTuple):
    location: str
    start: int
    end: int


def external_span(tensor: TensorMessage) -> Span | None:
    """Where its bytes are, unless they are in the model. Damage raises ValueError or LookupError."""
    if not any(tensor.ints(DATA_LOCATION)[-1:]) or not (place := tensor.place(0)):
        return None
    location, start = place
    bits = math.prod(tensor.shape) * _BITS[tensor.ints(DATA_TYPE)[-1] - 1]
    return Span(location, start, start + (bits + 7) // 8)


def with_subgraph_tensors_inline(model: bytes, read: Callable[[Span], bytes]) -> bytes:
    """The branches of an If and the body of a Loop then need no other file."""

    def copy(kind: str, start: int, end: int, nested: bool) -> bytes:
        span = external_span(TensorMessage(model, start, end)) if kind == "tensor" else None
        parts = [] if span is None else [_with_length(RAW_DATA, read(span))]
        for number, first, body, last in fields(model, start, end):
            inner = _HOLDS.get(kind, {}).get(number)
            if inner and (nested or inner != "tensor") and model.find(b"location", body, last) >= 0:
                parts.append(_with_length(number, copy(inner, body, last, nested or inner == "subgraph")))
            elif span is None or number not in (RAW_DATA, EXTERNAL_DATA, DATA_LOCATION):
                parts.append(model[first:last])
        return b"".join(parts)

    return copy("model", 0, len(model), False)


def _with_length(number: int, body: bytes) -> bytes:
    """A field, with its length in the five bytes that the largest needs."""
    size = len(body)
    return (
        bytes([number << 3 | 2, *(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), size >> 28])
        + body
    )
