"""Gemma 2: windows in every other layer, norms on both sides of a branch, and soft caps."""

from edgeattn_models.family import COMMON, Family, layer_types, one_full_in
from edgeattn_models.layers import GatedMLP, RMSNorm, SelfAttention, Transformer, post_norm_layer
from edgeattn_models.settings import JsonObject

GEMMA = COMMON | {
    "attention_bias": False,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "layer_types": None,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
DEFAULTS = GEMMA | {
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 8192,
    "vocab_size": 256_000,
}


def describe(config: JsonObject) -> Transformer:
    norm, mlp = RMSNorm(config.number("rms_norm_eps"), offset=1), GatedMLP.read(config, "hidden_activation")
    scale, softcap = config.number("query_pre_attn_scalar") ** -0.5, config.optional("attn_logit_softcapping")
    layers = [
        post_norm_layer(norm, SelfAttention.read(config, kind, scale=scale, softcap=softcap), mlp)
        for kind in layer_types(config, one_full_in(2))
    ]
    softcap = config.optional("final_logit_softcapping")
    return Transformer.read(config, layers, norm, embedding_scale=mlp.hidden**0.5, logit_softcap=softcap)


MODEL_TYPES = {"gemma2": Family(DEFAULTS, describe, implied={"sliding_window_pattern": 2})}
