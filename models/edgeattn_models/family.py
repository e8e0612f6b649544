"""What a file in `families` declares, and the fields that most configs have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgeattn_models.layers import Transformer
from edgeattn_models.rope_parameters import FULL, SLIDING
from edgeattn_models.settings import JsonObject

COMMON: dict[str, Any] = {
    "head_dim": None,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "original_max_position_embeddings": None,
    "partial_rotary_factor": None,
    "rope_parameters": None,
    "rope_scaling": None,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "vocab_size": 32_000,
}


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]
    """The fields that apply, with what transformers assumes where config.json is silent."""
    describe: Callable[[JsonObject], Transformer]
    """It is given those fields alone, so a feature that the family lacks reads as off."""
    harmless: Sequence[str] = ()
    """Patterns for the other fields of its published configs, which need no warning."""
    implied: Mapping[str, Any] = field(default_factory=dict)
    """Fields that it does not read, with the values that agree with what it does anyway."""


@dataclass(frozen=True)
class Multimodal:
    """A model whose text decoder is described by its `text_config`."""

    text: str
    """The decoder's model_type, unless it gives one."""
    tied: bool = True
    """Where the outer config is silent."""
    without: Sequence[str] = ()
    """The decoder's fields that do not apply here."""


def layer_indices(config: JsonObject) -> range:
    return range(config.count("num_hidden_layers", most=4096))


def layer_types(
    config: JsonObject, usual: Callable[[int], str], kinds: Sequence[str] = (FULL, SLIDING)
) -> list[str]:
    """Each layer's type, one of `kinds`. Where the config lists none, `usual` gives it by index."""
    layers, given = layer_indices(config), config.values.get("layer_types")
    if given is None:
        return [*map(usual, layers)]
    found = [FULL if each == "attention" else each for each in given] if isinstance(given, list) else []
    if len(found) != len(layers) or any(each not in kinds for each in found):
        raise config.error("layer_types", f"{' or '.join(kinds)} for each of {len(layers)} layers")
    if SLIDING in found and not config.flag("use_sliding_window", True):
        raise config.error("use_sliding_window", f"true, or take {SLIDING} out of layer_types")
    return found


def one_full_in(period: int, other: str = SLIDING) -> Callable[[int], str]:
    return lambda index: other if (index + 1) % period else FULL


def sliding_from(first: int, config: JsonObject) -> Callable[[int], str]:
    """If the config has a window, and does not turn it off."""
    slides = config.values["sliding_window"] is not None and config.flag("use_sliding_window", True)
    return lambda index: SLIDING if slides and index >= first else FULL
