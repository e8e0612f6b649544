"""Qwen3.5, dense: three layers of gated delta net to each layer of gated attention.

Its RoPE has three axes, for images. In text all three are the token's position, which is plain RoPE.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edgeattn_models.balance import Balanced
from edgeattn_models.family import COMMON, Family, Multimodal, layer_types, one_full_in
from edgeattn_models.layers import (
    CausalConv,
    GatedMLP,
    RMSNorm,
    SelfAttention,
    Transformer,
    activate,
    pre_norm_layer,
)
from edgeattn_models.rope_parameters import FULL
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import Projection

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder

LINEAR = "linear_attention"
DEFAULTS = COMMON | {
    "attention_bias": False,
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_act": "silu",
    "intermediate_size": 12_288,
    "layer_types": None,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32_768,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "rms_norm_eps": 1e-6,
    "vocab_size": 248_320,
}
_UNIT_EPSILON = 1e-6  # under the root of a query's or a key's length


def describe(config: JsonObject) -> Transformer:
    norm, mlp = RMSNorm(config.number("rms_norm_eps"), offset=1), GatedMLP.read(config)
    if mlp.activation != "silu":
        raise config.error("hidden_act", "silu, which the convolution needs")
    mixers: dict[str, GatedDeltaNet | SelfAttention] = {
        LINEAR: GatedDeltaNet.read(config),
        FULL: GatedAttention.read(
            config, partial=True, q_norm=norm.named("q_norm"), k_norm=norm.named("k_norm")
        ),
    }
    kinds = layer_types(config, one_full_in(config.count("full_attention_interval"), LINEAR), [*mixers])
    return Transformer.read(config, [pre_norm_layer(norm, mixers[kind], mlp) for kind in kinds], norm)


class GatedAttention(SelfAttention):
    """attention(x) * sigmoid(gate(x)). In the checkpoint, each head's gate follows its queries."""

    def projections(self, model: ModelBuilder, name: str) -> list[Projection]:
        keys, values = (self.projection(model, f"{name}.{part}_proj", self.kv_heads) for part in "kv")
        return [self._half(model, name, 0), keys, values]

    def mix(self, model: ModelBuilder, x: Balanced, name: str, index: int) -> str:
        y = super().mix(model, x, name, index)
        gate_proj = self._half(model, name, self.head_dim).pick(self.head_dim, self.channels)
        gate = model.node("Sigmoid", [model.linear(x, f"{name}.gate_proj", gate_proj)], f"{name}/gate")
        return model.node("Mul", [y, gate], f"{name}/gated")

    def _half(self, model: ModelBuilder, name: str, start: int) -> Projection:
        both = self.projection(model, f"{name}.q_proj", 2 * self.heads)
        return both.pick(2 * self.head_dim, range(start, start + self.head_dim))


@dataclass(frozen=True)
class GatedDeltaNet:
    """Each value head keeps a matrix S, which maps keys to values. For each token, with unit q and k:

    S = S * exp(-exp(A_log) * softplus(a + dt_bias))
    S = S + outer(k, v - k @ S) * sigmoid(b)
    y = norm(q @ S / sqrt(key_dim)) * silu(z)
    """

    hidden: int
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int
    norm: RMSNorm

    @classmethod
    def read(cls, config: JsonObject) -> GatedDeltaNet:
        key_heads, value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
        if value_heads % key_heads:
            raise config.error("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
        return cls(
            hidden=config.count("hidden_size"),
            key_heads=key_heads,
            key_dim=config.count("linear_key_head_dim"),
            value_heads=value_heads,
            value_dim=config.count("linear_value_head_dim"),
            taps=config.count("linear_conv_kernel_dim", least=2),
            norm=RMSNorm(config.number("rms_norm_eps"), "norm"),
        )

    def build(self, model: ModelBuilder, x: Balanced, index: int) -> str:
        name = f"layers.{index}.linear_attn"
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        conv = CausalConv(2 * keys + values, self.taps, activation="silu")
        qkv = conv.transpose(model, model.dense(x, f"{name}.in_proj_qkv", conv.channels, self.hidden))
        qkv = conv.transpose(model, conv.build(model, qkv, f"{name}.conv1d", index))
        q, k, v = model.split(qkv, [keys, keys, values], [f"{name}/{part}" for part in "qkv"])

        past, present = model.state(f"{index}.recurrent", self.value_heads, self.key_dim, self.value_dim)
        y = model.contrib(
            "LinearAttention",
            [self._unit(model, q), self._unit(model, k), v, past, *self._gates(model, x, name)],
            name,
            present,
            q_num_heads=self.key_heads,
            kv_num_heads=self.value_heads,
            update_rule="gated_delta",
            scale=self.key_dim**-0.5,
        )
        gain = self.norm.gain(model, f"{name}.", self.value_dim)
        y = self.norm.build_by_head(model, y, f"{name}.norm", gain, self.value_heads)
        z = activate(model, model.dense(x, f"{name}.in_proj_z", values, self.hidden), "silu", name)
        return model.dense(
            model.node("Mul", [y, z], f"{name}/gated"), f"{name}.out_proj", self.hidden, values
        )

    def _unit(self, model: ModelBuilder, x: str) -> str:
        """A head divided by its length, which is sqrt(key_dim) times its root mean square."""
        norm = RMSNorm(_UNIT_EPSILON / self.key_dim, scale=self.key_dim**-0.5)
        return norm.build_by_head(model, x, f"{x}_unit", norm.gain(model, x, self.key_dim), self.key_heads)

    def _gates(self, model: ModelBuilder, x: Balanced, name: str) -> list[str]:
        """The log of the decay, and beta. Their matrices are tiny, and an error in them compounds."""
        a, b = (
            model.linear(x, part, model.projection(part, self.value_heads, self.hidden), "float32")
            for part in (f"{name}.in_proj_a", f"{name}.in_proj_b")
        )
        bias = model.floats(f"{name}.dt_bias", model.checkpoint.tensor(f"{name}.dt_bias", self.value_heads))
        rate = model.checkpoint.tensor(f"{name}.A_log", self.value_heads).map(lambda logs: -np.exp(logs))
        gates = [f"{name}/decay", f"{name}/beta"]
        model.contrib("LinearAttentionGate", [a, bias, model.floats(f"{name}.rate", rate), b], *gates)
        return gates


MODEL_TYPES = {
    "qwen3_5_text": Family(
        DEFAULTS,
        describe,
        harmless=["mamba_ssm_dtype", "mrope_*", "mtp_*"],
        implied={"attn_output_gate": True, "mlp_only_layers": [], "output_gate_type": "swish"},
    ),
    "qwen3_5": Multimodal("qwen3_5_text", tied=False),
}
