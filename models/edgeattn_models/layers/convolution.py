"""A causal convolution over the last few tokens, of each channel on its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder


@dataclass(frozen=True)
class CausalConv:
    """Its state is the inputs of the last `taps - 1` tokens."""

    channels: int
    taps: int
    bias: bool = False
    activation: str = "none"

    def build(self, model: ModelBuilder, x: str, name: str, index: int) -> str:
        """x and the result are (batch, channels, tokens)."""

        def stored(kind: str, *shape: int) -> str:
            return model.floats(f"{name}.{kind}", model.checkpoint.tensor(f"{name}.{kind}", *shape))

        weight = stored("weight", self.channels, 1, self.taps)
        bias = stored("bias", self.channels) if self.bias else ""
        past, present = model.state(f"{index}.conv", self.channels, self.taps - 1)
        inputs = [x, weight, bias, past]
        return model.contrib("CausalConvWithState", inputs, name, present, ndim=1, activation=self.activation)

    @staticmethod
    def transpose(model: ModelBuilder, x: str) -> str:
        """Into that layout, or back out of it."""
        return model.node("Transpose", [x], f"{x}/transposed", perm=[0, 2, 1])
