"""Leave a model's large tensors in its file, by turning them into external data that points back at it.

Parsing the file whole would copy every weight, and writing the fused graph would copy it again. So this
walks the protobuf encoding, where a message is a run of (tag, varint) and (tag, length, bytes).
"""

from collections.abc import Iterator
from mmap import mmap

MAX_NESTING = 16
LARGE = 4096  # bytes; onnxruntime wants shapes and axes inside the graph

# The fields of each message that can lead to a tensor.
_HOLDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 9, 13, 14
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_TAG_OF_EXTERNAL_DATA = bytes([_EXTERNAL_DATA << 3 | _BYTES])


class TooDeep(ValueError):
    pass


def without_weights(data: mmap | bytes, location: str) -> bytes:
    """The model in `data`, which is the file `location`. Raises ValueError if it is not protobuf."""

    def copy(kind: str, start: int, end: int, depth: int) -> bytes:
        if depth > MAX_NESTING:
            raise TooDeep
        parts = []
        for number, first, body, last in fields(data, start, end):
            if last - body < LARGE:
                parts.append(data[first:last])
            elif kind == "tensor" and number == _RAW_DATA:
                parts.append(_reference(location, body, last - body))
            elif inner := _HOLDS.get(kind, {}).get(number):
                parts.append(_field(number, copy(inner, body, last, depth + (inner == "graph"))))
            else:
                parts.append(data[first:last])
        if kind == "tensor" and any(part.startswith(_TAG_OF_EXTERNAL_DATA) for part in parts):
            parts.append(bytes([_DATA_LOCATION << 3 | _VARINT, 1]))  # the last value of a field wins
        return b"".join(parts)

    return copy("model", 0, len(data), -1)


def _reference(location: str, offset: int, length: int) -> bytes:
    entries = {"location": location, "offset": str(offset), "length": str(length)}
    return b"".join(
        _field(_EXTERNAL_DATA, _field(1, key.encode()) + _field(2, value.encode()))
        for key, value in entries.items()
    )


def fields(data: mmap | bytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, start, start of its body, and end."""
    while at < end:
        tag, body = read_varint(data, at, end)
        if tag & 7 == _BYTES:
            length, body = read_varint(data, body, end)
            last = body + length
        elif tag & 7 == _VARINT:
            last = read_varint(data, body, end)[1]
        else:
            last = body + {_FIXED64: 8, _FIXED32: 4}.get(tag & 7, end)
        if last > end or tag < 8:
            raise ValueError("a field runs past the end")
        yield tag >> 3, at, body, last
        at = last


def read_varint(data: mmap | bytes, at: int, end: int) -> tuple[int, int]:
    value = 0
    for place in range(min(10, end - at)):
        byte = data[at + place]
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("a number runs past the end")


def _field(number: int, body: bytes) -> bytes:
    length, head = len(body), bytearray([number << 3 | _BYTES])
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + body
