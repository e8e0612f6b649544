"""Dense Granite: a Llama with multipliers on its embeddings, scores, branches and logits.

Granite 4's dense models have the model_type of its hybrids, with neither experts nor Mamba layers.
"""

from dataclasses import replace

from edgeattn_models.families import llama
from edgeattn_models.family import Family, layer_indices, layer_types
from edgeattn_models.layers import FusedMLP, GatedMLP, RMSNorm, SelfAttention, Transformer, pre_norm_layer
from edgeattn_models.refusals import experts_error, recurrent_error
from edgeattn_models.rope_parameters import FULL
from edgeattn_models.settings import JsonObject

DEFAULTS = llama.DEFAULTS | {
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "logits_scaling": 1.0,
    "residual_multiplier": 1.0,
}
GRANITE_4 = {key: value for key, value in DEFAULTS.items() if key != "mlp_bias"} | {
    "layer_types": None,
    "num_local_experts": 8,
    "position_embedding_type": None,
    "shared_intermediate_size": 1024,
}


def describe(config: JsonObject) -> Transformer:
    return _granite(config, SelfAttention.read(config), GatedMLP.read(config))


def describe_granite_4(config: JsonObject) -> Transformer:
    kinds = config.values["layer_types"] or ["mamba"]
    if isinstance(kinds, list) and ("mamba" in kinds or "linear_attention" in kinds):
        raise recurrent_error(config.path, "layer_types", "Mamba")
    if config.count("num_local_experts", least=0):
        raise experts_error(config.path, "num_local_experts")
    layer_types(config, lambda _: FULL, [FULL])
    attention = SelfAttention.read(config)
    if config.values["position_embedding_type"] != "rope":
        attention = replace(attention, rope=None)
    size = config.count("shared_intermediate_size")
    mlp = FusedMLP.read(
        config, intermediate=size, name="shared_mlp", gate="input_linear", down="output_linear"
    )
    return _granite(config, attention, mlp)


def _granite(config: JsonObject, attention: SelfAttention, mlp: GatedMLP) -> Transformer:
    norm = RMSNorm(config.number("rms_norm_eps"))
    attention = replace(attention, scale=config.number("attention_multiplier"))
    layer = pre_norm_layer(norm, attention, mlp, config.number("residual_multiplier"))
    return Transformer.read(
        config,
        [layer for _ in layer_indices(config)],
        replace(norm, scale=1 / config.number("logits_scaling")),
        embedding_scale=config.number("embedding_multiplier"),
    )


MODEL_TYPES = {
    "granite": Family(DEFAULTS, describe),
    "granitemoehybrid": Family(
        GRANITE_4,
        describe_granite_4,
        harmless=["init_method", "mamba_*", "num_experts_per_tok", "router_*", "time_step_limit"],
        implied={"normalization_function": "rmsnorm"},
    ),
}
