"""Attention of ai.onnx, from opset 23 on.

q, k, v, mask?, past key?, past value?, nonpad_kv_seqlen? --> Attention --> out, present key?, present value?
"""

import numpy as np
import onnx_ir as ir

from edgeattn.graph import operands
from edgeattn.graph.builder import Builder
from edgeattn.graph.forms import pieces
from edgeattn.graph.nodes import NoMatch, attribute, optional, required, used_output
from edgeattn.graph.schemas import is_on
from edgeattn.graph.site import Scope, Site
from edgeattn.graph.sizes import Size

_MASKED_SCORES = 2


def match(scope: Scope, node: ir.Node) -> Site:
    builder, facts = scope.builder, scope.builder.facts
    q = pieces.by_head(builder, required(node, 0), attribute(node, "q_num_heads"))
    new = [
        pieces.by_head(builder, required(node, index), attribute(node, "kv_num_heads")) for index in (1, 2)
    ]
    k, v = (pieces.after_past(builder, optional(node, 4 + index), new[index]) for index in (0, 1))
    (_, _, queries, dim), keys = facts.shape(q, 4), facts.shape(k, 4)[2]

    masks = []
    if mask := optional(node, 3):
        masks.append(_to_all_keys(builder, pieces.four_axes(builder, mask), keys))
    first = _first_query(builder, queries, keys, facts.shape(new[0])[2])
    if lengths := optional(node, 6):
        masks.append(pieces.before(builder, keys, lengths))
        first = builder.op("Sub", pieces.per_row(builder, lengths), builder.sizes([queries]))
    behind, ahead = (attribute(node, f"{side}_window_size", -1) for side in ("left", "right"))
    ahead = 0 if is_on(node, "is_causal") else ahead
    if max(behind, ahead) >= 0:
        reach = [None if each < 0 else each for each in (behind, ahead)]
        masks.append(pieces.band(builder, queries, keys, first, *reach))

    if used_output(node, 3):
        if attribute(node, "qk_matmul_output_mode") == _MASKED_SCORES and is_on(node, "is_causal"):
            _mask_scores(scope, node, masks)
        raise NoMatch("its scores are also an output")
    if not isinstance(dim, int):
        raise NoMatch("its head size is not fixed")
    scale, softcap = attribute(node, "scale", dim**-0.5), attribute(node, "softcap") or None
    if scale <= 0 or (softcap or 0) < 0:
        raise NoMatch("its scale or its softcap is not positive")
    q_view, k_view, v_view, result = pieces.views(
        builder, q, k, v, node.outputs[0], len(facts.shape(node.inputs[0]))
    )
    outputs = {built: output for index, built in ((1, k), (2, v)) if (output := used_output(node, index))}
    found = operands.Operands(
        node, "Attention", q_view, k_view, v_view, result, scale, softcap, masks, outputs
    )
    return operands.site(scope, found)


def _first_query(builder: Builder, queries: Size, keys: Size, new: Size) -> ir.Value:
    """It stands at the first new key. Before opset 25, onnxruntime lets a lone query after a past see all."""
    past = builder.sizes([keys - new])
    if new in (queries, keys) or builder.facts.opset >= 25:
        return past
    alone = builder.op("Equal", builder.sizes([queries]), builder.constant(1))
    sees_all = builder.op("And", alone, builder.op("Greater", past, builder.constant(0)))
    return builder.op("Where", sees_all, builder.sizes([keys]), past)


def _mask_scores(scope: Scope, node: ir.Node, masks: list[ir.Value]) -> None:
    """onnxruntime leaves `is_causal` out of the scores that it gives, so it gets it as a part of the mask."""
    builder, mask = scope.builder, masks[-1]
    for other in masks[-2::-1]:
        if builder.facts[other].dtype == ir.DataType.BOOL:
            mask = builder.op("And", mask, other)
        else:
            mask = builder.op("Where", mask, other, builder.constant(-np.inf, np.float32))
            mask = builder.cast(mask, builder.facts[node.inputs[0]].dtype)
    node.resize_inputs(max(len(node.inputs), 4))
    node.replace_input_with(3, mask)
    del node.attributes["is_causal"]
    scope.notes.repaired = True


def _to_all_keys(builder: Builder, mask: ir.Value, keys: Size) -> ir.Value:
    """From opset 24 on, a mask may stop short, and hides the keys after it."""
    fact = builder.facts[mask]
    *outer, width = builder.facts.shape(mask)
    if fact.dtype != ir.DataType.BOOL:
        mask = builder.cast(mask, ir.DataType.FLOAT)
    if width == keys or builder.facts.opset < 24:
        return mask
    fill = (
        builder.constant(False, bool)
        if fact.dtype == ir.DataType.BOOL
        else builder.constant(-np.inf, np.float32)
    )
    return builder.op(
        "Concat", mask, builder.op("Expand", fill, builder.sizes([*outer, keys - width])), axis=3
    )
