"""The files that an ONNX graph keeps its weights in.

This walks protobuf's wire format itself: phones have no onnx package, and that would read every weight.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from edgeattn.errors import BadInput
from edgeattn_models.formats import check_file
from edgeattn_models.layout import inside

# The fields, by their numbers in onnx.proto, that lead from each message to a tensor's external data.
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def external_files(graph: Path) -> list[str]:
    """Their names, relative to the graph's folder."""
    with check_file(graph).open("rb") as stream:
        try:
            names = set(_locations(stream, "model", os.fstat(stream.fileno()).st_size))
        except (ValueError, RecursionError):
            raise BadInput(f"{graph} is truncated or is not an ONNX model: download it again") from None
    return sorted(inside(name, graph) for name in names)


def _locations(stream: BinaryIO, message: str, end: int) -> Iterator[str]:
    if message == "entry":
        entry = {field: stream.read(size) for field, size in _fields(stream, end)}
        if entry.get(1) == b"location":
            yield entry.get(2, b"").decode()
        return
    for field, size in _fields(stream, end):
        if inner := _PATHS[message].get(field):
            yield from _locations(stream, inner, stream.tell() + size)


def _fields(stream: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """The number and size of each field that has a length, with the stream at its first byte."""
    while stream.tell() < end:
        field, kind = divmod(_varint(stream), 8)
        if kind == _BYTES:
            size = _varint(stream)
            stop = stream.tell() + size
            if stop > end:
                raise ValueError("a field runs past its message")
            yield field, size
            stream.seek(stop)
        elif kind == _VARINT and field:
            _varint(stream)
        elif kind in _FIXED_SIZES:
            stream.seek(_FIXED_SIZES[kind], os.SEEK_CUR)
        else:
            raise ValueError("an unknown wire type")


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number that does not end")
