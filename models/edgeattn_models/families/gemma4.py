"""Gemma 4, dense: Gemma 3 with wider heads in its global layers, and two ways to save memory.

The last layers have no keys or values: each attends to those of the last earlier layer of its kind. And each
layer has a small embedding of its own for every token, in a table of which a token reads one row.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from edgeattn.errors import Unsupported
from edgeattn_models.balance import Balanced
from edgeattn_models.family import Family, Multimodal, layer_types, one_full_in
from edgeattn_models.layers import (
    GatedMLP,
    Residual,
    RMSNorm,
    SelfAttention,
    Transformer,
    activate,
    post_norm_layer,
)
from edgeattn_models.rope_parameters import FULL, SLIDING
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import Projection

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder

DEFAULTS = {
    "attention_bias": False,
    "attention_k_eq_v": False,
    "final_logit_softcapping": None,
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "hidden_size_per_layer_input": 256,
    "intermediate_size": 9216,
    "layer_types": None,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_global_key_value_heads": None,
    "num_hidden_layers": 30,
    "num_key_value_heads": 4,
    "num_kv_shared_layers": 0,
    "per_layer_config": None,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
        SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    },
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "use_double_wide_mlp": False,
    "vocab_size": 262_144,
    "vocab_size_per_layer_input": 262_144,
}


def describe(config: JsonObject) -> Transformer:
    norm, mlp = RMSNorm(config.number("rms_norm_eps")), GatedMLP.read(config, "hidden_activation")
    wide_mlp = replace(mlp, intermediate=2 * mlp.intermediate) if config.flag("use_double_wide_mlp") else mlp
    kinds = [*layer_types(config, one_full_in(6))[:-1], FULL]
    first_shared = len(kinds) - config.count("num_kv_shared_layers", least=0, most=len(kinds) - 1)
    own_inputs = PerLayerInput.read(config, mlp, norm, len(kinds))

    layers, sources = [], {}
    for index, kind in enumerate(kinds):
        attention = _attention(config, norm, index, kind)
        if index < first_shared:
            sources[kind] = SharedAttention(attention, index)
            layer = post_norm_layer(norm, attention, mlp)
        elif kind in sources and sources[kind].attention == attention:
            layer = post_norm_layer(norm, sources[kind], wide_mlp)
        else:
            raise config.error("num_kv_shared_layers", f"fewer, since no earlier layer is like layer {index}")
        if own_inputs:
            layer += (Residual(None, own_inputs, norm.named("post_per_layer_input_norm")),)
        layers.append((*layer[:-1], replace(layer[-1], sum_scale="layer_scalar")))
    softcap = config.optional("final_logit_softcapping")
    return Transformer.read(config, layers, norm, embedding_scale=mlp.hidden**0.5, logit_softcap=softcap)


def _attention(config: JsonObject, norm: RMSNorm, index: int, kind: str) -> SelfAttention:
    config = config.with_values(_own_sizes(config, index, kind))
    norms: dict[str, Any] = {"q_norm": norm.named("q_norm"), "k_norm": norm.named("k_norm"), "v_norm": norm}
    if kind == FULL and config.flag("attention_k_eq_v"):
        return KeysAsValues.read(config, kind, scale=1.0, **norms)
    return SelfAttention.read(config, kind, scale=1.0, **norms)


def _own_sizes(config: JsonObject, index: int, kind: str) -> dict[str, Any]:
    """Published configs give the global layers' sizes. transformers rewrites them for each layer."""
    if config.values["per_layer_config"] is None:
        sizes = {"head_dim": config.count("global_head_dim", most=4096)}
        if config.flag("attention_k_eq_v") and config.values["num_global_key_value_heads"]:
            sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return sizes if kind == FULL else {}
    by_layer = config.section("per_layer_config")
    key = next((key for key in by_layer.values if key.isdecimal() and int(key) == index), "")
    sizes = by_layer.section(key).values
    if others := sorted(sizes.keys() - {"head_dim", "num_key_value_heads"}):
        raise Unsupported(
            f"{config.path} sets {others[0]!r:.60} in per_layer_config, and edgeattn converts only the "
            "heads' size and number there: export the model to ONNX and name that file"
        )
    return sizes


