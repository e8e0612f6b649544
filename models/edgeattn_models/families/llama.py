"""Llama, and the many models that share its architecture, such as SmolLM2."""

from edgeattn_models.family import COMMON, Family, layer_indices
from edgeattn_models.layers import GatedMLP, RMSNorm, SelfAttention, Transformer, pre_norm_layer
from edgeattn_models.settings import JsonObject

DEFAULTS = COMMON | {
    "attention_bias": False,
    "hidden_act": "silu",
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
    "mlp_bias": False,
    "num_key_value_heads": None,
    "rms_norm_eps": 1e-6,
}


def describe(config: JsonObject) -> Transformer:
    norm = RMSNorm(config.number("rms_norm_eps"))
    layer = pre_norm_layer(norm, SelfAttention.read(config), GatedMLP.read(config))
    return Transformer.read(config, [layer for _ in layer_indices(config)], norm)


MODEL_TYPES = {"llama": Family(DEFAULTS, describe)}
