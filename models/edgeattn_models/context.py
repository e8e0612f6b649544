"""How many tokens a model's configs say that it can see."""

from collections.abc import Mapping, Sequence
from typing import Any


def context_length(configs: Sequence[Mapping[str, Any]]) -> int | None:
    """The first config that gives a length decides."""
    keys = ("context_length", "max_position_embeddings", "n_positions")
    values = (config.get(key) for config in configs for key in keys)
    return next((value for value in values if type(value) is int and value > 0), None)
