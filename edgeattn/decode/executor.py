"""What runs one step of a decoder: its program on a backend, or its graph in onnxruntime."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from edgeattn.cache import KVCache, RuntimeStep
from edgeattn.op import Array


class Chunk(NamedTuple):
    """A sequence's part in one step."""

    cache: KVCache
    tokens: list[int]
    length: int
    """The sequence's, once its whole prompt is in. It tells which side of RoPE's switch the tokens are on."""
    rows: int = 1
    """How many of its last tokens' logits are wanted."""


class Executor(Protocol):
    mixes_sequences: bool
    """Whether a step may have more than one chunk."""
    weight_nbytes: int
    """What each step reads of the weights."""

    def run(self, step: RuntimeStep, chunks: Sequence[Chunk], ids: Array, rows: Array) -> Array:
        """Append the tokens `ids` in every layer, and give float32 (rows, vocab): the logits after those."""

    def close(self) -> None: ...
