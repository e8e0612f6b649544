"""A checkpoint's config.json as one description of a decoder, whichever transformers version wrote it."""

from pathlib import Path
from typing import Any

from edgeattn.errors import BadInput
from edgeattn_models.encoders import read_encoder
from edgeattn_models.families import model_types
from edgeattn_models.family import Family, Multimodal
from edgeattn_models.formats import read_json
from edgeattn_models.layers import GatedMLP, SelfAttention, Transformer
from edgeattn_models.layers.encoder import EncoderStack
from edgeattn_models.refusals import architecture_error, refuse_fields
from edgeattn_models.rope_parameters import FULL, SLIDING
from edgeattn_models.settings import JsonObject
from edgeattn_models.unapplied import unapplied, unapplied_in_rope, warn_of

# Where null does not stand for the default. It turns the feature off, or gives each head its own keys.
_NULLABLE = {
    "attn_logit_softcapping",
    "block_ffn_dim_multiplier",
    "final_logit_softcapping",
    "num_key_value_heads",
    "sliding_window",
}
_TIED = "tie_word_embeddings"


def read_model(folder: Path, *, embeds: bool) -> Transformer | EncoderStack:
    return read_encoder(folder) if embeds else read_config(folder)


def read_config(folder: Path) -> Transformer:
    """Warns of the fields that it does not apply."""
    path = folder / "config.json"
    family, given, ignored = _text_decoder(JsonObject(read_json(path), path))
    refuse_fields(given, path, family.defaults)
    own = {key: value for key, value in given.items() if value is not None or key in _NULLABLE}
    values = {key: own.get(key, default) for key, default in family.defaults.items()}
    values["model_type"] = given["model_type"]
    model = family.describe(JsonObject(values, path))

    implied = _implied(model, given) | dict(family.implied)
    ignored |= unapplied(given, family.defaults, implied, family.harmless)
    warn_of(ignored | unapplied_in_rope(values, implied["layer_types"], family.harmless), path)
    return model


def _text_decoder(config: JsonObject) -> tuple[Family, dict[str, Any], dict[str, Any]]:
    """Its family, its fields, and those that a multimodal config has in vain."""
    outer = _family(config.values.get("model_type"), config)
    if isinstance(outer, Family):
        return outer, config.values, {}
    refuse_fields(config.values, config.path)
    text = config.section("text_config")
    name = text.values.get("model_type") or outer.text
    if isinstance(family := _family(name, text), Multimodal):
        name = outer.text
        family = _family(name, text)
    assert isinstance(family, Family)
    given = {key: value for key, value in text.values.items() if key not in outer.without}
    given |= {"model_type": name, _TIED: config.flag(_TIED, outer.tied or text.flag(_TIED))}
    # The outer config's other fields describe the vision and audio towers.
    misplaced = {key: config.values.get(key) for key in (*family.defaults, "architectures", "auto_map")}
    dropped = {key: text.values.get(key) for key in outer.without}
    return family, given, unapplied(misplaced, (), given) | unapplied(dropped, ())


def _family(name: object, config: JsonObject) -> Family | Multimodal:
    if not name:
        raise BadInput(
            f"{config.path} has no model_type, which names the architecture: add it, or download it again"
        )
    if not isinstance(name, str) or name not in model_types():
        raise architecture_error(name, config.values, config.path, model_types())
    return model_types()[name]


def _implied(model: Transformer, given: dict[str, Any]) -> dict[str, Any]:
    """Fields that a family may not read, with the values that agree with what it does anyway."""
    sublayers = [residual.sublayer for layer in model.layers for residual in layer]
    attentions = [each for each in sublayers if isinstance(each, SelfAttention)]
    windows = [each.window for each in attentions]
    implied = {
        "attention_bias": any(each.qkv_bias for each in attentions),
        "hidden_act": next((each.activation for each in sublayers if isinstance(each, GatedMLP)), None),
        "layer_types": [SLIDING if window else FULL for window in windows],
        "sliding_window_size": next(iter(windows), None),
        "use_sliding_window": any(windows),
    }
    if not any(windows):
        window, context = (
            given.get("sliding_window"),
            max((x.rope.context for x in attentions if x.rope), default=0),
        )
        is_idle = given.get("use_sliding_window") is False or (type(window) is int and window >= context)
        implied |= {key: given.get(key) for key in ("sliding_window", "max_window_layers") if is_idle}
    return implied
