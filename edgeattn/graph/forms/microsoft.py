"""onnxruntime's MultiHeadAttention, and its Attention and QAttention, which also hold the projection.

q, k, v, bias?, padding?, added mask?, past key?, past value? --> MultiHeadAttention --> out, presents?
x, weights, bias?, padding?, past?, added mask?               --> Attention --> out, present?
"""

import numpy as np
import onnx_ir as ir

from edgeattn.graph import operands
from edgeattn.graph.builder import Builder
from edgeattn.graph.forms import pieces
from edgeattn.graph.nodes import MICROSOFT, NoMatch, attribute, optional, required, used_output
from edgeattn.graph.schemas import is_on
from edgeattn.graph.site import Scope, Site
from edgeattn.graph.sizes import Size, divide


def match_multi_head(scope: Scope, node: ir.Node) -> Site:
    builder, facts = scope.builder, scope.builder.facts
    if used_output(node, 3):
        raise NoMatch("its scores are also an output")
    if any(node.inputs[8:]):
        raise NoMatch("its past and present share one buffer")
    parts = [each for index in range(3) if (each := optional(node, index))]
    if len(shape := facts.shape(parts[-1])) == 5:  # (batch, tokens, heads, 2 or 3, dim)
        packed, flat = parts.pop(), (*shape[:2], shape[2] * shape[4])
        picked = (builder.op("Gather", packed, builder.constant(n), axis=3) for n in range(3 - len(parts)))
        parts += [builder.reshape(each, flat) for each in picked]
    if bias := optional(node, 3):
        start: Size = 0
        for index, part in enumerate(parts):
            if len(shape := facts.shape(part)) == 3:  # keys that come by head have their bias already
                parts[index] = builder.op("Add", part, builder.slice(bias, 0, start, start + shape[2]))
                start += shape[2]
    q, *new = (pieces.by_head(builder, each, attribute(node, "num_heads")) for each in parts)
    k, v = (pieces.after_past(builder, optional(node, 6 + index), new[index]) for index in (0, 1))
    outputs = {built: output for index, built in ((1, k), (2, v)) if (output := used_output(node, index))}
    return _site(scope, node, (q, k, v), new[0], optional(node, 4), optional(node, 5), outputs)


def match_projecting(scope: Scope, node: ir.Node) -> Site:
    builder, facts = scope.builder, scope.builder.facts
    if attribute(node, "do_rotary") or attribute(node, "past_present_share_buffer"):
        raise NoMatch("it has RoPE or a shared buffer, which onnxruntime runs only on CUDA")
    x, weights, bias = required(node, 0), required(node, 1), optional(node, 2)
    if node.op_type == "QAttention":
        padding, past, added = optional(node, 5), optional(node, 8), None
        scales_and_zeros = (optional(node, index) for index in (3, 4, 6, 7))
        packed = builder.op("MatMulIntegerToFloat", x, weights, *scales_and_zeros, bias, domain=MICROSOFT)
    else:
        padding, past, added = (optional(node, index) for index in (3, 4, 5))
        packed = builder.op("MatMul", x, weights)
        packed = packed if bias is None else builder.op("Add", packed, bias)
    widths = attribute(node, "qkv_hidden_sizes") or [divide(facts.shape(packed)[-1], 3)] * 3
    q, *new = (
        pieces.by_head(builder, each, attribute(node, "num_heads")) for each in builder.split(packed, widths)
    )
    pasts = [past and builder.op("Gather", past, builder.constant(index)) for index in (0, 1)]
    k, v = (pieces.after_past(builder, *pair) for pair in zip(pasts, new, strict=True))

    outputs = {}
    if present := used_output(node, 1):
        if widths[1] != widths[2]:
            raise NoMatch("its present stacks keys and values of different sizes")
        halves = (builder.reshape(each, (1, *facts.shape(each))) for each in (k, v))
        outputs[builder.op("Concat", *halves, axis=0)] = present
    return _site(scope, node, (q, k, v), new[0], padding, added, outputs)


def _site(
    scope: Scope,
    node: ir.Node,
    qkv: tuple[ir.Value, ir.Value, ir.Value],
    new_keys: ir.Value,
    padding: ir.Value | None,
    added: ir.Value | None,
    outputs: dict[ir.Value, ir.Value],
) -> Site:
    builder, facts = scope.builder, scope.builder.facts
    (batch, _, queries, dim), keys = facts.shape(qkv[0], 4), facts.shape(qkv[1], 4)[2]
    new = facts.shape(new_keys)[2]
    biases: list[ir.Value] = []
    masks = [] if added is None else [pieces.four_axes(builder, added)]
    if padding is not None:
        fills = (
            builder.constant(each, np.float32) for each in (0, attribute(node, "mask_filter_value", -1e4))
        )
        filled = builder.op("Where", _real_keys(builder, padding, batch, keys), *fills)
        # Where all keys are padding, onnxruntime averages them. In self-attention the query is padding too.
        (masks if new == queries else biases).append(filled)
    if is_on(node, "unidirectional"):
        masks.append(_causal(builder, queries, keys, new))
    if not isinstance(dim, int):
        raise NoMatch("its head size is not fixed")
    q, k, v, result = pieces.views(builder, *qkv, node.outputs[0], 3)
    scale = attribute(node, "scale") or dim**-0.5
    form = node.op_type if node.op_type != "Attention" else f"{MICROSOFT}.Attention"
    found = operands.Operands(node, form, q, k, v, result, scale, None, masks, outputs, biases)
    return operands.site(scope, found)


def _causal(builder: Builder, queries: Size, keys: Size, new: Size) -> ir.Value:
    """The first query stands at the first new key. onnxruntime hides no key from the last query."""
    band = pieces.band(builder, queries, keys, builder.sizes([keys - new]), None, 0)
    if new == queries:
        return band
    is_last = builder.op("Equal", builder.positions(queries), builder.sizes([queries - 1]))
    return builder.op("Or", band, builder.reshape(is_last, (1, 1, queries, 1)))


def _real_keys(builder: Builder, padding: ir.Value, batch: Size, keys: Size) -> ir.Value:
    """`padding` is a mask of two or three axes, or each row's end, or all the ends and then the starts."""
    shape = builder.facts.shape(padding)
    if len(shape) in (2, 3):
        real = builder.op("Greater", padding, builder.constant(0, np.int32))
        return builder.reshape(real, (shape[0], 1, shape[1] if len(shape) == 3 else 1, shape[-1]))
    if shape == (batch,):
        return pieces.before(builder, keys, padding)
    if shape == (2 * batch,):
        ends, starts = (builder.slice(padding, 0, n * batch, (n + 1) * batch) for n in (0, 1))
        too_early = pieces.before(builder, keys, starts)
        return builder.op("And", pieces.before(builder, keys, ends), builder.op("Not", too_early))
    raise NoMatch(f"its padding has the shape {shape}")
