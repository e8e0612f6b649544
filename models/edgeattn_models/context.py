"""How many tokens a model's configs say that it can see."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from edgeattn_models.rope_parameters import has_rope_by_layer, rope_parameters


def context_length(configs: Sequence[Mapping[str, Any]]) -> int | None:
    """The first config that gives a length decides."""
    for config in configs:
        for key in ("context_length", "max_position_embeddings", "n_positions"):
            if type(length := config.get(key)) is int and length > 0:
                return scaled_context(config, length)
    return None


def scaled_context(config: Mapping[str, Any], length: int) -> int:
    """Scaled RoPE reaches `factor` times the length that the model was trained on. `length` may be either.

    Llama 3's factor overstates its reach, and Gemma 3's linear one is always counted in `length`. Dynamic
    scaling turns every token anew at each length beyond `length`, which a cache cannot follow.
    """
    rope = rope_parameters(config)
    lengthening = ("yarn", "longrope") if has_rope_by_layer(config) else ("yarn", "longrope", "linear")
    factor, trained = rope.get("factor"), rope.get("original_max_position_embeddings", length)
    if rope["rope_type"] not in lengthening or not (_is_size(factor) and _is_size(trained)):
        return length
    return max(length, math.floor(factor * trained))


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1 << 32
