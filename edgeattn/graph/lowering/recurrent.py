"""The layers that keep a state of a fixed size.

    Transpose -> [Split, Mul] -> CausalConvWithState -> [Mul] -> Transpose            Convolve

    q, k, each of length one in every head --+
    v ---------------------------------------+--> LinearAttention                     DeltaRule
    scale * Softplus(a + bias), Sigmoid(b) --+

LinearAttentionGate is that last line as one node.
"""

import math

import numpy as np
import onnx_ir as ir

from edgeattn.graph.lowering import columns, norms
from edgeattn.graph.lowering.walk import Walk
from edgeattn.graph.nodes import CONVOLUTIONS, NoMatch, attribute, kind, made_by, optional, required
from edgeattn.graph.schemas import unknown_part
from edgeattn.graph.states import ports_of
from edgeattn.program.ops import (
    MAX_STATE_DIM,
    MAX_TAPS,
    Activation,
    Convolve,
    DeltaRule,
    Elementwise,
    Norm,
)
from edgeattn.program.weights import TensorRef

_ACTIVATIONS = {"none": None, "silu": Activation("silu"), "swish": Activation("silu")}
_DEFAULTS = {"ndim": 1, "dilation": 1, "state_window": 0, "update_rule": "gated_delta"}
_DEFAULTS |= {"input_channel_offset": 0, "input_channels": 0, "state_channels_last": -1, "state_length": 0}
_DEFAULTS |= {"state_update_capacity": 0}


def is_channels_first(node: ir.Node | None) -> bool:
    return node is not None and kind(node) in CONVOLUTIONS and not attribute(node, "channels_last")


