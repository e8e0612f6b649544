"""RMS normalization, of a token's features or of each head."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from edgeattn_models.tensor import Tensor, of_array

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder


@dataclass(frozen=True)
class RMSNorm:
    """x / sqrt(mean(x ** 2) + epsilon) * (weight + offset) * scale."""

    epsilon: float
    name: str | None = None
    """Of its weight, within its layer. Without one, the weight is 1."""
    offset: float = 0.0
    scale: float = 1.0

    def named(self, name: str) -> RMSNorm:
        return replace(self, name=name)

    def gain(self, model: ModelBuilder, prefix: str, size: int) -> Tensor:
        if self.name is None:
            return of_array(prefix, np.full(size, self.scale))
        weight = model.checkpoint.tensor(f"{prefix}{self.name}.weight", size)
        return weight.map(lambda values: values + np.float32(self.offset)).times(self.scale)

    def build(self, model: ModelBuilder, x: str, name: str, gain: Tensor) -> str:
        inputs = [x, model.floats(f"{name}.weight", gain)]
        return model.node(
            "SimplifiedLayerNormalization", inputs, name, epsilon=self.epsilon, axis=-1, stash_type=1
        )

    def build_by_head(self, model: ModelBuilder, x: str, name: str, gain: Tensor, heads: int) -> str:
        (size,) = gain.shape
        x = model.node("Reshape", [x, model.constant([0, -1, size])], f"{name}/heads")
        x = self.build(model, x, name, gain)
        return model.node("Reshape", [x, model.constant([0, -1, heads * size])], f"{name}/joined")

    def build_of_sum(self, model: ModelBuilder, x: str, y: str, gain: Tensor, name: str, *total: str) -> str:
        """The norm of x + y. If it is named, the sum is an output too."""
        inputs = [x, y, model.floats(f"{name}.weight", gain)]
        outputs = [name, "", "", *total] if total else [name]
        return model.contrib("SkipSimplifiedLayerNormalization", inputs, *outputs, epsilon=self.epsilon)
