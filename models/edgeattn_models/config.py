"""A checkpoint's config.json as one description of a decoder, whichever transformers version wrote it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeattn.errors import BadInput, Unsupported
from edgeattn_models.context import scaled_context
from edgeattn_models.families import FAMILIES, NULLABLE
from edgeattn_models.formats import read_json
from edgeattn_models.rope import RopeConfig, read_rope
from edgeattn_models.rope_parameters import FULL, SLIDING, has_rope_by_layer, rope_parameters
from edgeattn_models.settings import JsonObject
from edgeattn_models.unapplied import refuse_unsupported, unapplied, unapplied_in_rope, warn_of

_LONGEST_CONTEXT = 1 << 24  # float32 counts positions exactly up to here
_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(
        ["gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"],
        "gelu_pytorch_tanh",
    ),
}


@dataclass(frozen=True)
class Layer:
    window: int | None
    rope: RopeConfig


@dataclass(frozen=True)
class Config:
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    layers: tuple[Layer, ...]
    epsilon: float
    activation: str
    scale: float
    softcap: float | None
    logit_softcap: float | None
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    gemma: bool
    """Embeddings are scaled, norm weights are stored less one, and each branch ends in a norm of its own."""

    @property
    def padded_head_dim(self) -> int:
        """onnxruntime's GroupQueryAttention rotates only heads of a multiple of 16."""
        return self.head_dim + -self.head_dim % 16

    @property
    def mlp_norm(self) -> str:
        return "pre_feedforward_layernorm" if self.gemma else "post_attention_layernorm"


def read_config(folder: Path) -> Config:
    """Warns of the fields that it does not apply."""
    whole = JsonObject(read_json(folder / "config.json"), folder / "config.json")
    family, given, path = _family(whole), whole.values, whole.path
    refuse_unsupported(given, path)
    ignored = {}
    if family == "gemma3":
        ignored = unapplied(whole.values, ("text_config", "tie_word_embeddings"))
        given = whole.section("text_config").values | {
            "tie_word_embeddings": whole.flag("tie_word_embeddings", True)
        }
        refuse_unsupported(given, path)
    defaults = FAMILIES[family]
    own = {key: value for key, value in given.items() if value is not None or key in NULLABLE}
    values = {key: own.get(key, default) for key, default in defaults.items()}
    settings = JsonObject(values | {"model_type": family}, path)
    config = _describe(family, settings)
    ignored |= unapplied(given, defaults, _implied(config, given))
    warn_of(ignored | unapplied_in_rope(settings.values, _layer_types(family, settings)), path)
    return config


def _family(config: JsonObject) -> str:
    family = config.values.get("model_type")
    if not family:
        raise BadInput(
            f"{config.path} has no model_type, which names the architecture: add it, or download it again"
        )
    if not isinstance(family, str) or family not in FAMILIES:
        raise Unsupported(
            f"{config.path} has the architecture {family!r}, and edgeattn converts {', '.join(FAMILIES)}: "
            "export the model to ONNX and name that file"
        )
    return family


def _describe(family: str, settings: JsonObject) -> Config:
    """`settings` has only the family's own fields, so a feature that the family lacks reads as off."""
    gemma = family.startswith("gemma")
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head_dim = settings.count("head_dim", hidden // heads, most=4096)
    if heads % kv_heads or head_dim % 2:
        raise BadInput(
            f"{settings.path} gives {heads} heads over {kv_heads} key heads of size {head_dim}: "
            "the heads must divide evenly and the size must be even"
        )
    length = settings.count("max_position_embeddings", most=_LONGEST_CONTEXT)
    return Config(
        vocab=settings.count("vocab_size"),
        hidden=hidden,
        intermediate=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=_context(settings, length),
        layers=tuple(
            Layer(
                window=settings.count("sliding_window") if kind == SLIDING else None,
                rope=read_rope(_rope_settings(settings, kind), head_dim, length),
            )
            for kind in _layer_types(family, settings)
        ),
        epsilon=settings.number("rms_norm_eps"),
        activation=_activation(settings, "hidden_activation" if gemma else "hidden_act"),
        scale=settings.number("query_pre_attn_scalar", head_dim) ** -0.5,
        softcap=settings.optional("attn_logit_softcapping"),
        logit_softcap=settings.optional("final_logit_softcapping"),
        tied=settings.flag("tie_word_embeddings"),
        qkv_bias=settings.flag("attention_bias") or family == "qwen2",
        output_bias=settings.flag("attention_bias"),
        mlp_bias=settings.flag("mlp_bias"),
        qk_norm=family in ("qwen3", "gemma3", "gemma3_text"),
        gemma=gemma,
    )


def _context(settings: JsonObject, length: int) -> int:
    if (context := scaled_context(settings.values, length)) > _LONGEST_CONTEXT:
        raise BadInput(
            f"{settings.path} scales RoPE to {context} tokens, and the limit is {_LONGEST_CONTEXT}: "
            "lower its factor"
        )
    return context


def _activation(settings: JsonObject, key: str) -> str:
    name = settings.values[key]
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise Unsupported(
            f"{settings.path} has {key} = {name!r:.60}, and edgeattn converts SiLU and GELU: "
            "export the model to ONNX and name that file"
        )
    return _ACTIVATIONS[name]


def _layer_types(family: str, settings: JsonObject) -> list[str]:
    layers = range(settings.count("num_hidden_layers", most=4096))
    allowed = settings.flag("use_sliding_window", True)
    if (given := settings.values.get("layer_types")) is not None:
        kinds = [FULL if each == "attention" else each for each in given] if isinstance(given, list) else []
        if len(kinds) != len(layers) or any(each not in (FULL, SLIDING) for each in kinds):
            raise settings.error("layer_types", f"{FULL} or {SLIDING} for each of {len(layers)} layers")
        if SLIDING in kinds and not allowed:
            raise settings.error("use_sliding_window", f"true, or take {SLIDING} out of layer_types")
        return kinds
    if family.startswith("gemma"):
        period = settings.count("sliding_window_pattern", 2)
        return [SLIDING if (layer + 1) % period else FULL for layer in layers]
    if not allowed or settings.values.get("sliding_window") is None:
        return [FULL for _ in layers]
    return [SLIDING if layer >= settings.count("max_window_layers", 0, least=0) else FULL for layer in layers]


def _rope_settings(settings: JsonObject, layer_type: str) -> JsonObject:
    scaling, parameters = settings.section("rope_scaling"), settings.section("rope_parameters")
    values = rope_parameters(settings.values, layer_type)
    if has_rope_by_layer(settings.values):
        parameters.section(layer_type)
        values["truncate"] = parameters.values.get("truncate")  # transformers looks only there
    elif {FULL, SLIDING} & values.keys():
        key = "rope_scaling" if scaling.values else "rope_parameters"
        raise settings.error(key, "one set of parameters, which this architecture uses in every layer")
    return JsonObject(values, settings.path)


def _implied(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """Fields that the family does not read, with the values that agree with what it does anyway."""
    windows = [each.window for each in config.layers]
    implied = {
        "attention_bias": config.qkv_bias,
        "hidden_act": config.activation,
        "layer_types": [SLIDING if window else FULL for window in windows],
        "sliding_window_pattern": 2 if config.gemma else None,
        "sliding_window_size": windows[0],
        "use_sliding_window": any(windows),
    }
    if not any(windows):
        window = given.get("sliding_window")
        is_idle = given.get("use_sliding_window") is False or (
            type(window) is int and window >= config.context
        )
        implied |= {key: given.get(key) for key in ("sliding_window", "max_window_layers") if is_idle}
    return implied
