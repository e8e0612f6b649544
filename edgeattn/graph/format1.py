"""What the manifest of a format 1 folder does not say, read from its graph with no onnx package."""

from collections import defaultdict

from edgeattn.errors import BadInput
from edgeattn.graph.fused import GRAPH_FILE, Fused
from edgeattn.graph.manifest import LENGTH, POSITION_IDS, POSITIONS
from edgeattn.graph.wire import fields, read_varint

# Fields, by their numbers in onnx.proto.
_GRAPH, _NODE, _INITIALIZER = 7, 1, 5
_INPUT, _OUTPUT, _OP, _ATTRIBUTE = 1, 2, 4, 5
_ATTRIBUTE_INT, _ATTRIBUTE_TENSOR = 3, 5
_INT64_DATA, _NAME, _RAW_DATA = 7, 8, 9

_ORDERINGS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_KEEP_LARGEST = ("Cast", "ReduceMax", "Reshape", "Squeeze", "Unsqueeze")

_Message = defaultdict[int, list[bytes]]


def rope_switch(fused: Fused) -> int | None:
    """The number that the graph compares the sequence's length with, to choose its angles."""
    if LENGTH.encode() not in fused.graph and b"ReduceMax" not in fused.graph:
        return None
    try:
        return _compared_with_length(_message(_message(fused.graph)[_GRAPH][0]))
    except (ValueError, IndexError) as error:
        raise BadInput(f"{GRAPH_FILE} is damaged ({error}): prepare the model again") from None


def _compared_with_length(graph: _Message) -> int | None:
    numbers = {tensor[_NAME][0]: _number(tensor) for tensor in map(_message, graph[_INITIALIZER])}
    # By how much each value's largest element exceeds the length, and the values that have only that element.
    excess = {LENGTH.encode(): 0, POSITION_IDS.encode(): -1, POSITIONS.encode(): -1}
    single = {LENGTH.encode()}
    for node in map(_message, graph[_NODE]):
        op, output, (first, second, *_) = node[_OP][0].decode(), node[_OUTPUT][0], [*node[_INPUT], b"", b""]
        if op == "Constant":
            value = _message(node[_ATTRIBUTE][0])
            tensors = value[_ATTRIBUTE_TENSOR]
            numbers[output] = _number(_message(tensors[0])) if tensors else _varint(value[_ATTRIBUTE_INT])
        elif first in excess:
            number = numbers.get(second)
            if op in _ORDERINGS and first in single and number is not None:
                return number - excess[first] - (op in ("GreaterOrEqual", "Less"))
            if op in _KEEP_LARGEST or (op == "Add" and number is not None):
                excess[output] = excess[first] + (number or 0 if op == "Add" else 0)
                if first in single or op == "ReduceMax":
                    single.add(output)
    return None


def _message(data: bytes) -> _Message:
    message: _Message = defaultdict(list)
    for number, _, start, end in fields(data, 0, len(data)):
        message[number].append(data[start:end])
    return message


def _number(tensor: _Message) -> int | None:
    """Of a tensor that holds one integer."""
    raw = b"".join(tensor[_RAW_DATA])
    return int.from_bytes(raw, "little") if len(raw) in (4, 8) else _varint(tensor[_INT64_DATA])


def _varint(field: list[bytes]) -> int | None:
    return read_varint(field[0], 0, len(field[0]))[0] if field and field[0] else None
