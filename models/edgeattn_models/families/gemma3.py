"""Gemma 3: five local layers to each global one, each kind with its own RoPE, and normed queries and keys."""

from edgeattn_models.families.gemma2 import GEMMA
from edgeattn_models.family import Family, Multimodal, layer_types, one_full_in
from edgeattn_models.layers import GatedMLP, RMSNorm, SelfAttention, Transformer, post_norm_layer
from edgeattn_models.settings import JsonObject

DEFAULTS = GEMMA | {
    "final_logit_softcapping": None,
    "max_position_embeddings": 131_072,
    "rope_local_base_freq": 10_000.0,
    "rope_theta": 1_000_000.0,
    "sliding_window_pattern": 6,
    "vocab_size": 262_208,
}


def describe(config: JsonObject) -> Transformer:
    norm, mlp = RMSNorm(config.number("rms_norm_eps"), offset=1), GatedMLP.read(config, "hidden_activation")
    scale = config.number("query_pre_attn_scalar") ** -0.5
    q_norm, k_norm, layers = norm.named("q_norm"), norm.named("k_norm"), []
    for kind in layer_types(config, one_full_in(config.count("sliding_window_pattern"))):
        attention = SelfAttention.read(config, kind, scale=scale, q_norm=q_norm, k_norm=k_norm)
        layers.append(post_norm_layer(norm, attention, mlp))
    softcap = config.optional("final_logit_softcapping")
    return Transformer.read(config, layers, norm, embedding_scale=mlp.hidden**0.5, logit_softcap=softcap)


MODEL_TYPES = {
    "gemma3_text": Family(DEFAULTS, describe),
    "gemma3": Multimodal("gemma3_text", without=["final_logit_softcapping"]),
}
