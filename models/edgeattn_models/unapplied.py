"""The fields of a config that are not applied: each is warned of, or known to be harmless."""

import functools
import logging
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from edgeattn_models.refusals import REFUSED
from edgeattn_models.rope import applied_parameters
from edgeattn_models.rope_parameters import FULL, SLIDING, has_rope_by_layer, rope_parameters

_log = logging.getLogger("edgeattn")

# These serve training, other tools, other parts of a multimodal model, or sampling, and change no logit.
_HARMLESS = """
    _* *_version *_dropout *_pdrop *_token_id *_token_ids *_token_index model_type dtype torch_dtype
    initializer_range gradient_checkpointing pretraining_tp use_cache cache_implementation attn_implementation
    chunk_size_feed_forward return_dict torchscript use_bfloat16 tf_legacy_loss is_decoder
    output_attentions output_hidden_states output_*logits output_past output_scores
    id2label label2id num_labels problem_type finetuning_task task_specific_params tokenizer_class prefix
    model_name name_or_path is_llama_config transformers.js_config unsloth_* vision_config mm_tokens_per_image
    max_length min_length max_new_tokens do_sample temperature top_k top_p typical_p *_penalty *_cutoff
    early_stopping num_beam* num_return_sequences *no_repeat_ngram_size bad_words_ids *suppress_tokens
    remove_invalid_values return_dict_in_generate max_sequence_length model_max_length seq_length finetuned
""".split()  # noqa: SIM905

# Fields of other families and tools, with the values that ask for nothing.
_IDLE: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder"], (False,)),
    **dict.fromkeys(["bias", "enable_moe_block", "mlp_bias", "rope_interleaved", "use_mrope"], (False,)),
    "pruned_heads": ({},),
}


def unapplied(
    values: Mapping[str, Any],
    applied: Collection[str],
    implied: Mapping[str, object] = {},
    harmless: Collection[str] = (),
) -> dict[str, Any]:
    """The fields that may have been meant to change the model. `implied` has values that it obeys anyway."""
    return {
        key: value
        for key, value in values.items()
        if key not in applied
        and key not in REFUSED
        and value not in (None, implied.get(key), *_IDLE.get(key, ()))
        and not any(fnmatchcase(key, each) for each in (*_HARMLESS, *harmless))
        and not (key == "architectures" and _generates(value))
    }


def unapplied_in_rope(
    config: Mapping[str, Any], layer_types: Collection[str], harmless: Collection[str]
) -> dict[str, Any]:
    by_layer = has_rope_by_layer(config)
    fields: dict[str, Any] = {}
    for layer_type in sorted(set(layer_types)):
        rope = rope_parameters(config, layer_type)
        applied = [key for key in applied_parameters(rope["rope_type"]) if not by_layer or key != "truncate"]
        fields |= unapplied(rope, applied, {"type": rope["rope_type"], "truncate": True}, harmless)
    parameters, dropped = config["rope_parameters"] or {}, {}
    if by_layer:
        dropped = unapplied(parameters, (FULL, SLIDING, "truncate"))
    elif config.get("rope_scaling"):  # which replaces all of rope_parameters, even its rope_theta
        dropped = unapplied(parameters, ("rope_type",), rope_parameters(config))
    return fields | {f"rope_parameters.{key}": value for key, value in dropped.items()}


def warn_of(fields: Mapping[str, Any], path: Path) -> None:
    if fields:
        listed = ", ".join(f"{key!r:.60} = {value!r:.60}" for key, value in fields.items())
        _warn_once(
            f"{path} has {listed}, which edgeattn does not apply: "
            "if the model needs that, export it to ONNX and name that file"
        )


@functools.cache
def _warn_once(message: str) -> None:
    """One load reads a config up to three times: to download, to find a conversion, and to convert."""
    _log.warning(message)


def _generates(architectures: object) -> bool:
    endings = ("ForCausalLM", "ForConditionalGeneration")
    return isinstance(architectures, list) and all(str(each).endswith(endings) for each in architectures)
