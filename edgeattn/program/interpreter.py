"""What a program's ops mean, in float64. Devices are tested against this."""

from collections.abc import Mapping

import numpy as np

from edgeattn.op.spec import Array
from edgeattn.program.ops import Elementwise, Gather, Input, Join, MatMul, Norm, Op
from edgeattn.program.weights import Files, TensorRef


def interpret(ops: Mapping[str, Op], files: Files, host: Mapping[str, Array]) -> dict[str, Array]:
    """Every op's result. Attention has a reference of its own, and may not be among them."""
    rows: dict[str, Array] = {}

    def vector(stored: TensorRef | None, default: float) -> Array | float:
        return default if stored is None else files.read(stored)

    for name, op in ops.items():
        match op:
            case Input():
                y = host[op.name].reshape(-1, op.width).astype(np.float64)
            case Gather():
                sources = [rows[x] if isinstance(x, str) else x.dense(files) for x in op.sources]
                y = np.concatenate(sources)[host[op.indices].ravel()]
            case MatMul():
                x = rows[op.x] if op.epsilon is None else _normalised(rows[op.x], op.epsilon)
                matrix = np.concatenate([each.dense(files) for each in op.matrices])
                y = (x * vector(op.gain, 1)) @ matrix.T + vector(op.bias, 0)
                y, factor = np.split(y, 2, axis=1) if op.gated else (y, 1)
                y = (op.activation(y) if op.activation else y) * factor
            case Norm():
                y = rows[op.x].copy()
                x = y[:, : op.columns].reshape(-1, op.size)
                x = _normalised(x - op.centered * x.mean(axis=1, keepdims=True), op.epsilon)
                y[:, : op.columns] = x.reshape(-1, op.columns)
                y = y * vector(op.gain, 1) + vector(op.bias, 0)
            case Elementwise():
                y = op.activation(rows[op.x]) if op.activation else rows[op.x]
                y = y * (rows[op.times] if op.times else 1) * vector(op.gain, 1) + vector(op.bias, 0)
            case Join():
                y = np.concatenate([rows[source][:, first:end] for source, first, end in op.parts], axis=1)
            case _:
                raise NotImplementedError(op.op)
        rows[name] = y + rows[residual] if (residual := getattr(op, "residual", None)) else y
    return rows


def _normalised(x: Array, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + epsilon))
