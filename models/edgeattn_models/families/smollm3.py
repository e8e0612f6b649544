"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from dataclasses import replace

from edgeattn_models.families import llama
from edgeattn_models.family import Family, layer_indices, layer_types, sliding_from
from edgeattn_models.layers import GatedMLP, RMSNorm, SelfAttention, Transformer, pre_norm_layer
from edgeattn_models.rope_parameters import FULL
from edgeattn_models.settings import JsonObject

DEFAULTS = llama.DEFAULTS | {
    "hidden_size": 2048,
    "layer_types": None,
    "max_position_embeddings": 32_768,
    "no_rope_layer_interval": 4,
    "no_rope_layers": None,
    "num_attention_heads": 16,
    "num_hidden_layers": 36,
    "num_key_value_heads": 4,
    "rope_theta": 2_000_000.0,
    "sliding_window": None,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
    "vocab_size": 128_256,
}


def describe(config: JsonObject) -> Transformer:
    norm, mlp, layers = RMSNorm(config.number("rms_norm_eps")), GatedMLP.read(config), []
    has_rope, sliding = _has_rope(config), sliding_from(0, config)
    for index, kind in enumerate(layer_types(config, lambda at: FULL if has_rope[at] else sliding(at))):
        attention = SelfAttention.read(config, kind)
        layers.append(
            pre_norm_layer(norm, attention if has_rope[index] else replace(attention, rope=None), mlp)
        )
    return Transformer.read(config, layers, norm)


def _has_rope(config: JsonObject) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer with RoPE."""
    layers, given = layer_indices(config), config.values["no_rope_layers"]
    if given is None:
        return [(index + 1) % config.count("no_rope_layer_interval") != 0 for index in layers]
    if not isinstance(given, list) or len(given) < len(layers) or any(each not in (0, 1) for each in given):
        raise config.error("no_rope_layers", f"0 or 1 for each of {len(layers)} layers")
    return [*map(bool, given)]


MODEL_TYPES = {"smollm3": Family(DEFAULTS, describe, harmless=["max_window_layers"])}
