"""A checkpoint's config.json as one description of a decoder, whichever transformers version wrote it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeattn.errors import BadInput, Unsupported
from edgeattn_models.formats import read_json
from edgeattn_models.rope import Rope, read_rope
from edgeattn_models.settings import Settings

# What transformers assumes where config.json is silent. Gemma 3's larger models rely on most of it.
_COMMON = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "hidden_act": "silu", "tie_word_embeddings": False}
_QWEN = _COMMON | {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = _COMMON | {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _COMMON | {"max_position_embeddings": 2048},
    "mistral": _COMMON
    | {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma2": _GEMMA
    | {
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 8192,
        "sliding_window_pattern": 2,
        "vocab_size": 256_000,
    },
    "gemma3_text": _GEMMA
    | {
        "max_position_embeddings": 131_072,
        "rope_local_base_freq": 10_000.0,
        "rope_theta": 1_000_000.0,
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
    },
}
_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh")


@dataclass(frozen=True)
class Layer:
    window: int | None
    rope: Rope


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
    path = folder / "config.json"
    family, given = _architecture(read_json(path), path)
    settings = Settings(_DEFAULTS[family] | given, path)
    gemma = family.startswith("gemma")
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head_dim = settings.count("head_dim", hidden // heads, most=4096)
    if heads % kv_heads or head_dim % 2:
        raise BadInput(
            f"{path} gives {heads} heads over {kv_heads} key heads of size {head_dim}: "
            "the heads must divide evenly and the size must be even"
        )
    activation = settings.values["hidden_activation" if gemma else "hidden_act"]
    if activation not in _ACTIVATIONS:
        raise Unsupported(f"{path} names the activation {activation!r}: use one of {', '.join(_ACTIVATIONS)}")
    attention_bias = family not in ("mistral", "qwen2") and settings.flag("attention_bias")
    return Config(
        vocab=settings.count("vocab_size"),
        hidden=hidden,
        intermediate=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=settings.count("max_position_embeddings", most=1 << 24),
        layers=tuple(
            Layer(
                window=settings.count("sliding_window") if slides else None,
                rope=read_rope(_rope_settings(family, settings, slides), head_dim),
            )
            for slides in _sliding_layers(family, settings)
        ),
        epsilon=settings.number("rms_norm_eps"),
        activation=activation,
        scale=(settings.number("query_pre_attn_scalar") if gemma else head_dim) ** -0.5,
        # Gemma 3's config has this field too, but its attention ignores it.
        softcap=settings.optional("attn_logit_softcapping") if family == "gemma2" else None,
        logit_softcap=settings.optional("final_logit_softcapping") if gemma else None,
        tied=settings.flag("tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and settings.flag("mlp_bias"),
        qk_norm=family in ("qwen3", "gemma3_text"),
        gemma=gemma,
    )


def _architecture(config: dict[str, Any], path: Path) -> tuple[str, dict[str, Any]]:
    """The family of a model that can be converted, and the settings of its text decoder."""
    if config.get("quantization_config") or config.get("quantization"):
        raise Unsupported(f"{path} describes weights that are already quantised: name the original model")
    family = config.get("model_type")
    if not family:
        raise BadInput(
            f"{path} has no model_type, which names the architecture: add it, or download it again"
        )
    if family == "gemma3" and isinstance(config.get("text_config"), dict):
        family, config = "gemma3_text", config["text_config"]
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise Unsupported(
            f"{path} has the architecture {family!r}, and edgeattn converts {', '.join(_DEFAULTS)}: "
            "export the model to ONNX and name that file"
        )
    if config.get("use_bidirectional_attention"):
        raise Unsupported(f"{path} describes an encoder, which cannot generate text: name a causal model")
    return family, config


def _sliding_layers(family: str, settings: Settings) -> list[bool]:
    layers = range(settings.count("num_hidden_layers", most=4096))
    unused = family.startswith("qwen") and not settings.flag("use_sliding_window")
    if family == "llama" or unused or settings.values["sliding_window"] is None:
        return [False for _ in layers]
    if family == "mistral":
        return [True for _ in layers]
    if (kinds := settings.values.get("layer_types")) is not None:
        known = ("full_attention", "sliding_attention")
        if not isinstance(kinds, list) or len(kinds) != len(layers) or any(k not in known for k in kinds):
            raise settings.error("layer_types", f"{' or '.join(known)} for each of {len(layers)} layers")
        return [kind == "sliding_attention" for kind in kinds]
    if family.startswith("qwen"):
        return [layer >= settings.count("max_window_layers", least=0) for layer in layers]
    return [(layer + 1) % settings.count("sliding_window_pattern") != 0 for layer in layers]


def _rope_settings(family: str, settings: Settings, slides: bool) -> Settings:
    """transformers 5 writes `rope_parameters`; earlier versions wrote `rope_theta` and `rope_scaling`."""
    parameters, scaling = settings.section("rope_parameters"), settings.section("rope_scaling")
    values = settings.values
    if family == "gemma3_text":
        parameters = parameters.section("sliding_attention" if slides else "full_attention")
        if slides:
            values, scaling = values | {"rope_theta": values["rope_local_base_freq"]}, parameters
    return Settings(values | parameters.values | scaling.values, settings.path)
