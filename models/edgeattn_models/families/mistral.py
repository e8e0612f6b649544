"""Mistral and the first Ministral: a Llama with a sliding window, in every layer or in some."""

from edgeattn_models.family import COMMON, Family, Multimodal, layer_types, sliding_from
from edgeattn_models.layers import GatedMLP, RMSNorm, SelfAttention, Transformer, pre_norm_layer
from edgeattn_models.settings import JsonObject

DEFAULTS = COMMON | {
    "hidden_act": "silu",
    "intermediate_size": 14_336,
    "layer_types": None,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
}


def describe(config: JsonObject) -> Transformer:
    norm, mlp = RMSNorm(config.number("rms_norm_eps")), GatedMLP.read(config)
    kinds = layer_types(config, sliding_from(0, config))
    layers = [pre_norm_layer(norm, SelfAttention.read(config, kind), mlp) for kind in kinds]
    return Transformer.read(config, layers, norm)


MODEL_TYPES = {
    "mistral": Family(DEFAULTS, describe),
    "ministral": Family(DEFAULTS, describe),
    "mistral3": Multimodal("mistral"),
}
