"""Bring a program of format 1 up to date."""

from dataclasses import replace

from edgeattn.op.program import Op, Product, Program

# As protobuf encodes a node's op_type, and an attribute's name with the integer after it.
_MATMUL, _LEVEL_4 = b"\x22\x0bMatMulNBits", b"\x0a\x0eaccuracy_level\x18\x04"


def with_rounding(program: Program, graph: bytes) -> Program:
    """Format 1 does not record `Product.rounds_activations`, but its fused ONNX `graph` tells.

    Activations are rounded if every MatMulNBits allows it, those in the graph's functions too.
    """
    if graph.count(_LEVEL_4) != graph.count(_MATMUL):
        return program

    def upgraded(op: Op) -> Op:
        if isinstance(op, Product) and any(each.blocks for each in op.matrices):
            return replace(op, rounds_activations=True)
        return op

    return Program(
        tuple(
            replace(routine, ops={name: upgraded(op) for name, op in routine.ops.items()})
            for routine in program.routines
        )
    )
