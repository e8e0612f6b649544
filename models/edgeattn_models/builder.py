"""What layers build a graph with: the checkpoint's tensors, the graph's inputs and states, and matmuls."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto

from edgeattn_models.balance import Balance, Balanced
from edgeattn_models.checkpoint import Checkpoint
from edgeattn_models.matrices import GraphMatrix, store_matrix
from edgeattn_models.rope import RopeConfig
from edgeattn_models.tensor import Projection, Tensor
from edgeattn_models.writer import MICROSOFT, ExternalTensor, GraphWriter

T = TypeVar("T")

_BATCH, _NEW, _PAST, _TOTAL = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"
_WIDTH = "mask/width"


class ModelBuilder(GraphWriter):
    """Values go by their names, and are (batch, tokens, features) unless it says otherwise."""

    embeddings: str
    """The tokens' embeddings, as the first layer gets them."""

    def __init__(self, checkpoint: Checkpoint, weights: str, *, balances: bool, decodes: bool = True) -> None:
        super().__init__()
        self.checkpoint, self.weights, self._balances = checkpoint, weights, balances
        self._made: dict[Hashable, Any] = {}
        self._tables: dict[RopeConfig, list[str]] = {}
        self.ids = self.input("input_ids", np.int64, [_BATCH, _NEW])
        if decodes:
            self.lengths = self._lengths(self.input("attention_mask", np.int64, [_BATCH, _TOTAL]))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """A part of the graph that several layers share."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def contrib(self, op: str, inputs: Sequence[str], *outputs: str, **attributes: Any) -> str:
        """A node of one of onnxruntime's own ops."""
        return self.node(op, inputs, *outputs, domain=MICROSOFT, **attributes)

    def split(self, x: str, sizes: Sequence[int], names: Sequence[str], axis: int = -1) -> list[str]:
        self.node("Split", [x, self.constant([*sizes])], *names, axis=axis)
        return [*names]

    def times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.node("Mul", [x, self.constant(factor, np.float32)], f"{x}/scaled")

    def as_int32(self, x: str) -> str:
        return self.node("Cast", [x], f"{x}/int32", to=TensorProto.INT32)

    def positions(self) -> str:
        """(batch, tokens). Only a graph that asks for them has this input."""
        return self.once("position_ids", lambda: self.input("position_ids", np.int64, [_BATCH, _NEW]))

    def padding(self) -> str:
        """An encoder's mask: (batch, tokens), and 0 for padding."""
        return self.input("attention_mask", np.int64, [_BATCH, _NEW])

    def hidden_states(self, hidden: int) -> str:
        return self.output("last_hidden_state", [_BATCH, _NEW, hidden])

    def logits(self, vocab: int) -> str:
        return self.output("logits", [_BATCH, _NEW, vocab])

    def cache(self, name: str, heads: int, head_dim: int) -> tuple[str, str]:
        """The input and the output for a layer's keys or values."""
        return (
            self.input(f"past_key_values.{name}", np.float32, [_BATCH, heads, _PAST, head_dim]),
            self.output(f"present.{name}", [_BATCH, heads, _TOTAL, head_dim]),
        )

    def state(self, name: str, *shape: int) -> tuple[str, str]:
        """The input and the output for a state whose size is fixed."""
        return (
            self.input(f"past.{name}", np.float32, [_BATCH, *shape]),
            self.output(f"present.{name}", [_BATCH, *shape]),
        )

    def floats(self, name: str, tensor: Tensor) -> str:
        """Store a small tensor in float32."""
        return self.store(ExternalTensor(name, np.float32, tensor.shape), tensor.rows())

    def matrix(self, name: str, tensor: Tensor, weights: str | None = None) -> GraphMatrix:
        return store_matrix(self, f"{name}.weight", tensor, weights or self.weights)

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        weight = self.checkpoint.tensor(f"{name}.weight", outputs, inputs)
        return Projection(weight, self.checkpoint.tensor(f"{name}.bias", outputs) if bias else None)

    def linear(self, x: str | Balanced, name: str, projection: Projection, weights: str | None = None) -> str:
        weight = projection.weight
        if isinstance(x, Balanced):
            weight, x = x.balance.reader(weight), x.name
        matrix = self.matrix(name, weight, weights)
        if projection.bias is None:
            return matrix.multiply(x, name)
        unbiased = matrix.multiply(x, f"{name}/product")
        return self.node("Add", [unbiased, self.floats(f"{name}.bias", projection.bias)], name)

    def dense(self, x: str | Balanced, name: str, outputs: int, inputs: int, bias: bool = False) -> str:
        """A linear layer just as the checkpoint has it."""
        return self.linear(x, name, self.projection(name, outputs, inputs, bias))

    def balance(self) -> Balance:
        return Balance(self._balances)

    def rope_tables(self, rope: RopeConfig) -> list[str]:
        """The cosines and the sines."""
        if rope not in self._tables:
            name = f"cache.{len(self._tables)}"
            if rope.switch is None or rope.switch[0] >= rope.context:
                self._tables[rope] = self._store_tables(rope, name, rope.context)
            else:
                length, long = rope.switch
                self._tables[rope] = self.choose(
                    self.node("Greater", [_WIDTH, self.constant(length)], f"{name}/is_long"),
                    self._store_tables(long, f"{name}.long", rope.context),
                    self._store_tables(rope, f"{name}.short", length),
                )
        return self._tables[rope]

    def _store_tables(self, rope: RopeConfig, name: str, positions: int) -> list[str]:
        return [self.floats(f"{x.__name__}_{name}", rope.table(x, positions)) for x in (np.cos, np.sin)]

    def _lengths(self, mask: str) -> list[str]:
        """All that GroupQueryAttention wants of the mask: each row's last position, and the width."""
        count = self.node("ReduceSum", [mask, self.constant([1])], "mask/count", keepdims=0)
        last = self.node("Sub", [count, self.constant([1])], "mask/last")
        width = self.node("Gather", [self.node("Shape", [mask], "mask/shape"), self.constant(1)], _WIDTH)
        return [self.as_int32(last), self.as_int32(width)]
