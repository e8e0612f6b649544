"""Read a format 1 folder's program, and find in its fused graph what that format does not record."""

import re
from dataclasses import replace
from pathlib import Path

from edgeattn.errors import BadInput
from edgeattn.graph.messages import Node, TensorMessage, read_graph
from edgeattn.program.fused import GRAPH_FILE, Fused, Lowered
from edgeattn.program.manifest import LENGTH, POSITION_IDS, POSITIONS
from edgeattn.program.ops import MatMul, Op, Program
from edgeattn.program.weights import Files

# As protobuf encodes a node's op_type, and an attribute's name with the integer after it.
_MATMUL, _LEVEL_4 = b"\x22\x0bMatMulNBits", b"\x0a\x0eaccuracy_level\x18\x04"
_ORDERINGS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_KEEP_LARGEST = ("Cast", "ReduceMax", "Reshape", "Squeeze", "Unsqueeze")


def read_program(lowered: Lowered) -> Program:
    """Format 1 has other names for a MatMul and for an op's `residual`."""
    text = lowered.json.replace(b'"op": "product"', b'"op": "matmul"')
    return lowered._replace(json=re.sub(rb'"onto"(?=: (null|"))', b'"residual"', text)).program()


def with_quantization(program: Program, graph: bytes) -> Program:
    """Format 1 does not record `MatMul.quantizes_activations`, but its fused ONNX `graph` tells.

    Activations are quantized if every MatMulNBits allows it, those in the graph's functions too.
    """
    if graph.count(_LEVEL_4) != graph.count(_MATMUL):
        return program

    def upgraded(op: Op) -> Op:
        if isinstance(op, MatMul) and any(each.blocks for each in op.matrices):
            return replace(op, quantizes_activations=True)
        return op

    return Program(
        tuple(
            replace(routine, ops={name: upgraded(op) for name, op in routine.ops.items()})
            for routine in program.routines
        )
    )


def rope_switch(fused: Fused) -> int | None:
    """The number that the graph compares the sequence's length with, to choose its angles."""
    if LENGTH.encode() not in fused.graph and b"ReduceMax" not in fused.graph:
        return None
    try:
        return _compared_with_length(*read_graph(fused.graph))
    except (ValueError, LookupError) as error:
        raise BadInput(f"{GRAPH_FILE} is damaged ({error}): prepare the model again") from None


def _compared_with_length(nodes: list[Node], initializers: dict[str, TensorMessage]) -> int | None:
    numbers = {name: _integer(tensor) for name, tensor in initializers.items()}
    # By how much each value's largest element exceeds the length, and the values that have only that element.
    excess = {LENGTH: 0, POSITION_IDS: -1, POSITIONS: -1}
    single = {LENGTH}
    for op, inputs, (output, *_), attributes in nodes:
        first, second, *_ = *inputs, "", ""
        if op == "Constant":
            numbers[output] = attributes.get("value_int", _integer(attributes.get("value")))
        elif first in excess:
            number = numbers.get(second)
            if op in _ORDERINGS and first in single and number is not None:
                return number - excess[first] - (op in ("GreaterOrEqual", "Less"))
            if op in _KEEP_LARGEST or (op == "Add" and number is not None):
                excess[output] = excess[first] + (number or 0 if op == "Add" else 0)
                if first in single or op == "ReduceMax":
                    single.add(output)
    return None


def _integer(tensor: object) -> int | None:
    """Of a tensor that holds just one."""
    if not isinstance(tensor, TensorMessage) or tensor.is_external or tensor.dtype not in ("int32", "int64"):
        return None
    return int(tensor.array(Files(Path(), b"")).item()) if set(tensor.shape) <= {1} else None
