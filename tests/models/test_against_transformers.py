"""With float32 weights, a converted model gives transformers' logits."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import support
from checkpoints import FAMILIES, write_checkpoint
from decoding import plain_logits, torch_logits, torch_model

IDS = np.random.default_rng(0).integers(3, 256, (1, 48))
SLICES = [5, 1, 1, 1, 1, 1, 20, 1, 17]  # decoding and prefilling both cross a window of 8
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
CASES = {family: (family, {}) for family in FAMILIES} | {
    "llama-3-rope": ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3 | ORIGINAL}),
    "llama-linear-rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama-dynamic-rope": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama-tied-one-kv-head": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "llama-head-of-8": ("llama", {"head_dim": 8}),
    "llama-head-of-24": ("llama", {"head_dim": 24}),
    "llama-bfloat16-shards": ("llama", {"dtype": "bfloat16", "shards": 3, "rms_norm_eps": 1e-2}),
    "mistral-no-window": ("mistral", {"sliding_window": None, "head_dim": 32, "dtype": "float16"}),
    "mistral-layer-types": (
        "mistral",
        {"head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2-unused-window": ("qwen2", {"sliding_window": 8, "max_window_layers": 0}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3-head-of-6": ("qwen3", {"head_dim": 6, "attention_bias": True, "rms_norm_eps": 0.1}),
    "qwen3-yarn": ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL}),
    "gemma3-two-ropes": (
        "gemma3_text",
        {
            "rope_theta": 5e4,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 5.0,
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_matches_in_the_old_and_the_new_config_spelling(case, tmp_path, converted):
    family, settings = CASES[case]
    old = write_checkpoint(tmp_path / "old", family, **settings)
    model = torch_model(old)
    model.save_pretrained(tmp_path / "new")
    expected = torch_logits(model, IDS)
    assert expected.std() > 1
    for folder in (old, tmp_path / "new"):
        np.testing.assert_allclose(plain_logits(converted(folder), IDS, SLICES), expected, atol=1e-3, rtol=0)


def test_a_head_that_differs_from_its_tied_embedding_is_kept(tmp_path, converted):
    folder = write_checkpoint(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    expected = torch_logits(torch_model(folder), IDS)
    np.testing.assert_allclose(plain_logits(converted(folder), IDS), expected, atol=1e-3, rtol=0)


def test_a_batch_matches(tmp_path, converted):
    folder, ids = write_checkpoint(tmp_path / "model", "gemma3_text"), IDS.reshape(3, 16)
    expected = torch_logits(torch_model(folder), ids)
    np.testing.assert_allclose(plain_logits(converted(folder), ids, [15, 1]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_decoder_of_a_multimodal_gemma_matches(prefix, tmp_path, converted):
    folder = write_checkpoint(tmp_path / "model", "gemma3_text")
    expected = torch_logits(torch_model(folder), IDS)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    tensors = {
        prefix + k.removeprefix("model."): v for k, v in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {"vision_tower.norm.weight": np.ones(3, np.float32)}, folder / "model.safetensors")
    np.testing.assert_allclose(plain_logits(converted(folder), IDS), expected, atol=1e-3, rtol=0)


def test_smollm2_matches(converted):
    folder = support.smollm2()
    model = torch_model(folder)
    from transformers import AutoTokenizer

    text = (
        "The ferry left at dawn, and by noon the islands had sunk behind it. Nobody on board spoke of them."
    )
    ids = np.array([AutoTokenizer.from_pretrained(folder)(text)["input_ids"]])
    graph = converted(folder)
    logits = plain_logits(graph, ids, [ids.shape[1] - 3, 1, 1, 1])
    graph.with_name("model.onnx.data").unlink()  # half a gigabyte, and pytest keeps its folders
    np.testing.assert_allclose(logits, torch_logits(model, ids), atol=1e-3, rtol=0)