@dataclass(frozen=True)
class KeysAsValues(SelfAttention):
    """The values are the keys before their norm and RoPE."""

    parts: str = "qkk"

    def projections(self, model: ModelBuilder, name: str) -> list[Projection]:
        heads = {"q": self.heads, "k": self.kv_heads}
        return [self.projection(model, f"{name}.{part}_proj", heads[part]) for part in self.parts]


@dataclass(frozen=True)
class SharedAttention:
    """Its queries attend to the cache that layer `source` has just extended, and it brings no new keys."""

    attention: SelfAttention
    source: int

    def build(self, model: ModelBuilder, x: Balanced, index: int) -> str:
        own, name = self.attention, f"layers.{index}.self_attn"
        q_proj = own.projection(model, f"{name}.q_proj", own.heads).pick(own.head_dim, own.channels)
        q = own.normalize(model, model.linear(x, f"{name}.q_proj", q_proj), name, "q", own.q_norm, own.heads)
        width = own.kv_heads * len(own.channels)
        nothing = model.once(("no tokens", width), lambda: _no_tokens(model, width))
        cache = [f"present.{self.source}.{part}" for part in ("key", "value")]
        return own.project_output(model, own.attend(model, [q, nothing, nothing, *cache], name), name)


def _no_tokens(model: ModelBuilder, width: int) -> str:
    """(batch, 0, width)."""
    name = f"no_tokens.{width}"
    batch = model.node("Shape", [model.ids], f"{name}/batch", end=1)
    shape = model.node("Concat", [batch, model.constant([0, width])], f"{name}/shape", axis=0)
    return model.node("ConstantOfShape", [shape], name)


@dataclass(frozen=True)
class PerLayerInput:
    """projection(activation(gate(x)) * the layer's own embedding of the token)."""

    hidden: int
    size: int
    layers: int
    vocab: int
    activation: str
    norm: RMSNorm

    @classmethod
    def read(cls, config: JsonObject, mlp: GatedMLP, norm: RMSNorm, layers: int) -> PerLayerInput | None:
        if not (size := config.count("hidden_size_per_layer_input", least=0)):
            return None
        vocab = config.count("vocab_size_per_layer_input", least=config.count("vocab_size"))
        return cls(mlp.hidden, size, layers, vocab, mlp.activation, norm.named("per_layer_projection_norm"))

    def build(self, model: ModelBuilder, x: Balanced, index: int) -> str:
        name = f"layers.{index}.per_layer"
        embedding = model.once(self, lambda: self._embeddings(model))[index]
        gate = model.dense(x, f"{name}_input_gate", self.size, self.hidden)
        gated = model.node("Mul", [activate(model, gate, self.activation, name), embedding], f"{name}/gated")
        return model.dense(gated, f"{name}_projection", self.hidden, self.size)

    def _embeddings(self, model: ModelBuilder) -> list[str]:
        """(table[token] * sqrt(size) + norm(projection(embedding) / sqrt(hidden))) / sqrt(2), for each layer.

        The three factors go into the table, the norm's epsilon and the norm's weight.
        """
        name, width = "embed_tokens_per_layer", self.layers * self.size
        table = model.checkpoint.tensor(f"{name}.weight", self.vocab, width).times((self.size / 2) ** 0.5)
        rows = model.matrix(name, table).gather(model.ids, name)

        norm = replace(self.norm, epsilon=self.norm.epsilon * self.hidden, scale=0.5**0.5)
        x = model.dense(model.embeddings, "per_layer_model_projection", width, self.hidden)
        x = norm.build_by_head(model, x, f"{norm.name}", norm.gain(model, "", self.size), self.layers)
        names = [f"layers.{index}.per_layer_input" for index in range(self.layers)]
        return model.split(model.node("Add", [x, rows], "per_layer_inputs"), [self.size] * self.layers, names)


MODEL_TYPES = {"gemma4_text": Family(DEFAULTS, describe), "gemma4": Multimodal("gemma4_text")}
