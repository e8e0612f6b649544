"""A whole decoder: embeddings, layers that add to the residual stream, a norm and the output head."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from edgeattn_models.balance import Balance, Balanced
from edgeattn_models.layers.norm import RMSNorm
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import Tensor

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder


class Sublayer(Protocol):
    def build(self, model: ModelBuilder, x: Balanced, index: int) -> str:
        """Add it to the graph as a part of layer `index`, and return its result."""


@dataclass(frozen=True)
class Residual:
    """x = x + post_norm(sublayer(norm(x))) * scale."""

    norm: RMSNorm | None
    sublayer: Sublayer
    post_norm: RMSNorm | None = None
    scale: float = 1.0
    sum_scale: str | None = None
    """The name of a stored number by which the sum is then multiplied."""


Layer = tuple[Residual, ...]


def pre_norm_layer(norm: RMSNorm, mixer: Sublayer, mlp: Sublayer, scale: float = 1.0) -> Layer:
    """Llama's layer."""
    return (
        Residual(norm.named("input_layernorm"), mixer, scale=scale),
        Residual(norm.named("post_attention_layernorm"), mlp, scale=scale),
    )


def post_norm_layer(norm: RMSNorm, mixer: Sublayer, mlp: Sublayer) -> Layer:
    """Gemma's layer, with a norm on both sides of each branch."""
    return (
        Residual(norm.named("input_layernorm"), mixer, norm.named("post_attention_layernorm")),
        Residual(norm.named("pre_feedforward_layernorm"), mlp, norm.named("post_feedforward_layernorm")),
    )


@dataclass(frozen=True)
class Transformer:
    vocab: int
    hidden: int
    layers: tuple[Layer, ...]
    norm: RMSNorm
    tied: bool
    embedding_scale: float = 1.0
    logit_softcap: float | None = None

    @classmethod
    def read(cls, config: JsonObject, layers: Iterable[Layer], norm: RMSNorm, **fields: Any) -> Transformer:
        """`norm` is the last one, and `fields` are those that the family sets itself."""
        sizes = config.count("vocab_size"), config.count("hidden_size")
        usual = {"tied": config.flag("tie_word_embeddings")}
        return cls(*sizes, tuple(layers), norm.named(norm.name or "norm"), **usual | fields)

    def build(self, model: ModelBuilder) -> None:
        logits = model.logits(self.vocab)
        # In 4 bits, the vocabulary alone would add almost as much error as all the layers.
        weights = "int8" if model.weights == "int4" else model.weights
        embedding, *own_head = self._vocabulary(model)
        head = table = model.matrix("embed_tokens", embedding, weights)
        model.embeddings = model.times(table.gather(model.ids, "embed_tokens"), self.embedding_scale)

        stream = _ResidualStream(model, model.embeddings, self.hidden)
        for index, layer in enumerate(self.layers):
            for residual in layer:
                stream.add(residual, index)
        x = stream.finish(self.norm)

        if own_head:
            head = model.matrix("lm_head", own_head[0], weights)
        if self.logit_softcap is None:
            head.multiply(x, logits)
        else:
            cap = model.constant(self.logit_softcap, np.float32)
            x = model.node("Div", [head.multiply(x, "lm_head"), cap], "lm_head/scaled")
            model.node("Mul", [model.node("Tanh", [x], "lm_head/capped"), cap], logits)

    def _vocabulary(self, model: ModelBuilder) -> list[Tensor]:
        """The embedding, and the head unless they are tied.

        A tied pair may be stored under either name or both. Two that differ were untied by fine-tuning.
        """
        names = ["embed_tokens.weight", "lm_head.weight"]
        stored = [name for name in names if name in model.checkpoint or not self.tied] or names
        tensors = [model.checkpoint.tensor(name, self.vocab, self.hidden) for name in stored]
        if self.tied and len(tensors) == 2 and all(map(np.array_equal, *(t.rows() for t in tensors))):
            tensors.pop()
        return tensors


class _ResidualStream:
    """A branch waits to be added by the norm that follows it, which does both in one pass."""

    def __init__(self, model: ModelBuilder, x: str, size: int) -> None:
        self._model, self._x, self._size = model, x, size
        self._branch: str | None = None

    def add(self, residual: Residual, index: int) -> None:
        model, prefix = self._model, f"layers.{index}."
        if norm := residual.norm:
            balance = model.balance()
            gain = balance.producer(norm.gain(model, prefix, self._size))
            x = Balanced(self._normed(norm, f"{prefix}{norm.name}", gain), balance)
        else:
            x = Balanced(self._total(), Balance(enabled=False))
        y = residual.sublayer.build(model, x, index)
        if norm := residual.post_norm:
            y = norm.build(model, y, f"{prefix}{norm.name}", norm.gain(model, prefix, self._size))
        self._branch = model.times(y, residual.scale)
        if residual.sum_scale:
            name = f"{prefix}{residual.sum_scale}"
            scale = model.floats(name, model.checkpoint.tensor(name, 1))
            self._x = model.node("Mul", [self._total(), scale], f"{name}/scaled")

    def finish(self, norm: RMSNorm) -> str:
        gain = norm.gain(self._model, "", self._size)
        if self._branch is None:
            return norm.build(self._model, self._x, "norm", gain)
        return norm.build_of_sum(self._model, self._x, self._branch, gain, "norm")

    def _normed(self, norm: RMSNorm, name: str, gain: Tensor) -> str:
        if self._branch is None:
            return norm.build(self._model, self._x, name, gain)
        x, branch, self._x, self._branch = self._x, self._branch, f"{name}/sum", None
        return norm.build_of_sum(self._model, x, branch, gain, name, self._x)

    def _total(self) -> str:
        if self._branch is not None:
            self._x = self._model.node("Add", [self._x, self._branch], f"{self._branch}/sum")
            self._branch = None
        return self._x
