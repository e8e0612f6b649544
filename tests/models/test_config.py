"""Each field of a config means what transformers means by it, or is named in a warning."""

import json
import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import edgeattn
from checkpoints import FAMILIES, TINY, write_checkpoint
from decoding import plain_logits, torch_logits, torch_model, transformers
from edgeattn_models.config import read_config
from edgeattn_models.context import context_length
from edgeattn_models.families import model_types
from edgeattn_models.family import Family

IDS = np.random.default_rng(0).integers(3, 256, (1, 48))
FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL = "original_max_position_embeddings"
DECODERS = [name for name, each in model_types().items() if isinstance(each, Family) and "moe" not in name]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 4, "long_factor": [3.0, 9.0] * 4}


def some(rng, **choices):
    """About half of the fields, each with one of its values."""
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.5}


def random_rope(rng, pairs):
    kind = rng.choice(["default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn", "yarn"])
    rope = {rng.choice(["rope_type", "rope_type", "type"]): kind} | some(rng, rope_theta=[50.0, 3000])
    if kind != "default":
        rope["factor"] = rng.choice([2.0, 3.5, 8])
    if kind in ("llama3", "longrope", "yarn"):
        rope |= some(rng, original_max_position_embeddings=[16, 47, 48, 64])
    if kind in ("longrope", "yarn"):
        rope |= some(rng, attention_factor=[0.8, 1.3, None], factor=[None, 4.0])
    if kind == "llama3":
        rope |= {"low_freq_factor": rng.choice([0.5, 1.0, 3.0]), "high_freq_factor": rng.choice([1.0, 4.0])}
    elif kind == "longrope":
        rope |= {key: [rng.uniform(1, 6) for _ in range(pairs)] for key in ("short_factor", "long_factor")}
    elif kind == "proportional":
        rope |= some(rng, partial_rotary_factor=[0.25, 0.6])
    elif kind == "yarn":
        rope |= some(rng, beta_fast=[4, 0, None], beta_slow=[0.5, 2], truncate=[True, False])
        rope |= some(rng, mscale=[0.7, 2.0], mscale_all_dim=[0, 1.0])
    return rope


