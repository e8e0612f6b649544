"""The decoder's graph, in the form that onnxruntime-genai's builder writes.

    embedding -> [ norm -> QKV -> GroupQueryAttention -> output -> norm -> gated MLP ] -> norm -> head

Each norm after the first also adds the branch before it to the residual stream.
"""

import numpy as np
from onnx import TensorProto

from edgeattn_models.checkpoint import Checkpoint
from edgeattn_models.config import Config, Layer
from edgeattn_models.matrices import Matrix, store_matrix
from edgeattn_models.rope import Rope
from edgeattn_models.writer import MICROSOFT, Stored, Writer

_BATCH, _NEW, _PAST, _TOTAL = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"


def build_decoder(config: Config, checkpoint: Checkpoint, weights: str) -> Writer:
    """Checks every tensor's name and shape, and reads none."""
    return _Decoder(config, checkpoint, weights).build()


class _Decoder:
    def __init__(self, config: Config, checkpoint: Checkpoint, weights: str) -> None:
        self.config, self.checkpoint, self.weights = config, checkpoint, weights
        self.graph = Writer()
        self.tables: dict[Rope, list[str]] = {}

    def build(self) -> Writer:
        config, graph = self.config, self.graph
        ids = graph.input("input_ids", np.int64, [_BATCH, _NEW])
        lengths = self.lengths(graph.input("attention_mask", np.int64, [_BATCH, _TOTAL]))
        logits = graph.output("logits", [_BATCH, _NEW, config.vocab])

        embedding, head = self.vocabulary()
        residual = embedding.gather(ids, "embed_tokens")
        if config.gemma:
            scale = graph.constant(config.hidden**0.5, np.float32)
            residual = graph.node("Mul", [residual, scale], "embed_tokens/scaled")

        x = self.norm(residual, "layers.0.input_layernorm", config.hidden)
        for index, layer in enumerate(config.layers):
            name = f"layers.{index}"
            x = self.attention(x, index, layer, lengths)
            if config.gemma:
                x = self.norm(x, f"{name}.post_attention_layernorm", config.hidden)
            before_mlp = "pre_feedforward_layernorm" if config.gemma else "post_attention_layernorm"
            x, residual = self.add_and_norm(residual, x, f"{name}.{before_mlp}")
            x = self.mlp(x, f"{name}.mlp")
            if config.gemma:
                x = self.norm(x, f"{name}.post_feedforward_layernorm", config.hidden)
            following = f"layers.{index + 1}.input_layernorm" if index + 1 < len(config.layers) else "norm"
            x, residual = self.add_and_norm(residual, x, following)

        if config.logit_softcap is None:
            head.multiply(x, logits)
        else:
            cap = graph.constant(config.logit_softcap, np.float32)
            x = graph.node("Div", [head.multiply(x, "lm_head"), cap], "lm_head/scaled")
            graph.node("Mul", [graph.node("Tanh", [x], "lm_head/capped"), cap], logits)
        return graph

    def vocabulary(self) -> tuple[Matrix, Matrix]:
        """The embedding and the head. Of a tied pair, a checkpoint may hold either name."""

        def stored(name: str) -> Matrix:
            tensor = self.checkpoint.tensor(name, self.config.vocab, self.config.hidden)
            return store_matrix(self.graph, name, [tensor], self.weights)

        embedding, head = "embed_tokens.weight", "lm_head.weight"
        if not self.config.tied:
            return stored(embedding), stored(head)
        shared = stored(head if head in self.checkpoint and embedding not in self.checkpoint else embedding)
        return shared, shared

    def lengths(self, mask: str) -> list[str]:
        """All that GroupQueryAttention wants of the mask: each row's last position, and the width."""
        graph = self.graph
        count = graph.node("ReduceSum", [mask, graph.constant([1])], "mask/count", keepdims=0)
        last = graph.node("Sub", [count, graph.constant([1])], "mask/last")
        shape = graph.node("Shape", [mask], "mask/shape")
        width = graph.node("Gather", [shape, graph.constant(1)], "mask/width")
        return [graph.node("Cast", [n], f"{n}/int32", to=TensorProto.INT32) for n in (last, width)]

    def attention(self, x: str, index: int, layer: Layer, lengths: list[str]) -> str:
        config, graph, name = self.config, self.graph, f"layers.{index}.self_attn"
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        sizes = {f"{name}.q_proj": q_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        packed = self.linear(x, f"{name}.qkv_proj", config.hidden, sizes, config.qkv_bias)
        qkv = [packed, "", ""]
        if config.qk_norm:
            q, k, v = sizes
            graph.node("Split", [packed, graph.constant([*sizes.values()])], q, k, v, axis=-1)
            qkv = [
                self.head_norm(q, f"{name}.q_norm", q_size),
                self.head_norm(k, f"{name}.k_norm", kv_size),
                v,
            ]

        past, present = [], []
        for kind in (f"{index}.key", f"{index}.value"):
            shape: list[int | str] = [_BATCH, config.kv_heads]
            past.append(graph.input(f"past_key_values.{kind}", np.float32, [*shape, _PAST, config.head_dim]))
            present.append(graph.output(f"present.{kind}", [*shape, _TOTAL, config.head_dim]))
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
        output = f"{name}.o_proj"
        return self.linear(x, output, q_size, {output: config.hidden}, config.output_bias)

    def rope_tables(self, rope: Rope) -> list[str]:
        if rope not in self.tables:
            shape = (self.config.context, self.config.head_dim // 2)
            self.tables[rope] = [
                self.graph.store(
                    Stored(f"{wave.__name__}_cache.{len(self.tables)}", np.float32, shape),
                    rope.table(wave, self.config.context),
                )
                for wave in (np.cos, np.sin)
            ]
        return self.tables[rope]

    def mlp(self, x: str, name: str) -> str:
        config, graph = self.config, self.graph
        gate, up, down = (f"{name}.{part}_proj" for part in ("gate", "up", "down"))
        for part in (gate, up):
            self.linear(x, part, config.hidden, {part: config.intermediate}, config.mlp_bias)
        if config.activation == "silu":  # onnxruntime fuses this pair
            gate = graph.node("Mul", [gate, graph.node("Sigmoid", [gate], f"{name}/sigmoid")], f"{name}/act")
        else:
            approximate = "none" if config.activation == "gelu" else "tanh"
            gate = graph.node("Gelu", [gate], f"{name}/act", approximate=approximate)
        x = graph.node("Mul", [gate, up], f"{name}/gated")
        return self.linear(x, down, config.intermediate, {down: config.hidden}, config.mlp_bias)

    def linear(self, x: str, name: str, inputs: int, parts: dict[str, int], bias: bool) -> str:
        """The checkpoint's linear layers `parts` (name: outputs), side by side in one product."""
        tensors = [self.checkpoint.tensor(f"{part}.weight", size, inputs) for part, size in parts.items()]
        matrix = store_matrix(self.graph, f"{name}.weight", tensors, self.weights)
        if not bias:
            return matrix.multiply(x, name)
        biases = [self.checkpoint.tensor(f"{part}.bias", size) for part, size in parts.items()]
        stored = Stored(f"{name}.bias", np.float32, (sum(parts.values()),))
        self.graph.store(stored, (values for tensor in biases for values in tensor.rows()))
        return self.graph.node("Add", [matrix.multiply(x, f"{name}/product"), stored.name], name)

    def norm(self, x: str, name: str, size: int) -> str:
        inputs = [x, self.norm_weight(name, size)]
        return self.graph.node(
            "SimplifiedLayerNormalization", inputs, name, epsilon=self.config.epsilon, axis=-1, stash_type=1
        )

    def head_norm(self, x: str, name: str, size: int) -> str:
        graph, head_dim = self.graph, self.config.head_dim
        heads = graph.node("Reshape", [x, graph.constant([0, -1, head_dim])], f"{name}/heads")
        normed = self.norm(heads, name, head_dim)
        return graph.node("Reshape", [normed, graph.constant([0, -1, size])], f"{name}/joined")

    def add_and_norm(self, residual: str, branch: str, name: str) -> tuple[str, str]:
        """The norm of the sum, and the sum."""
        inputs = [residual, branch, self.norm_weight(name, self.config.hidden)]
        outputs = [name] if name == "norm" else [name, "", "", f"{name}/sum"]
        self.graph.node(
            "SkipSimplifiedLayerNormalization",
            inputs,
            *outputs,
            domain=MICROSOFT,
            epsilon=self.config.epsilon,
        )
        return name, outputs[-1]

    def norm_weight(self, name: str, size: int) -> str:
        tensor = self.checkpoint.tensor(f"{name}.weight", size)
        values = (some + np.float32(self.config.gemma) for some in tensor.rows())
        return self.graph.store(Stored(f"{name}.weight", np.float32, (size,)), values)
