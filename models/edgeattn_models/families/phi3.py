"""Phi-3, 3.5, 4 and 4-mini: a Mistral whose matrices are stored fused. RoPE may turn a part of each head."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from edgeattn_models.family import COMMON, Family, layer_indices, sliding_from
from edgeattn_models.layers import FusedMLP, RMSNorm, SelfAttention, Transformer, pre_norm_layer
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import Projection

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder

DEFAULTS = COMMON | {
    "hidden_act": "silu",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "num_key_value_heads": None,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "vocab_size": 32_064,
}


def describe(config: JsonObject) -> Transformer:
    norm = RMSNorm(config.number("rms_norm_eps"))
    attention = FusedAttention.read(config, sliding_from(0, config)(0), partial=True)
    if attention.rope and attention.window and attention.window >= attention.rope.context:
        attention = replace(attention, window=None)  # as the long-context models have it
    layer = pre_norm_layer(norm, attention, FusedMLP.read(config, gate="gate_up_proj"))
    return Transformer.read(config, [layer for _ in layer_indices(config)], norm)


class FusedAttention(SelfAttention):
    def projections(self, model: ModelBuilder, name: str) -> list[Projection]:
        fused = self.projection(model, f"{name}.qkv_proj", self.heads + 2 * self.kv_heads)
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return [fused.slice(0, q), fused.slice(q, q + kv), fused.slice(q + kv, q + 2 * kv)]


# Its auto_map names the code that transformers has since taken in.
MODEL_TYPES = {
    "phi3": Family(
        DEFAULTS,
        describe,
        harmless=["auto_map"],
        implied={"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False},
    )
}
