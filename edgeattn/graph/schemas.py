"""What we know of the ops that fusing replaces. Whatever else a node has may change its result."""

from typing import NamedTuple

import onnx_ir as ir

from edgeattn.graph.nodes import attribute, kind, used_output


class Schema(NamedTuple):
    inputs: int
    outputs: int
    attributes: str
    """Their names, with spaces between."""


SCHEMAS = {
    "Attention": Schema(
        7,
        4,
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size "
        "scale softcap softmax_precision",
    ),
    "CausalConvWithState": Schema(4, 2, "activation"),
    "LinearAttention": Schema(6, 2, "chunk_size kv_num_heads q_num_heads scale update_rule"),
    "RotaryEmbedding": Schema(4, 1, "interleaved num_heads rotary_embedding_dim"),
    "Softmax": Schema(1, 1, "axis"),
    "ms.Attention": Schema(
        7,
        2,
        "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes "
        "rotary_embedding_dim scale unidirectional",
    ),
    "ms.CausalConvWithState": Schema(
        4,
        3,
        "activation channels_last dilation input_channel_offset input_channels ndim "
        "state_channels_last state_length state_update_capacity state_window",
    ),
    "ms.GatedRMSNorm": Schema(3, 1, "activation epsilon"),
    "ms.GroupQueryAttention": Schema(
        17,
        4,
        "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size "
        "num_heads q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache "
        "smooth_softmax softcap v_quant_type",
    ),
    "ms.LinearAttention": Schema(6, 2, "chunk_size kv_num_heads q_num_heads scale state_window update_rule"),
    "ms.LinearAttentionGate": Schema(4, 2, ""),
    "ms.MRotaryEmbedding": Schema(
        4, 1, "interleaved is_packed_batching mrope_layout mrope_section num_heads rotary_embedding_dim scale"
    ),
    "ms.MultiHeadAttention": Schema(10, 4, "mask_filter_value num_heads scale unidirectional"),
    "ms.QAttention": Schema(
        9, 2, "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional"
    ),
    "ms.RotaryEmbedding": Schema(4, 1, "interleaved is_packed_batching num_heads rotary_embedding_dim scale"),
}


def unknown_part(node: ir.Node) -> str | None:
    """An attribute, input or output of `node` that we do not know, such as "attribute 'dropout'"."""
    schema = SCHEMAS[kind(node)]
    parts = [f"attribute {name!r}" for name in node.attributes if name not in schema.attributes.split()]
    parts += [f"input {at}" for at in range(schema.inputs, len(node.inputs)) if node.inputs[at]]
    parts += [f"output {at}" for at in range(schema.outputs, len(node.outputs)) if used_output(node, at)]
    return parts[0] if parts else None


def is_on(node: ir.Node, name: str) -> bool:
    """onnxruntime turns an option on for 1 alone: 2 is off."""
    return bool(attribute(node, name) == 1)