def convolution(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    if is_channels_first(node):
        raise NoMatch("its result is not transposed back to a row for each token")
    return _convolve(walk, node, value, walk.whole_rows(node.inputs[0]))


def transposed(walk: Walk, value: ir.Value | None) -> str:
    """The op with a row for each token of `value`, which is (batch, columns, tokens)."""
    node = value.producer() if value else None
    if value is None or node is None or len(shape := walk.facts.shape(value)) != 3:
        raise NoMatch("it reorders the last axis")
    op, first = kind(node), optional(node, 0)
    if op == "Transpose" and tuple(attribute(node, "perm", ())) == (0, 2, 1):
        return walk.whole_rows(first)
    if op == "Cast":
        return transposed(walk, first)
    if is_channels_first(node):
        x = transposed(walk, first)
        with walk.blaming(node):
            return _convolve(walk, node, value, x)
    if op == "Split" and attribute(node, "axis") in (1, -2):
        x = transposed(walk, first)
        return columns.taken(walk, node, value, x, 1, walk.widths[x])
    if op == "Sigmoid":
        return walk.emit(Elementwise(transposed(walk, first), Activation("sigmoid")))
    if op == "Mul" and all(walk.facts.shape(each) == shape for each in node.inputs):
        return walk.emit(Elementwise(transposed(walk, first), times=transposed(walk, node.inputs[1])))
    raise NoMatch("it reorders the last axis")


def delta_rule(walk: Walk, node: ir.Node, value: ir.Value) -> str:
    state = _state(walk, node, value)
    q, k, v = (walk.whole_rows(required(node, index)) for index in range(3))
    key_heads, value_heads = attribute(node, "q_num_heads"), attribute(node, "kv_num_heads")
    key_dim, value_dim = walk.widths[q] // key_heads, walk.widths[v] // value_heads
    if walk.widths[k] != walk.widths[q] or value_heads % key_heads:
        raise NoMatch("its keys do not have the heads of its queries")
    if max(key_dim, value_dim) > MAX_STATE_DIM:
        raise NoMatch(f"its heads are wider than {MAX_STATE_DIM}")
    (q, q_length, q_epsilon), (k, k_length, epsilon) = _unit(walk, q, key_dim), _unit(walk, k, key_dim)
    if q_epsilon != epsilon or not math.isclose(k_length, 1, rel_tol=1e-6):
        raise NoMatch("its queries and keys are not scaled to length one in the same way")
    a, b, decay_scale, decay_bias = _gates(walk, required(node, 4), required(node, 5), value_heads)
    x, gates = columns.side_by_side(walk, [q, k, v]), columns.side_by_side(walk, [a, b])
    scale = q_length * (attribute(node, "scale") or key_dim**-0.5)
    sizes = (key_heads, value_heads, key_dim, value_dim)
    return walk.emit(DeltaRule(x, gates, *sizes, decay_scale, decay_bias, epsilon, scale, state))


def _convolve(walk: Walk, node: ir.Node, value: ir.Value, x: str) -> str:
    state, weights = _state(walk, node, value), walk.tensors.array(required(node, 1))
    if weights.shape[:-1] != (walk.widths[x], 1) or not 2 <= weights.shape[-1] <= MAX_TAPS:
        raise NoMatch(f"it does not have from 2 to {MAX_TAPS} taps for each channel")
    bias = optional(node, 2)
    added = walk.vector(bias, walk.widths[x]) if bias and walk.tensors.array(bias).any() else None
    activation = _ACTIVATIONS[attribute(node, "activation", "none")]
    return walk.emit(Convolve(x, walk.constants.add(weights[:, 0].T), state, added, activation))


def _state(walk: Walk, node: ir.Node, value: ir.Value) -> int:
    if part := unknown_part(node):
        raise NoMatch(f"edgeattn does not know its {part}")
    for name, default in _DEFAULTS.items():
        if (found := attribute(node, name, default)) != default:
            raise NoMatch(f"there is no kernel for its {name} of {found!r}")
    ports, pasts = ports_of(walk.facts, node), [each.past for each in walk.states]
    if value.index() or ports is None or ports[0].name not in pasts:
        raise NoMatch("only a decoder from `load` keeps its state, as an input and an output of the model")
    return pasts.index(str(ports[0].name))


def _unit(walk: Walk, name: str, size: int) -> tuple[str, float, float]:
    """For an op that is length * x / sqrt(a head's sum of squares + epsilon): x, length and epsilon."""
    length, op = 1.0, walk.ops[name]
    while isinstance(op, Elementwise | Norm) and not (op.bias or op.residual):
        gains = walk.constants.get(op.gain) if op.gain else np.ones(1)
        if np.ptp(gains):
            break
        length *= float(gains[0])
        if isinstance(op, Norm):
            if op.centered or op.size != size:
                break
            return op.x, length * math.sqrt(size), op.epsilon * size
        activation = op.activation or Activation()
        if op.times or activation.function != "identity":
            break
        length, op = length * activation.before * activation.after, walk.ops[op.x]
    raise NoMatch("its queries and keys are not scaled to length one")


def _gates(walk: Walk, decay: ir.Value, beta: ir.Value, heads: int) -> tuple[str, str, TensorRef, TensorRef]:
    """a, b, and the scale and the bias of the decay."""
    facts = walk.facts

    def with_vector(node: ir.Node | None) -> tuple[ir.Value | None, ...]:
        """Its two inputs, the constant last."""
        return tuple(sorted(node.inputs, key=walk.is_vector)) if node else (None, None)

    gate = norms.step(facts, decay, "ms.LinearAttentionGate")
    outputs = [norms.uncast(facts, each) for each in (decay, beta)]
    if gate and not unknown_part(gate) and list(gate.outputs) == outputs:
        a, bias, scale, b = gate.inputs
    else:
        softened, scale = with_vector(made_by(outputs[0], "Mul"))
        softplus, sigmoid = norms.step(facts, softened, "Softplus"), made_by(outputs[1], "Sigmoid")
        a, bias = with_vector(softplus and norms.step(facts, softplus.inputs[0], "Add"))
        b = sigmoid.inputs[0] if sigmoid else None
    if a and b and walk.is_vector(scale) and walk.is_vector(bias):
        vectors = walk.vector(scale, heads), walk.vector(bias, heads)
        if vectors[0] and vectors[1] and walk.columns(a) == walk.columns(b) == heads:
            return walk.whole_rows(a), walk.whole_rows(b), vectors[0], vectors[1]
    raise NoMatch("its gates are not a softplus and a sigmoid for each head")
