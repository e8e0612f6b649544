"""Tiny random models of the newer families, exported by onnxruntime-genai's own builder."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import support
from chatmodels import tokenizer_definition
from checkpoints import write_checkpoint
from decoding import torch_model, transformers
from exports import exactly

_VOCABULARY = 300  # the builder takes any matrix of this height for the head
# The builder takes these only inside their multimodal models: the type of that, and its vision tower.
_WRAPPED = {
    "qwen3_5_text": ("qwen3_5", {"depth": 1, "num_heads": 2, "out_hidden_size": 16}),
    "ministral3": ("mistral3", {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2}),
    "gemma4_text": ("gemma4_unified", None),
}


def genai_export(folder, family, precision="fp32", provider="cpu", options=(), **settings):
    """The graph's path. `options` are the builder's, and `settings` go into the config."""
    builder, checkpoint = _builder(), folder / "checkpoint"
    model = torch_model(write_checkpoint(folder / "text", family, vocab_size=_VOCABULARY, **settings))
    (_wrapped(model, *_WRAPPED[family]) if family in _WRAPPED else model).save_pretrained(checkpoint)
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer_definition("byte level")))
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(tokens))
    arguments = (None, str(checkpoint), str(folder / "export"), precision, provider, str(folder / "cache"))
    parsed = builder.parse_extra_options(*arguments, ["hf_token=false", "exclude_embeds=false", *options])
    if family == "gemma4_text":  # the builder reads the fields as they are published
        text = parsed["hf_details"]["hf_config"].text_config
        text.per_layer_config = None
        vars(text).update({key: settings[key] for key in ("global_head_dim", "num_global_key_value_heads")})
    builder.create_model(*arguments, **parsed)
    path = folder / "export" / "model.onnx"
    path.write_bytes(exactly(path))
    return path


def _builder():
    """It is a script, which imports its neighbours by their bare names."""
    transformers()
    if (package := find_spec("onnxruntime_genai")) is None:
        support.missing("onnxruntime-genai is not installed: it is in the `compare` extra")
    sys.path.append(str(Path(package.origin).parent / "models"))
    try:
        import builder
    finally:
        sys.path.pop()
    return builder


def _wrapped(model, outer, vision):
    library, text = transformers(), model.config.to_dict()
    del text["model_type" if outer == "gemma4_unified" else "architectures"]
    towers = {"vision_config": vision | {"hidden_size": 16, "intermediate_size": 16}} if vision else {}
    tied = model.config.tie_word_embeddings
    config = library.AutoConfig.for_model(outer, text_config=text, tie_word_embeddings=tied, **towers)
    whole = library.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    return whole
