"""LFM2 and 2.5: most layers mix tokens with a short gated convolution, and only a few attend."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgeattn_models.balance import Balanced
from edgeattn_models.family import COMMON, Family, Multimodal, layer_types
from edgeattn_models.layers import CausalConv, GatedMLP, Residual, RMSNorm, SelfAttention, Transformer
from edgeattn_models.rope_parameters import FULL
from edgeattn_models.settings import JsonObject

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder

CONV = "conv"
DEFAULTS = COMMON | {
    "block_auto_adjust_ff_dim": True,
    "block_ff_dim": None,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "conv_L_cache": 3,
    "conv_bias": False,
    "full_attn_idxs": None,
    "hidden_size": 2560,
    "intermediate_size": 12_288,
    "layer_types": None,
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "rope_theta": 1_000_000.0,
    "tie_embedding": None,
    "tie_word_embeddings": True,
    "vocab_size": 65_536,
}


def describe(config: JsonObject) -> Transformer:
    hidden, norm = config.count("hidden_size"), RMSNorm(config.number("norm_eps"))
    mixers: dict[str, ShortConv | SelfAttention] = {
        CONV: ShortConv(CausalConv(hidden, config.count("conv_L_cache", least=2), config.flag("conv_bias"))),
        FULL: SelfAttention.read(
            config, q_norm=norm.named("q_layernorm"), k_norm=norm.named("k_layernorm"), output="out_proj"
        ),
    }
    mlp = GatedMLP(hidden, _intermediate_size(config), name="feed_forward", gate="w1", up="w3", down="w2")
    attending = config.values["full_attn_idxs"]
    if not isinstance(attending, list | None):
        raise config.error("full_attn_idxs", "a list of the layers that attend")
    kinds = layer_types(config, lambda at: FULL if attending is None or at in attending else CONV, [*mixers])
    layers = [
        (Residual(norm.named("operator_norm"), mixers[kind]), Residual(norm.named("ffn_norm"), mlp))
        for kind in kinds
    ]
    tied = config.flag("tie_embedding", config.flag("tie_word_embeddings"))
    return Transformer.read(config, layers, norm.named("embedding_norm"), tied=tied)


def _intermediate_size(config: JsonObject) -> int:
    size = config.count("block_ff_dim", config.count("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim"):
        return size
    if (multiplier := config.optional("block_ffn_dim_multiplier")) is None:
        return 2 * size // 3
    size = int(multiplier * (2 * size // 3))
    return size + -size % config.count("block_multiple_of")


@dataclass(frozen=True)
class ShortConv:
    """out(C * conv(B * X)), where B, C and X are projections of the input."""

    conv: CausalConv

    def build(self, model: ModelBuilder, x: Balanced, index: int) -> str:
        name, conv, size = f"layers.{index}.conv", self.conv, self.conv.channels
        projected = conv.transpose(model, model.dense(x, f"{name}.in_proj", 3 * size, size, conv.bias))
        b, c, y = model.split(projected, [size] * 3, [f"{name}/{part}" for part in "BCX"], axis=1)
        y = conv.build(model, model.node("Mul", [b, y], f"{name}/BX"), f"{name}.conv", index)
        y = conv.transpose(model, model.node("Mul", [c, y], f"{name}/gated"))
        return model.dense(y, f"{name}.out_proj", size, size, conv.bias)


MODEL_TYPES = {
    "lfm2": Family(
        DEFAULTS,
        describe,
        harmless=["*_init_scale", "*_xavier_init", "block_dim", "block_norm_eps", "conv_dim*", "num_heads"],
        implied={"block_use_swiglu": True, "theta": DEFAULTS["rope_theta"], "use_pos_enc": True},
    ),
    "lfm2_vl": Multimodal("lfm2"),
}
