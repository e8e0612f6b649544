"""Ministral 3: a Mistral with YaRN, whose queries grow with their position to keep long attention sharp."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edgeattn_models.balance import Balanced
from edgeattn_models.family import COMMON, Family, layer_indices, sliding_from
from edgeattn_models.layers import GatedMLP, RMSNorm, SelfAttention, Transformer, pre_norm_layer
from edgeattn_models.rope import rope_settings
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import Tensor

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder

_BETA = "llama_4_scaling_beta"
DEFAULTS = COMMON | {
    "head_dim": 128,
    "hidden_act": "silu",
    "intermediate_size": 14_336,
    "max_position_embeddings": 262_144,
    "num_hidden_layers": 34,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1_000_000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        _BETA: 0.1,
    },
    "sliding_window": None,
    "vocab_size": 131_072,
}


def describe(config: JsonObject) -> Transformer:
    norm, rope = RMSNorm(config.number("rms_norm_eps")), rope_settings(config)
    kind = sliding_from(0, config)(0)
    if beta := rope.optional(_BETA):
        period = rope.count("original_max_position_embeddings", config.count("max_position_embeddings"))
        attention = SharpenedAttention.read(config, kind, beta=beta, period=period)
    else:
        attention = SelfAttention.read(config, kind)
    layer = pre_norm_layer(norm, attention, GatedMLP.read(config))
    return Transformer.read(config, [layer for _ in layer_indices(config)], norm)


@dataclass(frozen=True, kw_only=True)
class SharpenedAttention(SelfAttention):
    """Queries are multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int

    def project(self, model: ModelBuilder, x: Balanced, name: str) -> str:
        factors = model.once(self, lambda: self._factors(model))
        return model.node("Mul", [super().project(model, x, name), factors], f"{name}/sharpened")

    def _factors(self, model: ModelBuilder) -> str:
        """From a table with a row for each period, which has ones for the keys and values."""
        assert self.rope
        is_query = np.arange(self.heads + 2 * self.kv_heads).repeat(len(self.channels)) < self.heads
        growth = self.beta * np.log1p(np.arange(-(-self.rope.context // self.period)))
        rows = (np.asarray([1 + each * is_query], np.float32) for each in growth)
        table = model.floats(
            "query_scales", Tensor("query_scales", (len(growth), len(is_query)), lambda: rows)
        )
        period = model.node("Div", [model.positions(), model.constant(self.period)], "query_scale/period")
        return model.node("Gather", [table, period], "query_scale")


MODEL_TYPES = {"ministral3": Family(DEFAULTS, describe, harmless=[_BETA, "max_position_embeddings"])}
