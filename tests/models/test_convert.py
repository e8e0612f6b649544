"""The files that conversion writes, and the checkpoints that it refuses."""

import errno
import json
import tracemalloc

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from checkpoints import FAMILIES, NEWER, write_checkpoint
from decoding import plain_logits
from edgeattn.errors import BadInput, Error, Unsupported
from edgeattn_models import WEIGHTS, convert
from edgeattn_models.builder import ModelBuilder
from edgeattn_models.checkpoint import Checkpoint
from edgeattn_models.config import read_config

IDS = np.random.default_rng(0).integers(3, 256, (1, 24))
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model")


@pytest.fixture
def refused(tmp_path):
    """Conversion fails with one line, and leaves nothing behind."""

    def check(folder, error, words, weights="int8", progress=None):
        target = tmp_path / "target"
        target.mkdir()
        with pytest.raises(error, match=words) as caught:
            convert(folder, target, weights=weights, progress=progress)
        assert "\n" not in str(caught.value)
        assert not list(target.iterdir())

    return check


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: v for name, v in tensors.items() if v is not None}, folder / "model.safetensors")


def data(graph):
    return graph.with_name("model.onnx.data").read_bytes()


@pytest.mark.parametrize(("weights", "limit"), [("float16", 0.004), ("int8", 0.03), ("int4", 0.25)])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES | NEWER),
        (
            "llama",
            {"hidden_size": 72, "intermediate_size": 100, "vocab_size": 259, "tie_word_embeddings": True},
        ),
    ],
)
def test_narrow_weights_stay_near_float32(family, settings, weights, limit, tmp_path, converted):
    folder = write_checkpoint(tmp_path / "model", family, **settings)
    # One token a sequence: with more, these models' sharp softmax amplifies any rounding.
    exact, quantized = (
        plain_logits(converted(folder, kind), IDS.reshape(-1, 1)) for kind in ("float32", weights)
    )
    limit *= 2.5 if family in ("lfm2", "qwen3_5_text") else 1  # they multiply three projections together
    assert 0 < np.linalg.norm(quantized - exact) / np.linalg.norm(exact) < limit


