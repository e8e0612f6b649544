"""RoPE's parameters, gathered from all the places where a config may have them, as transformers 5 does.

transformers 5 writes `rope_parameters`. Earlier versions wrote `rope_theta` and `rope_scaling`.
"""

from collections.abc import Mapping
from typing import Any

FULL, SLIDING = "full_attention", "sliding_attention"


def rope_parameters(config: Mapping[str, Any], layer_type: str = FULL) -> dict[str, Any]:
    """With `rope_type` set, and no nulls."""
    scaling, parameters = _section(config, "rope_scaling"), _section(config, "rope_parameters")
    around = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if has_rope_by_layer(config):
        own = _section(parameters, layer_type) or {"rope_type": "default"}
        if layer_type == SLIDING:
            around["rope_theta"] = config.get("rope_local_base_freq")
        else:
            own |= scaling
    else:
        own = scaling or parameters
        if (original := config.get("original_max_position_embeddings")) is not None:
            own["original_max_position_embeddings"] = original
    found = {key: value for each in (around, own) for key, value in each.items() if value is not None}
    if config.get("model_type") == "phi3" and found.get("rope_type", found.get("type")) in ("su", "yarn"):
        found |= {"rope_type": "longrope", "type": "longrope"}  # its earlier names
    return {"rope_type": found.get("type", "default")} | found


def has_rope_by_layer(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ("gemma3", "gemma3_text", "gemma4_text")


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key)
    return dict(section) if isinstance(section, dict) else {}
