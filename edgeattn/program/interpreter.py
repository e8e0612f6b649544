"""What a program's ops mean, in float64. Devices are tested against this."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgeattn.op import Array, Rotation, reference
from edgeattn.program.manifest import Attention
from edgeattn.program.ops import (
    FUNCTIONS,
    Attend,
    Convolve,
    DeltaRule,
    Elementwise,
    Gather,
    Input,
    Join,
    MatMul,
    Norm,
    Op,
)
from edgeattn.program.weights import Files, TensorRef


def interpret(
    ops: Mapping[str, Op], files: Files, host: Mapping[str, Array], attentions: Sequence[Attention] = ()
) -> dict[str, Array]:
    """Every op's result, if the rows are one whole sequence."""
    rows: dict[str, Array] = {}
    layers: dict[int, tuple[Array, Array]] = {}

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
            case Convolve():
                x, y = np.concatenate([np.zeros(op.state_shape), rows[op.x]]), np.zeros_like(rows[op.x])
                for tap, weights in enumerate(files.read(op.weights)):
                    y += x[tap : tap + len(y)] * weights
                y += vector(op.bias, 0)
                y = op.activation(y) if op.activation else y
            case DeltaRule():
                y = _delta_rule(op, rows[op.x], rows[op.gates], files)
            case Attend():
                y = _attend(op, attentions[op.index], rows[op.x], host, layers)
        rows[name] = y + rows[residual] if (residual := getattr(op, "residual", None)) else y
    return rows


def _attend(
    op: Attend,
    attention: Attention,
    x: Array,
    host: Mapping[str, Array],
    layers: dict[int, tuple[Array, Array]],
) -> Array:
    def heads(x: Array, count: int, *, turns: bool) -> Array:
        x = x.reshape(len(x), count, -1)
        if turns and op.angles:
            cos, sin = (host[name].reshape(-1, attention.rope_dim // 2)[-len(x) :] for name in op.angles)
            x = Rotation(cos, sin, attention.interleaved).apply(x)
        return x.swapaxes(0, 1)[None]

    ends = np.cumsum([attention.heads, attention.kv_heads]) * attention.head_dim
    q, k, v = np.split(x, ends, axis=1)
    if not op.shared:
        layers[attention.layer] = (
            heads(k, attention.kv_heads, turns=True),
            heads(v, attention.kv_heads, turns=False),
        )
    spec = replace(attention.spec("float32"), mask=host[op.mask] if op.mask else None)
    y = reference.attention(heads(q, attention.heads, turns=True), *layers[attention.layer], spec)
    return np.asarray(y[0].swapaxes(0, 1).reshape(len(x), -1))


def _delta_rule(op: DeltaRule, x: Array, gates: Array, files: Files) -> Array:
    def unit(x: Array) -> Array:
        x = x.reshape(len(x), op.key_heads, op.key_dim).repeat(op.value_heads // op.key_heads, axis=1)
        return np.asarray(x / np.sqrt(np.sum(x * x, axis=2, keepdims=True) + op.epsilon))

    q, k, v = np.split(x, [op.key_heads * op.key_dim, 2 * op.key_heads * op.key_dim], axis=1)
    q, k, v = unit(q), unit(k), v.reshape(len(x), op.value_heads, op.value_dim)
    a, b = np.split(gates, 2, axis=1)
    decay = np.exp(files.read(op.decay_scale) * np.logaddexp(0, a + files.read(op.decay_bias)))
    beta = FUNCTIONS["sigmoid"](b)

    state, y = np.zeros(op.state_shape), np.empty_like(v)
    for t in range(len(x)):
        state *= decay[t, :, None, None]
        error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state += np.einsum("hk,h,hv->hkv", k[t], beta[t], error)
        y[t] = op.scale * np.einsum("hk,hkv->hv", q[t], state)
    return y.reshape(len(x), op.value_heads * op.value_dim)


def _normalised(x: Array, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + epsilon))