def random_settings(rng, family):
    """Some are fields of other families, which transformers ignores."""
    head = rng.choice([8, 16, 24])
    settings = {"num_hidden_layers": 3, "head_dim": head, "max_position_embeddings": rng.choice([64, 512])}
    settings |= some(
        rng,
        attention_bias=[True, False],
        attn_logit_softcapping=[2.0, None],
        final_logit_softcapping=[4.0, None],
        hidden_act=["gelu", "gelu_new", "gelu_fast", "swish"],
        hidden_activation=["gelu_python", "gelu_accurate", "gelu_python_tanh", "silu"],
        layer_types=[[rng.choice([FULL, SLIDING]) for _ in range(3)]],
        max_window_layers=[0, 1, 5],
        mlp_bias=[True, False],
        num_key_value_heads=[1, 4],
        query_pre_attn_scalar=[9, 64],
        rms_norm_eps=[1e-5, 0.05],
        rope_local_base_freq=[30.0],
        rope_theta=[200.0, 1e5],
        sliding_window_pattern=[1, 3],
        tie_word_embeddings=[True, False],
    )
    settings["sliding_window"] = rng.choice([5, 11])
    settings["use_sliding_window"] = "layer_types" in settings or rng.random() < 0.7
    if rng.random() < 0.2:
        settings[ORIGINAL] = 24
    by_layer = {kind: random_rope(rng, head // 2) for kind in (FULL, SLIDING)}
    parameters = by_layer if family == "gemma3_text" else by_layer[FULL]
    scaling = random_rope(rng, head // 2)
    if family == "gemma3_text":  # which merges the two, and fails on a partial head of another type
        for each in (scaling, by_layer[FULL]):
            each.pop("partial_rotary_factor", None)
    return settings | some(rng, rope_scaling=[scaling], rope_parameters=[parameters])


@pytest.mark.parametrize(
    "seed", [*range(18), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(18, 300))]
)
def test_a_random_config_gives_transformers_logits(seed, tmp_path, converted):
    family = list(FAMILIES)[seed % len(FAMILIES)]
    folder = write_checkpoint(tmp_path / "model", family, **random_settings(random.Random(seed), family))
    expected = torch_logits(torch_model(folder), IDS)
    np.testing.assert_allclose(plain_logits(converted(folder), IDS), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", DECODERS)
def test_a_silent_config_has_transformers_defaults(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    transformers().AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "spelled")
    assert "hidden_size" in json.loads((tmp_path / "spelled" / "config.json").read_text())
    assert read_config(tmp_path) == read_config(tmp_path / "spelled")


def test_a_multimodal_gemma_ties_by_its_outer_config_and_caps_no_logits(tmp_path, converted):
    folder = write_checkpoint(tmp_path / "model", "gemma3_text", final_logit_softcapping=2.0)
    text = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": vision}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    save_file({f"language_model.{name}": tensors[name] for name in tensors}, folder / "model.safetensors")
    expected = torch_logits(torch_model(folder), IDS)
    np.testing.assert_allclose(plain_logits(converted(folder), IDS), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"type": "yarn", "factor": 4.0, ORIGINAL: 16}, 64),
        ({"type": "linear", "factor": 3.0}, 48),
        (LONGROPE | {"factor": 4.0}, 64),
    ],
)
def test_scaled_rope_runs_beyond_max_position_embeddings(rope, context, tmp_path):
    folder = write_checkpoint(tmp_path / "model", max_position_embeddings=16, rope_scaling=rope)
    reference = torch_model(folder)
    with edgeattn.load(folder, backend="cpu", weights="float32", kv="float32", prefill_size=10) as model:
        assert model.context_length == context
        for ids in (IDS[:, :16], IDS[:, 1:]):
            logits = model.conversation().feed(ids[0].tolist())
            np.testing.assert_allclose(logits, torch_logits(reference, ids)[0, -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("fields", "context"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 50}}, 200),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.5}}, 250),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0, ORIGINAL: 10}}, 100),
        ({"rope_scaling": {"type": "yarn", "factor": "4"}}, 100),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 100),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 32.0, ORIGINAL: 10}}, 100),
        ({"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}, 100),
        ({"model_type": "gemma3_text", "rope_parameters": {FULL: {"rope_type": "yarn", "factor": 2}}}, 200),
    ],
)
def test_the_context_is_what_rope_is_scaled_to(fields, context):
    assert context_length([{}, {"max_position_embeddings": 100} | fields]) == context


def warnings_for(folder, caplog, family, fields):
    (folder / "config.json").write_text(json.dumps({"model_type": family} | fields))
    read_config(folder)
    return caplog.messages


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("llama", {"scale_emb": 12}, "scale_emb"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama", {"rope_scaling": LONGROPE | {"long_mscale": 1.2}}, "long_mscale"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        (
            "qwen3",
            {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4.0}},
            "rope_parameters.rope_theta",
        ),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("lfm2", {"theta": 500.0}, "theta"),
        ("gemma2", {"sliding_window_pattern": 3}, "sliding_window_pattern"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"layer_types": [FULL] * 2, "rope_scaling": {"type": "linear", "factor": 8}}, "type"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
    ],
)
def test_a_field_that_is_not_applied_is_named(family, fields, named, tmp_path, caplog):
    [message] = warnings_for(tmp_path, caplog, family, fields if family == "gemma3" else TINY | fields)
    assert f"'{named}' = " in message


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": 1}}),
        ("llama", {"_name_or_path": "a", "torch_dtype": "bfloat16", "unsloth_fixed": True, "other": None}),
        ("qwen2", {"sliding_window": 32_768, "max_window_layers": 21, "use_mrope": False}),
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 4096}),
        ("gemma3_text", {"_sliding_window_pattern": 6, "cache_implementation": "hybrid"}),
        ("qwen3_5_text", {"output_gate_type": "swish", "attn_output_gate": True, "output_past": True}),
        ("lfm2", {"theta": 1_000_000.0, "conv_use_xavier_init": True}),
    ],
)
def test_the_spare_fields_of_published_configs_cause_no_warning(family, fields, tmp_path, caplog):
    assert not warnings_for(tmp_path, caplog, family, fields)


@pytest.mark.parametrize("family", [name for name in model_types() if "moe" not in name])
def test_all_that_transformers_writes_causes_no_warning(family, tmp_path, caplog):
    fields = transformers().AutoConfig.for_model(family).to_dict()
    assert not warnings_for(tmp_path, caplog, family, fields)
