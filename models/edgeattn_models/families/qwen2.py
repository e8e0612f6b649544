"""Qwen2 and 2.5: a Llama with biases on its queries, keys and values. Its upper layers may have a window."""

from edgeattn_models.family import COMMON, Family, layer_types, sliding_from
from edgeattn_models.layers import GatedMLP, RMSNorm, SelfAttention, Transformer, pre_norm_layer
from edgeattn_models.settings import JsonObject

DEFAULTS = COMMON | {
    "hidden_act": "silu",
    "intermediate_size": 22_016,
    "layer_types": None,
    "max_position_embeddings": 32_768,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "vocab_size": 151_936,
}


def describe(config: JsonObject) -> Transformer:
    norm, mlp = RMSNorm(config.number("rms_norm_eps")), GatedMLP.read(config)
    kinds = layer_types(config, sliding_from(config.count("max_window_layers", least=0), config))
    layers = [pre_norm_layer(norm, SelfAttention.read(config, kind, qkv_bias=True), mlp) for kind in kinds]
    return Transformer.read(config, layers, norm)


MODEL_TYPES = {"qwen2": Family(DEFAULTS, describe)}
