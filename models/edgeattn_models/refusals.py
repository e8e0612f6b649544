"""Checkpoints that edgeattn does not convert, each with the way forward that works for it."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from edgeattn.errors import Unsupported
from edgeattn_models.embedding_files import is_encoder

_EXPORT = "export the model to ONNX and name that file"
_EXPORT_TEXT = "export its text decoder alone to ONNX, with input_ids as an input, and name that file"
_SESSION = "edgeattn.InferenceSession runs its ONNX export, and for text, name a causal language model"
_EMBEDDER = "edgeattn.load_embedder and `edgeattn serve` embed texts with it"
_QUANTIZED = "describes weights that are already quantized: name the original model"
_ENCODER = "describes an encoder, which cannot generate text: name a causal model"

# transformers acts on these in any family. Each has the values that change nothing, besides null.
REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "quantization_config": (({},), _QUANTIZED),
    "quantization": (({},), _QUANTIZED),  # MLX's
    "is_causal": ((True,), _ENCODER),
    "use_bidirectional_attention": ((False, "vision"), _ENCODER),
    "per_layer_config": (
        ({}, []),
        f"gives layers their own settings, which edgeattn does not convert: {_EXPORT}",
    ),
    "kv_sharing_modes": (([],), f"shares keys between layers, which edgeattn does not convert: {_EXPORT}"),
    "transformers_weights": (
        ("model.safetensors", "model.safetensors.index.json"),
        "names another file of weights: rename that to model.safetensors, and remove the field",
    ),
}
_EXPERTS = ("enable_moe_block", "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_RECURRENT = {"mamba": "Mamba", "recurrent_gemma": "RG-LRU", "rwkv": "RWKV", "xlstm": "xLSTM"}
_CAUSAL = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def refuse_fields(values: Mapping[str, Any], path: Path, applied: Collection[str] = ()) -> None:
    for key, (idle, why) in REFUSED.items():
        if key not in applied and values.get(key) not in (None, *idle) and not _is_fp8(values[key]):
            raise Unsupported(f"{path} has {key}, so it {why}")
    if (experts := _experts(values)) and experts not in applied:
        raise experts_error(path, experts)


def architecture_error(
    name: object, values: Mapping[str, Any], path: Path, known: Iterable[str]
) -> Unsupported:
    """For a model_type that no family has."""
    text = values.get("text_config")
    values = {**values, **text} if isinstance(text, dict) else values
    what, classes = f"the architecture {name!r:.60}", values.get("architectures")
    if values.get("is_encoder_decoder") or values.keys() & {"decoder_layers", "num_decoder_layers"}:
        return Unsupported(f"{path} has {what}, an encoder with a decoder, which cannot chat: {_SESSION}")
    if is_encoder(name):
        return Unsupported(f"{path} has {what}, which does not generate text: {_EMBEDDER}, {_SESSION}")
    if classes and not any(each in str(classes) for each in _CAUSAL):
        return Unsupported(f"{path} has {what}, which does not generate text: {_SESSION}")
    if layers := _recurrent_layers(str(name), values):
        return recurrent_error(path, what, layers)
    if key := _experts(values):
        return experts_error(path, f"{what} and {key}")
    # A multimodal model's usual export takes embeddings, which `load` cannot feed.
    advice = _EXPORT_TEXT if text or "vision_config" in values else _EXPORT
    return Unsupported(f"{path} has {what}, and edgeattn converts {', '.join(known)}: {advice}")


def wrong_kind_error(place: Path, *, embeds: bool) -> Unsupported:
    if embeds:
        return Unsupported(f"{place} is an embedding model, which does not generate text: {_EMBEDDER}")
    return Unsupported(
        f"{place} is not an embedding model: name one, such as sentence-transformers/all-MiniLM-L6-v2"
    )


def experts_error(path: Path, what: str) -> Unsupported:
    return Unsupported(
        f"{path} has {what}, so it is a mixture of experts, which edgeattn does not convert: "
        "name a dense model of its family"
    )


def recurrent_error(path: Path, what: str, layers: str) -> Unsupported:
    return Unsupported(
        f"{path} has {what}, with {layers} layers, which edgeattn runs neither converted nor exported: "
        "name a model without them, or run this one with transformers"
    )


def _recurrent_layers(name: str, values: Mapping[str, Any]) -> str | None:
    """A hybrid is known by Mamba's fields. Qwen3.5 has one of them, but no such layer."""
    if any(key.startswith("mamba_") and key != "mamba_ssm_dtype" for key in values):
        return "Mamba"
    return next((layers for word, layers in _RECURRENT.items() if word in name), None)


def _experts(values: Mapping[str, Any]) -> str | None:
    if values.get("enable_moe_block") is False:
        return None
    if isinstance(nested := values.get("ffn_config"), dict):  # DBRX's
        values = {**nested, **values}
    return next((key for key in _EXPERTS if values.get(key)), None)


def _is_fp8(value: object) -> bool:
    """Such weights are widened as they are read."""
    return isinstance(value, dict) and value.get("quant_method") == "fp8"
