"""BERT's encoder, in which every token sees every other, and a layer norm follows each residual.

    input_ids, position_ids (batch, tokens)  ->  last_hidden_state (batch, tokens, hidden)

A row is one text, with positions from 0. A backend lays texts end to end, so the graph takes no padding.
Only one with a relative bias does, as `attention_mask`: its texts share a bias, and so a length.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from edgeattn_models.layers.mlp import activate
from edgeattn_models.tensor import Floats, Tensor

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder


class LayerNames(NamedTuple):
    """What a checkpoint calls its layers, and the parts of each."""

    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class RelativeBias(Protocol):
    def table(self, model: ModelBuilder, heads: int, context: int) -> Tensor:
        """(2 * context - 1, heads): what a score gets, by key position - query position + context - 1."""


@dataclass(frozen=True)
class EncoderStack:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    activation: str
    epsilon: float
    positions: int
    """The rows of the table of positions."""
    first_position: int = 0
    token_types: int = 0
    """A single text has the first type."""
    relative_bias: RelativeBias | None = None
    names: LayerNames = LayerNames()  # noqa: RUF009  (a tuple)

    @property
    def context(self) -> int:
        return self.positions - self.first_position

    def build(self, model: ModelBuilder) -> None:
        words = model.checkpoint.tensor("embeddings.word_embeddings.weight", self.vocab, self.hidden)
        stored = "int8" if model.weights == "int4" else model.weights
        tokens = model.matrix("embeddings.word_embeddings", words, stored).gather(model.ids, "tokens")
        table = model.floats("embeddings.position_embeddings.weight", self._position_table(model))
        positions = model.node("Gather", [table, model.positions()], "positions")
        x = self._norm_of_sum(model, tokens, positions, "embeddings.LayerNorm")
        masks = self._masks(model)
        for index in range(self.layers):
            x = self._layer(model, x, masks, f"{self.names.layers}.{index}")
        model.node("Identity", [x], model.hidden_states(self.hidden))

    def _layer(self, model: ModelBuilder, x: str, masks: list[str], layer: str) -> str:
        def dense(x: str, name: str, outputs: int = self.hidden, inputs: int = self.hidden) -> str:
            return model.dense(x, f"{layer}.{name}", outputs, inputs, bias=True)

        names = self.names
        qkv = [dense(x, name) for name in (names.query, names.key, names.value)]
        attended = model.contrib("MultiHeadAttention", qkv + masks, f"{layer}.attn", num_heads=self.heads)
        x = self._norm_of_sum(model, x, dense(attended, names.output), f"{layer}.{names.attention_norm}")
        inner = activate(model, dense(x, names.up, outputs=self.intermediate), self.activation, layer)
        down = dense(inner, names.down, inputs=self.intermediate)
        return self._norm_of_sum(model, x, down, f"{layer}.{names.mlp_norm}")

    def _norm_of_sum(self, model: ModelBuilder, x: str, y: str, name: str) -> str:
        # The first BERT checkpoints have TensorFlow's names.
        parts = ("gamma", "beta") if f"{name}.gamma" in model.checkpoint else ("weight", "bias")
        keys = [f"{name}.{part}" for part in parts]
        vectors = [model.floats(key, model.checkpoint.tensor(key, self.hidden)) for key in keys]
        total = model.node("Add", [x, y], f"{name}/sum")
        return model.node("LayerNormalization", [total, *vectors], name, epsilon=self.epsilon, axis=-1)

    def _position_table(self, model: ModelBuilder) -> Tensor:
        """With the embedding of the token type added to every row."""
        table = model.checkpoint.tensor("embeddings.position_embeddings.weight", self.positions, self.hidden)
        table = table.slice_rows(self.first_position, self.positions)
        if not self.token_types:
            return table
        shape = (self.token_types, self.hidden)
        first: Floats = next(
            model.checkpoint.tensor("embeddings.token_type_embeddings.weight", *shape).rows()
        )
        return table.map(lambda rows: rows + first[0])

    def _masks(self, model: ModelBuilder) -> list[str]:
        """MultiHeadAttention's inputs after the values."""
        if self.relative_bias is None:
            return []
        table = model.floats("relative_bias", self.relative_bias.table(model, self.heads, self.context))
        positions = model.node("Gather", [model.positions(), model.constant([0])], "bias/positions")
        keys = model.node("Unsqueeze", [positions, model.constant([1])], "bias/keys")
        queries = model.node("Unsqueeze", [positions, model.constant([2])], "bias/queries")
        distances = model.node("Sub", [keys, queries], "bias/distances")
        rows = model.node("Add", [distances, model.constant(self.context - 1)], "bias/rows")
        by_pair = model.node("Gather", [table, rows], "bias/by_pair")
        bias = model.node("Transpose", [by_pair], "bias", perm=[0, 3, 1, 2])
        return ["", model.as_int32(model.padding()), bias]
