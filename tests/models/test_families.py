"""The newer families give transformers' logits, in plain onnxruntime and at any size."""

import json
import random

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import support
from checkpoints import NEWER, write_checkpoint
from decoding import plain_logits, torch_logits, torch_model, transformers
from edgeattn_models.config import read_config

IDS = np.random.default_rng(0).integers(3, 256, (1, 48))
SLICES = [5, 1, 1, 20, 2, 1, 18]
FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL = "original_max_position_embeddings"
SAMPLES = support.ROOT.parent / "shared" / "families"


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "gemma4", "smollm3", "phi3", "ministral3", "granite"])
def test_a_sample_gives_its_reference_logits(name, converted, caplog):
    if not SAMPLES.is_dir():
        support.missing("the samples of each family are not in ../shared/families")
    reference = np.load(SAMPLES / name / "reference.npz")
    logits = plain_logits(converted(SAMPLES / name), reference["input_ids"], [30, 1, 1, 1, 100, 17])
    np.testing.assert_allclose(logits, reference["logits"], atol=1e-3, rtol=0)
    assert not caplog.messages


def some(rng, **choices):
    """About half of the fields, each with one of its values."""
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.5}


def qwen3_5_text(rng, layers):
    kinds = [FULL, *rng.choices([FULL, "linear_attention"], [1, 3], k=layers - 1)]
    return some(
        rng,
        attention_bias=[True],
        full_attention_interval=[1, 3],
        head_dim=[16, 24, 64],
        layer_types=[rng.sample(kinds, layers)],
        linear_conv_kernel_dim=[2, 5],
        linear_key_head_dim=[8, 20],
        linear_num_key_heads=[1, 2],
        linear_num_value_heads=[2, 6],
        linear_value_head_dim=[12, 32],
        partial_rotary_factor=[0.5, 1.0],
        rms_norm_eps=[0.05],
        rope_parameters=[{"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128, "rope_theta": 100.0}],
    )


def lfm2(rng, layers):
    attending = rng.sample(range(layers), rng.randint(1, layers))
    return {"full_attn_idxs": attending} | some(
        rng,
        block_auto_adjust_ff_dim=[False],
        block_ff_dim=[100],
        block_ffn_dim_multiplier=[1.3],
        block_multiple_of=[1, 24],
        conv_L_cache=[2, 4],
        conv_bias=[True],
        hidden_size=[48, 96],
        layer_types=[[FULL if index in attending else "conv" for index in range(layers)]],
        norm_eps=[0.05],
        rope_theta=[300.0],
        tie_embedding=[True, False],
    )


def gemma4_text(rng, layers):
    kinds = [*rng.sample([FULL, SLIDING], 2), *rng.choices([FULL, SLIDING], k=layers - 2)]
    turning = {"rope_type": "proportional", "rope_theta": 80.0, "partial_rotary_factor": rng.choice([0.5, 1])}
    return {"layer_types": kinds, "num_kv_shared_layers": rng.randint(0, layers - 2)} | some(
        rng,
        attention_bias=[True],
        attention_k_eq_v=[True],
        final_logit_softcapping=[None],
        global_head_dim=[16, 24, 64],
        head_dim=[8, 32],
        hidden_activation=["gelu", "silu"],
        hidden_size_per_layer_input=[0, 12, 32],
        num_global_key_value_heads=[1, 4],
        rms_norm_eps=[0.05],
        rope_parameters=[{FULL: turning, SLIDING: {"rope_type": "default", "rope_theta": 500.0}}],
        use_double_wide_mlp=[False],
        vocab_size_per_layer_input=[300],
    )


def smollm3(rng, layers):
    return some(
        rng,
        attention_bias=[True],
        mlp_bias=[True],
        no_rope_layer_interval=[1, 3],
        no_rope_layers=[rng.choices([0, 1], k=layers)],
        rope_scaling=[{"rope_type": "yarn", "factor": 2.0, ORIGINAL: 256}],
        sliding_window=[7],
        use_sliding_window=[True],
    )


def phi3(rng, layers):
    hidden, share = rng.choice([64, 96, 128]), rng.choice([0.5, 0.75, 1.0])
    pairs = int(hidden // 4 * share) // 2
    rope = {key: [rng.uniform(1, 6) for _ in range(pairs)] for key in ("short_factor", "long_factor")}
    scaled = {"rope_scaling": rope | {"type": rng.choice(["longrope", "su", "yarn"])}}
    fixed = {"hidden_size": hidden, "partial_rotary_factor": share, ORIGINAL: rng.choice([4, 64])}
    return fixed | rng.choice([{}, scaled, scaled]) | some(rng, sliding_window=[7, 4096])


def ministral3(rng, layers):
    rope = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, ORIGINAL: rng.choice([5, 16, 128])}
    rope |= {"llama_4_scaling_beta": rng.choice([0.0, 0.1, 0.4])} | some(
        rng, mscale=[1.0], mscale_all_dim=[1.0]
    )
    return {"rope_parameters": rope} | some(rng, head_dim=[8, 32], sliding_window=[7])


def granite(rng, layers):
    return some(rng, attention_bias=[True], mlp_bias=[True], residual_multiplier=[1.0], logits_scaling=[0.5])


def granitemoehybrid(rng, layers):
    return {"layer_types": ["attention"] * layers} | some(
        rng, attention_bias=[True], position_embedding_type=["nope"], shared_intermediate_size=[40]
    )


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 200))]
)
def test_a_random_config_matches_as_published_and_as_transformers_saves_it(seed, tmp_path, converted):
    family, rng = list(NEWER)[seed % len(NEWER)], random.Random(seed)
    settings = {"num_hidden_layers": rng.randint(3, 5), "num_key_value_heads": rng.choice([1, 2, 4])}
    settings |= some(rng, tie_word_embeddings=[True, False])
    settings |= globals()[family](rng, settings["num_hidden_layers"])
    published = write_checkpoint(tmp_path / "published", family, **settings)
    model = torch_model(published)
    model.save_pretrained(tmp_path / "saved")
    expected = torch_logits(model, IDS)
    for folder in (published, tmp_path / "saved"):
        np.testing.assert_allclose(plain_logits(converted(folder), IDS, SLICES), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma4_text", "ministral3"])
def test_a_batch_matches(family, tmp_path, converted):
    folder, ids = write_checkpoint(tmp_path / "model", family), IDS.reshape(2, 24)
    expected = torch_logits(torch_model(folder), ids)
    np.testing.assert_allclose(plain_logits(converted(folder), ids, [23, 1]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("outer", "family"),
    [("gemma4", "gemma4_text"), ("lfm2_vl", "lfm2"), ("mistral3", "ministral3"), ("qwen3_5", "qwen3_5_text")],
)
def test_a_multimodal_config_describes_its_text_decoder(outer, family, tmp_path, caplog):
    folder = write_checkpoint(tmp_path / "model", family, tie_word_embeddings=True)
    text = json.loads((folder / "config.json").read_text())
    whole = transformers().AutoConfig.for_model(outer, text_config=text, tie_word_embeddings=True)
    whole.save_pretrained(tmp_path / "whole")
    assert read_config(tmp_path / "whole") == read_config(folder)
    assert not caplog.messages


@pytest.mark.parametrize("block", [None, [48, 24]])
def test_fp8_weights_are_widened_by_their_scales(block, tmp_path, converted):
    narrow, wide = (write_checkpoint(tmp_path / name, "ministral3") for name in ("narrow", "wide"))
    rng, widened = np.random.default_rng(0), load_file(wide / "model.safetensors")
    stored = dict(widened)
    for name in [name for name in widened if name.endswith("_proj.weight")]:
        rows, columns = widened[name].shape
        scales = rng.uniform(0.01, 0.02, (-(-rows // 48), -(-columns // 24)) if block else ()).astype("f4")
        spread = np.kron(scales, np.ones(block, "f4"))[:rows, :columns] if block else scales
        stored[name] = (widened[name] / spread).astype(ml_dtypes.float8_e4m3fn)
        stored[f"{name}_scale_inv"], widened[name] = scales, stored[name].astype("f4") * spread
    save_file(stored, narrow / "model.safetensors")
    save_file(widened, wide / "model.safetensors")
    config = json.loads((narrow / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    (narrow / "config.json").write_text(json.dumps(config))
    np.testing.assert_array_equal(plain_logits(converted(narrow), IDS), plain_logits(converted(wide), IDS))
