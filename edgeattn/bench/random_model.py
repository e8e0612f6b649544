"""A decoder of a given shape with random weights, written as a program, so that a phone can make it.

It does the work of the real model, and its words are noise.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.bench.random_weights import FILE, RandomWeights
from edgeattn.bench.shapes import Config
from edgeattn.program import ops
from edgeattn.program.feeds import Feeds, Indices, Wave
from edgeattn.program.fused import Fused, Lowered
from edgeattn.program.manifest import Attention, Generation, Manifest, Recurrence
from edgeattn.program.ops import Activation, Elementwise, Gather, MatMul, Norm
from edgeattn.program.weights import Constants, Matrix, TensorRef

_EPSILON = 1e-5
_ROPE_THETA = 1e5
_SILU, _GELU = Activation("silu"), Activation("gelu_tanh")


def random_model(config: Config, weights: str, folder: Path) -> Fused:
    """Its file of weights goes into `folder`. It has no graph for onnxruntime."""
    with (folder / FILE).open("wb") as stream:
        writer = _ProgramWriter(config, RandomWeights(stream, weights))
        logits = writer.decoder()
    outputs = {"logits": ops.Output(logits, "float32", None)}
    routine = ops.Routine(writer.ops, outputs, host=TensorRef("", 0, "uint8", (0,)))
    read = {
        x
        for op in writer.ops.values()
        if isinstance(op, MatMul)
        for each in op.matrices
        for x in each.tensors
    }
    generation = Generation(
        "logits",
        config["vocab_size"],
        mixes_sequences=True,
        weight_nbytes=sum(each.nbytes for each in read),
        feeds=Feeds({"ids": Indices("ids"), "rows": Indices("rows")}, {**writer.angles}),
        states=tuple(writer.states),
    )
    manifest = Manifest(
        tuple(writer.attentions),
        caches=(),
        left=(),
        inputs=(),
        outputs=(),
        weights_folder=str(folder),
        weights={FILE: (folder / FILE).stat().st_size},
        context_length=config["max_position_embeddings"],
        generation=generation,
        obstacle=None,
    )
    return Fused(b"", manifest, Lowered.of(ops.Program((routine,)), bytes(writer.constants.data)))


class _ProgramWriter:
    """Each method adds ops, and returns the name of the last."""

    def __init__(self, config: Config, weights: RandomWeights) -> None:
        self._config, self._weights = config, weights
        self._family, self._hidden = config["model_type"], config["hidden_size"]
        self._widths: dict[str, int] = {}
        self._latest: dict[str, Attention] = {}
        self.ops: dict[str, ops.Op] = {}
        self.attentions: list[Attention] = []
        self.states: list[Recurrence] = []
        self.angles: dict[str, Wave] = {}
        self.constants = Constants()

    def decoder(self) -> str:
        config, gemma = self._config, self._family == "gemma4_text"
        layers = config["num_hidden_layers"]
        keeping = layers - config.get("num_kv_shared_layers", 0)
        table = self._weights.matrix(self._hidden, config["vocab_size"], precise=True)
        x = self._add(Gather((table,), "ids"))
        own_inputs = self._layer_inputs(x) if gemma else ""
        for layer, kind in enumerate(config.get("layer_types", ["full_attention"] * layers)):
            shared = layer >= keeping
            if kind == "conv":
                mixed = self._short_convolution(x)
            elif kind == "linear_attention":
                mixed = self._delta_net(x)
            else:
                mixed = self._attention(x, kind, shared)
            if layer == keeping - 1:  # no later token needs the rest, so only the wanted rows go on
                mixed, x = (self._add(Gather((each,), "rows")) for each in (mixed, x))
                own_inputs = own_inputs and self._add(Gather((own_inputs,), "rows"))
            x = self._project_onto(mixed, x)
            inner = config["intermediate_size"] * (2 if shared and config["use_double_wide_mlp"] else 1)
            x = self._project_onto(
                self._normed(x, inner, gated=True, activation=_GELU if gemma else _SILU), x
            )
            if gemma:
                size = config["hidden_size_per_layer_input"]
                own = self._add(ops.Join(((own_inputs, layer * size, (layer + 1) * size),)))
                gate = self._matmul(x, self._weights.matrix(self._hidden, size), activation=_GELU)
                x = self._project_onto(self._add(Elementwise(gate, times=own)), x)
                x = self._add(Elementwise(x, gain=self._ones(self._hidden)))
        limit = config.get("final_logit_softcapping")
        cap = Activation("tanh", 1 / limit, limit) if limit else None
        return self._matmul(x, table, epsilon=_EPSILON, gain=self._ones(self._hidden), activation=cap)

    def _attention(self, x: str, kind: str, shared: bool) -> str:
        config, index = self._config, len(self.attentions)
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        window = config["sliding_window"] if kind == "sliding_attention" else None
        size = config["global_head_dim" if not window and "global_head_dim" in config else "head_dim"]
        turned = int(size * config.get("partial_rotary_factor", 1))
        if shared:
            attention = replace(self._latest[kind], name=f"attention {index}", shared=True)
        else:
            attention = self._latest[kind] = Attention(
                *(f"attention {index}", "random", heads, kv_heads, size, size, size**-0.5),
                causal=True,
                window=window,
                rope_dim=turned,
                packed=True,
                layer=index,
            )
        self.attentions.append(attention)
        frequencies = tuple(_ROPE_THETA ** (-2 * pair / turned) for pair in range(turned // 2))
        angles = f"cos {turned}", f"sin {turned}"
        self.angles |= {angles[0]: Wave("cos", frequencies), angles[1]: Wave("sin", frequencies)}

        keys = 0 if shared else kv_heads * size
        qkv = self._normed(x, heads * size + 2 * keys)
        if self._family != "llama":
            columns = heads * size + keys * (2 if self._family == "gemma4_text" else 1)
            qkv = self._add(Norm(qkv, size, columns, _EPSILON, False, self._ones(self._widths[qkv])))
        mixed = self._add(
            ops.Attend(qkv, index, None, angles, shared, "rows" if shared else None), heads * size
        )
        if self._family == "qwen3_5_text":
            gate = self._normed(x, heads * size, activation=Activation("sigmoid"))
            return self._add(Elementwise(mixed, times=gate))
        return mixed

    def _short_convolution(self, x: str) -> str:
        mixed = self._convolve(self._normed(x, self._hidden, gated=True), self._config["conv_L_cache"], None)
        return self._add(Elementwise(self._normed(x, self._hidden), times=mixed))

    def _delta_net(self, x: str) -> str:
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        key_heads, heads, key_dim, value_dim, taps = (self._config[f"linear_{name}"] for name in names)
        width = heads * value_dim
        qkv = self._convolve(self._normed(x, 2 * key_heads * key_dim + width), taps, _SILU)
        decay = self.constants.add(np.full(heads, -0.1, np.float32)), self._ones(heads)
        sizes, gates = (key_heads, heads, key_dim, value_dim), self._normed(x, 2 * heads)
        mixed = self._recur(
            ops.DeltaRule(qkv, gates, *sizes, *decay, _EPSILON, key_dim**-0.5, len(self.states))
        )
        mixed = self._add(Norm(mixed, value_dim, width, _EPSILON, False, self._ones(width)))
        return self._add(Elementwise(mixed, times=self._normed(x, width, activation=_SILU)))

    def _layer_inputs(self, x: str) -> str:
        """Gemma 4's, for all layers side by side. A token reads one row of a table of over a gigabyte."""
        size = self._config["hidden_size_per_layer_input"]
        width = size * self._config["num_hidden_layers"]
        rows = self._add(
            Gather((self._weights.matrix(width, self._config["vocab_size"], blank=True),), "ids")
        )
        projected = self._matmul(x, self._weights.matrix(self._hidden, width))
        return self._add(Norm(projected, size, width, _EPSILON, False, self._ones(width), residual=rows))

    def _convolve(self, x: str, taps: int, activation: Activation | None) -> str:
        weights = self.constants.add(np.full((taps, self._widths[x]), 1 / math.sqrt(taps), np.float32))
        return self._recur(ops.Convolve(x, weights, len(self.states), activation=activation))

    def _recur(self, op: ops.Recurrent) -> str:
        self.states.append(Recurrence(f"past {op.state}", f"present {op.state}", op.state_shape))
        return self._add(op)

    def _normed(
        self, x: str, outputs: int, *, gated: bool = False, activation: Activation | None = None
    ) -> str:
        matrices = [self._weights.matrix(self._hidden, outputs) for _ in range(1 + gated)]
        gain = self._ones(self._hidden)
        return self._matmul(x, *matrices, epsilon=_EPSILON, gain=gain, gated=gated, activation=activation)

    def _project_onto(self, x: str, residual: str) -> str:
        matrix, size = self._weights.matrix(self._widths[x], self._hidden), self._hidden
        if self._family != "gemma4_text":
            return self._matmul(x, matrix, residual=residual)
        return self._add(
            Norm(self._matmul(x, matrix), size, size, _EPSILON, False, self._ones(size), None, residual)
        )

    def _matmul(self, x: str, *matrices: Matrix, **fields: Any) -> str:
        return self._add(MatMul(x, matrices, quantizes_activations=bool(matrices[0].blocks), **fields))

    def _ones(self, size: int) -> TensorRef:
        return self.constants.add(np.ones(size, np.float32))

    def _add(self, op: ops.Op, width: int = 0) -> str:
        name = f"{op.op} {len(self.ops)}"
        self.ops[name], self._widths[name] = op, width or ops.width_of(op, self._widths)
        return name
