"""Qwen3: Qwen2 with a norm on each head's queries and keys, in place of the biases."""

from edgeattn_models.families import qwen2
from edgeattn_models.family import Family, layer_types, sliding_from
from edgeattn_models.layers import GatedMLP, RMSNorm, SelfAttention, Transformer, pre_norm_layer
from edgeattn_models.settings import JsonObject

DEFAULTS = qwen2.DEFAULTS | {"attention_bias": False, "head_dim": 128}


def describe(config: JsonObject) -> Transformer:
    norm, mlp, layers = RMSNorm(config.number("rms_norm_eps")), GatedMLP.read(config), []
    for kind in layer_types(config, sliding_from(config.count("max_window_layers", least=0), config)):
        attention = SelfAttention.read(config, kind, q_norm=norm.named("q_norm"), k_norm=norm.named("k_norm"))
        layers.append(pre_norm_layer(norm, attention, mlp))
    return Transformer.read(config, layers, norm)


MODEL_TYPES = {"qwen3": Family(DEFAULTS, describe)}