@pytest.mark.parametrize("family", FAMILIES | NEWER)
def test_balancing_columns_changes_the_weights_and_not_the_logits(family, tmp_path, converted):
    folder = write_checkpoint(tmp_path / "model", family, mlp_bias=True)
    tensors = load_file(folder / "model.safetensors")
    uneven = np.linspace(0, 2, 64, dtype=np.float32)
    edit_tensors(folder, {name: x * uneven for name, x in tensors.items() if x.shape[1:] == (64,)})
    model, plain = ModelBuilder(Checkpoint(folder), "float32", balances=True), converted(folder)
    read_config(folder).build(model)
    balanced = model.save(tmp_path / "model.onnx", None)
    assert data(balanced) != data(plain)
    np.testing.assert_allclose(plain_logits(balanced, IDS), plain_logits(plain, IDS), atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_on_a_cache_equals_one_pass(family, tmp_path, converted):
    graph = converted(write_checkpoint(tmp_path / "model", family))
    np.testing.assert_allclose(
        plain_logits(graph, IDS, [3, 1, 9, 1, 10]), plain_logits(graph, IDS), atol=1e-4
    )


@pytest.mark.parametrize("weights", WEIGHTS)
def test_tied_embeddings_are_stored_once_and_every_large_tensor_starts_a_page(weights, tmp_path, converted):
    tied, apart = (
        converted(write_checkpoint(tmp_path / f"{tie}", vocab_size=50_000, tie_word_embeddings=tie), weights)
        for tie in (True, False)
    )
    assert len(data(tied)) < 0.6 * len(data(apart))
    tensors = onnx.load(tied, load_external_data=False).graph.initializer
    places = [{entry.key: entry.value for entry in t.external_data} for t in tensors]
    offsets = [int(place["offset"]) for place in places if int(place.get("length", 0)) >= 16_384]
    assert {offset % 16_384 for offset in offsets} == {0}


@pytest.mark.parametrize("both", [False, True])
def test_a_tied_pair_may_be_stored_under_the_heads_name_or_both(both, tmp_path, converted):
    folder = write_checkpoint(tmp_path / "model", tie_word_embeddings=True)
    expected, name = data(converted(folder)), "model.embed_tokens.weight"
    values = load_file(folder / "model.safetensors")[name]
    edit_tensors(folder, {"lm_head.weight": values, name: values.copy() if both else None})
    assert data(converted(folder)) == expected


def test_shards_give_the_same_bytes_as_one_file(tmp_path, converted):
    whole, sharded = (write_checkpoint(tmp_path / f"{n} é", dtype="bfloat16", shards=n) for n in (1, 4))
    assert data(converted(whole, "int4")) == data(converted(sharded, "int4"))


def test_a_large_tensor_is_never_whole_in_memory(tmp_path, converted):
    folder = write_checkpoint(tmp_path / "model", "qwen2", vocab_size=100_000, dtype="bfloat16")
    converted(write_checkpoint(tmp_path / "small"))  # imports
    tracemalloc.start()
    graph = converted(folder, "int8")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 64 * 4 / 2
    ids = np.array([[0, 50_000, 99_999]])
    np.testing.assert_allclose(plain_logits(graph, ids), plain_logits(converted(folder), ids), atol=0.5)


def test_progress_rises_to_its_total(model, tmp_path):
    calls = []
    convert(model, tmp_path, weights="int4", progress=lambda done, total: calls.append((done, total)))
    assert len(calls) > 10
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] == calls[0][1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_config_saved_by_any_editor_is_read(encoding, model, converted):
    expected, path = data(converted(model)), model / "config.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert data(converted(model)) == expected


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"model_type": "gpt2"}, Unsupported, "'gpt2'.*llama.*export"),
        ({"model_type": None}, BadInput, "no model_type"),
        ({"model_type": ["llama"]}, Unsupported, "architecture"),
        ({"rope_scaling": {"rope_type": "mrope"}}, Unsupported, "mrope"),
        (
            {"rope_scaling": {"rope_type": "longrope", "short_factor": [1]}},
            BadInput,
            "short_factor.*8 positive",
        ),
        ({"rope_scaling": {"rope_type": "linear", "factor": 1e6}}, BadInput, "lower its factor"),
        ({"rope_parameters": {"full_attention": {}}}, BadInput, "rope_parameters.*one set"),
        ({"is_causal": False}, Unsupported, "is_causal"),
        ({"use_bidirectional_attention": True}, Unsupported, "use_bidirectional_attention"),
        ({"per_layer_config": {"1": {"sliding_window": 4}}}, Unsupported, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, Unsupported, "transformers_weights"),
        ({"model_type": "gemma3", "text_config": {"is_causal": False}}, Unsupported, "is_causal"),
        ({"model_type": "gemma2", "sliding_window": None}, BadInput, "sliding_window = None"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, BadInput, "use_sliding_window"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, BadInput, "layer_types"),
        ({"rope_scaling": {"rope_type": "llama3"}}, BadInput, "no low_freq_factor"),
        ({"rope_scaling": "linear"}, BadInput, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, Unsupported, "part of each head"),
        ({"hidden_act": "relu2"}, Unsupported, "relu2"),
        ({"quantization_config": {"quant_method": "awq"}}, Unsupported, "already quantized"),
        ({"hidden_size": "64"}, BadInput, "hidden_size = '64'"),
        ({"num_attention_heads": 0}, BadInput, "num_attention_heads = 0"),
        ({"num_key_value_heads": 3}, BadInput, "4 heads over 3"),
        ({"tie_word_embeddings": "false"}, BadInput, "true or false"),
        ({"intermediate_size": 96}, BadInput, r"\[128, 64\].*\[96, 64\]"),
        ({"num_hidden_layers": 3}, BadInput, "no tensor layers.2"),
        ({"num_hidden_layers": 10**9}, BadInput, "num_hidden_layers"),
        ({"max_position_embeddings": 10**9}, BadInput, "max_position_embeddings"),
        ({"model_type": "gemma3_text", "layer_types": ["full_attention"]}, BadInput, "layer_types"),
    ],
)
def test_a_wrong_config_is_refused(changes, error, words, model, refused):
    edit_config(model, **changes)
    refused(model, error, words)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bert"}, "'bert', which does not generate text.*InferenceSession"),
        ({"model_type": "vit", "architectures": ["ViTModel"]}, "does not generate text"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "'t5', an encoder with a decoder"),
        ({"model_type": "whisper", "decoder_layers": 4}, "'whisper', an encoder with a decoder"),
        ({"model_type": "mamba2"}, "Mamba layers.*transformers"),
        ({"model_type": "dbrx", "ffn_config": {"moe_num_experts": 16}}, "moe_num_experts.*dense"),
        ({"model_type": "rwkv7"}, "RWKV layers.*transformers"),
        ({"model_type": "falcon_h1", "mamba_d_state": 256}, "'falcon_h1', with Mamba layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba"]}, "layer_types, with Mamba layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"]}, "num_local_experts.*dense"),
        (
            {"model_type": "qwen3_5_moe", "text_config": {"num_experts": 256}},
            "qwen3_5_moe.*num_experts.*dense",
        ),
        ({"model_type": "gemma4", "text_config": {"enable_moe_block": True}}, "enable_moe_block.*dense"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "an encoder"),
    ],
)
def test_a_model_that_an_export_would_not_help_is_not_told_to_export(config, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(Unsupported, match=words) as caught:
        read_config(tmp_path)
    assert "name that file" not in str(caught.value)


def test_an_unknown_multimodal_model_is_told_to_export_its_text_decoder(tmp_path):
    config = {"model_type": "qwen3_vl", "text_config": {"model_type": "qwen3_vl_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(Unsupported, match=r"'qwen3_vl'.*text decoder alone.*input_ids"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("tensor", "weights", "error", "words"),
    [
        (None, "int8", BadInput, "no tensor layers.1.mlp.up_proj.weight"),
        (np.ones((128, 64), np.int8), "int8", Unsupported, "is I8"),
        (np.full((128, 64), np.nan, np.float32), "int4", BadInput, "NaN"),
        (np.full((128, 64), 1e6, np.float32), "float16", Unsupported, "too large for float16"),
    ],
)
def test_a_wrong_tensor_is_refused(tensor, weights, error, words, model, refused):
    edit_tensors(model, {UP: tensor})
    refused(model, error, words, weights)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(name, keep, model, refused):
    (model / name).write_bytes((model / name).read_bytes()[:keep])
    refused(model, BadInput, f"{name}.*download it again")


def test_a_missing_shard_is_named(tmp_path, refused):
    folder = write_checkpoint(tmp_path / "model", shards=3)
    (folder / "model-00002-of-00003.safetensors").unlink()
    refused(folder, BadInput, "00002-of-00003.safetensors is missing")


def test_an_unknown_weight_type_is_refused(model, refused):
    refused(model, BadInput, "'int3'.*int8, int4", weights="int3")


@pytest.mark.parametrize(
    ("failure", "error", "words"),
    [
        (OSError(errno.ENOSPC, "No space left"), Error, "No space left.*make room"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_a_failure_while_writing_leaves_nothing(failure, error, words, model, refused):
    def fail(done, total):
        if done > total / 2:
            raise failure

    refused(model, error, words, progress=fail)
