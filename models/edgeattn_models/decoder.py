"""The decoder's graph, in the form that onnxruntime-genai's builder writes.

    embedding -> [ norm -> QKV -> GroupQueryAttention -> output -> norm -> gated MLP ] -> norm -> head

Each norm after the first also adds the branch before it to the residual stream.
"""

import numpy as np
from onnx import TensorProto

from edgeattn_models.config import Config, Layer
from edgeattn_models.matrices import GraphMatrix, store_matrix
from edgeattn_models.rope import RopeConfig
from edgeattn_models.tensor import Tensor
from edgeattn_models.writer import MICROSOFT, ExternalTensor, GraphWriter

_BATCH, _NEW, _PAST, _TOTAL = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"
_WIDTH = "mask/width"


def build_decoder(config: Config, parameters: dict[str, Tensor], weights: str) -> GraphWriter:
    return _Decoder(config, parameters, weights).build()


class _Decoder:
    def __init__(self, config: Config, parameters: dict[str, Tensor], weights: str) -> None:
        self.config, self.parameters, self.weights = config, parameters, weights
        self.graph = GraphWriter()
        self.tables: dict[RopeConfig, list[str]] = {}

    def build(self) -> GraphWriter:
        config, graph = self.config, self.graph
        ids = graph.input("input_ids", np.int64, [_BATCH, _NEW])
        lengths = self.lengths(graph.input("attention_mask", np.int64, [_BATCH, _TOTAL]))
        logits = graph.output("logits", [_BATCH, _NEW, config.vocab])

        # In 4 bits, the vocabulary alone would add almost as much error as all the layers.
        vocabulary_weights = "int8" if self.weights == "int4" else self.weights
        embedding = self.matrix("embed_tokens", vocabulary_weights)
        residual = embedding.gather(ids, "embed_tokens")
        if config.gemma:
            scale = graph.constant(config.hidden**0.5, np.float32)
            residual = graph.node("Mul", [residual, scale], "embed_tokens/scaled")

        x = self.norm(residual, "layers.0.input_layernorm")
        for index, layer in enumerate(config.layers):
            name = f"layers.{index}"
            x = self.attention(x, index, layer, lengths)
            if config.gemma:
                x = self.norm(x, f"{name}.post_attention_layernorm")
            x, residual = self.add_and_norm(residual, x, f"{name}.{config.mlp_norm}")
            x = self.mlp(x, f"{name}.mlp")
            if config.gemma:
                x = self.norm(x, f"{name}.post_feedforward_layernorm")
            following = f"layers.{index + 1}.input_layernorm" if index + 1 < len(config.layers) else "norm"
            x, residual = self.add_and_norm(residual, x, following)

        head = (
            self.matrix("lm_head", vocabulary_weights) if "lm_head.weight" in self.parameters else embedding
        )
        if config.logit_softcap is None:
            head.multiply(x, logits)
        else:
            cap = graph.constant(config.logit_softcap, np.float32)
            x = graph.node("Div", [head.multiply(x, "lm_head"), cap], "lm_head/scaled")
            graph.node("Mul", [graph.node("Tanh", [x], "lm_head/capped"), cap], logits)
        return graph

    def lengths(self, mask: str) -> list[str]:
        """All that GroupQueryAttention wants of the mask: each row's last position, and the width."""
        graph = self.graph
        count = graph.node("ReduceSum", [mask, graph.constant([1])], "mask/count", keepdims=0)
        last = graph.node("Sub", [count, graph.constant([1])], "mask/last")
        shape = graph.node("Shape", [mask], "mask/shape")
        width = graph.node("Gather", [shape, graph.constant(1)], _WIDTH)
        return [graph.node("Cast", [n], f"{n}/int32", to=TensorProto.INT32) for n in (last, width)]

    def attention(self, x: str, index: int, layer: Layer, lengths: list[str]) -> str:
        config, graph, name = self.config, self.graph, f"layers.{index}.self_attn"
        head_dim = config.padded_head_dim
        qkv = [self.linear(x, f"{name}.qkv_proj"), "", ""]
        if config.qk_norm:
            sizes = [heads * head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)]
            q, k, v = (f"{name}.{part}_proj" for part in "qkv")
            graph.node("Split", [qkv[0], graph.constant(sizes)], q, k, v, axis=-1)
            qkv = [
                self.head_norm(q, f"{name}.q_norm", sizes[0]),
                self.head_norm(k, f"{name}.k_norm", sizes[1]),
                v,
            ]

        past, present = [], []
        for kind in (f"{index}.key", f"{index}.value"):
            shape: list[int | str] = [_BATCH, config.kv_heads]
            past.append(graph.input(f"past_key_values.{kind}", np.float32, [*shape, _PAST, head_dim]))
            present.append(graph.output(f"present.{kind}", [*shape, _TOTAL, head_dim]))
        x = graph.node(
            "GroupQueryAttention",
            [*qkv, *past, *lengths, *self.rope_tables(layer.rope)],
            name,
            *present,
            domain=MICROSOFT,
            num_heads=config.heads,
            kv_num_heads=config.kv_heads,
            scale=config.scale,
            local_window_size=layer.window or -1,
            softcap=config.softcap or 0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        return self.linear(x, f"{name}.o_proj")

    def rope_tables(self, rope: RopeConfig) -> list[str]:
        if rope not in self.tables:
            graph, name, context = self.graph, f"cache.{len(self.tables)}", self.config.context
            if rope.switch is None or rope.switch[0] >= context:
                self.tables[rope] = self.store_tables(rope, name, context)
            else:
                length, long = rope.switch
                self.tables[rope] = graph.choose(
                    graph.node("Greater", [_WIDTH, graph.constant(length)], f"{name}/is_long"),
                    self.store_tables(long, f"{name}.long", context),
                    self.store_tables(rope, f"{name}.short", length),
                )
        return self.tables[rope]

    def store_tables(self, rope: RopeConfig, name: str, positions: int) -> list[str]:
        shape = (positions, self.config.padded_head_dim // 2)
        return [
            self.graph.store(
                ExternalTensor(f"{wave.__name__}_{name}", np.float32, shape), rope.table(wave, *shape)
            )
            for wave in (np.cos, np.sin)
        ]

    def mlp(self, x: str, name: str) -> str:
        config, graph = self.config, self.graph
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        if config.activation == "silu":  # onnxruntime fuses this pair
            gate = graph.node("Mul", [gate, graph.node("Sigmoid", [gate], f"{name}/sigmoid")], f"{name}/act")
        else:
            approximate = "none" if config.activation == "gelu" else "tanh"
            gate = graph.node("Gelu", [gate], f"{name}/act", approximate=approximate)
        return self.linear(graph.node("Mul", [gate, up], f"{name}/gated"), f"{name}.down_proj")

    def linear(self, x: str, name: str) -> str:
        matrix = self.matrix(name, self.weights)
        if f"{name}.bias" not in self.parameters:
            return matrix.multiply(x, name)
        unbiased = matrix.multiply(x, f"{name}/product")
        return self.graph.node("Add", [unbiased, self.vector(f"{name}.bias")], name)

    def norm(self, x: str, name: str, epsilon: float | None = None) -> str:
        inputs, epsilon = [x, self.vector(f"{name}.weight")], epsilon or self.config.epsilon
        return self.graph.node(
            "SimplifiedLayerNormalization", inputs, name, epsilon=epsilon, axis=-1, stash_type=1
        )

    def head_norm(self, x: str, name: str, size: int) -> str:
        config, graph = self.config, self.graph
        heads = graph.node("Reshape", [x, graph.constant([0, -1, config.padded_head_dim])], f"{name}/heads")
        normed = self.norm(heads, name, config.epsilon * config.head_dim / config.padded_head_dim)
        return graph.node("Reshape", [normed, graph.constant([0, -1, size])], f"{name}/joined")

    def add_and_norm(self, residual: str, branch: str, name: str) -> tuple[str, str]:
        """The norm of the sum, and the sum."""
        inputs = [residual, branch, self.vector(f"{name}.weight")]
        outputs = [name] if name == "norm" else [name, "", "", f"{name}/sum"]
        self.graph.node(
            "SkipSimplifiedLayerNormalization",
            inputs,
            *outputs,
            domain=MICROSOFT,
            epsilon=self.config.epsilon,
        )
        return name, outputs[-1]

    def matrix(self, name: str, weights: str) -> GraphMatrix:
        return store_matrix(self.graph, f"{name}.weight", self.parameters[f"{name}.weight"], weights)

    def vector(self, name: str) -> str:
        tensor = self.parameters[name]
        return self.graph.store(ExternalTensor(name, np.float32, tensor.shape), tensor.rows())
