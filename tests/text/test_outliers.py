"""Outlier keys leave the float model as it is, and so must leave the default cache's error as it is."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import edgeattn
import edgeattn_models
from chatmodels import write_chat_model
from commands import edgeattn_here
from edgeattn_cpu.pool import CpuPool
from support import need_backend

TOKENS = list(range(10, 130))
FAMILIES = {"llama": "proj", "qwen2": "proj", "qwen3": "norm"}


def with_outliers(folder, family):
    """Three rotary pairs of each head. Qwen2's keys also get a large offset, in their slowest pair."""
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    gain = np.ones(dim // 2, np.float32)
    gain[[0, 3, dim // 2 - 2]] = 8, 128, 32
    for name, tensor in tensors.items():
        for side, power in (("k", 1), ("q", -1)):
            if f".{side}_{FAMILIES[family]}." in name:
                tensor.T[...] *= np.resize(gain, len(tensor)) ** power
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module", params=FAMILIES)
def models(request, tmp_path_factory):
    plain = write_chat_model(tmp_path_factory.mktemp("models") / "plain", request.param)
    if request.param == "qwen2":
        tensors = load_file(plain / "model.safetensors")
        for name in (name for name in tensors if name.endswith("k_proj.bias")):
            tensors[name][-1] += 200
        save_file(tensors, plain / "model.safetensors")
    return plain, with_outliers(shutil.copytree(plain, plain.with_name("outliers")), request.param)


def logits(model, **options):
    with edgeattn.load(model, **options) as loaded:
        chat = loaded.conversation()
        return np.concatenate([chat.feed(TOKENS[:-1], all_logits=True), [chat.feed(TOKENS[-1:])]])


def off(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.fixture(scope="module")
def measure(models):
    """How far logits are from float32's, as a multiple of int8's error on the plain model."""
    exact, usual = (logits(models[0], weights="float32", kv=kv, backend="cpu") for kv in ("float32", "int8"))
    return lambda found: off(found, exact[-len(found) :]) / off(usual, exact)


@pytest.mark.parametrize(
    "backend", ["cpu", "reference", pytest.param("opencl", marks=pytest.mark.slow), "vulkan"]
)
def test_a_checkpoint(models, measure, backend):
    assert measure(logits(models[1], weights="float32", backend=need_backend(backend))) < 1.5


def test_a_native_pool_that_knows_no_smoothing(models, measure, monkeypatch):
    binding = CpuPool.binding

    def unaware(pool, layer, spec):
        return binding(pool, layer, spec.with_smoothing(None))

    monkeypatch.delattr(CpuPool, "applies_smoothing")
    monkeypatch.setattr(CpuPool, "binding", unaware)
    assert measure(logits(models[1], weights="float32", backend="cpu")) < 1.5


def test_an_onnx_file_through_load_the_session_and_verify(models, measure, tmp_path):
    path = edgeattn_models.convert(models[1], tmp_path, weights="float32")
    assert measure(logits(path)) < 1.5

    session, exact = (edgeattn.InferenceSession(path, kv=kv) for kv in ("int8", None))
    past = {
        x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), "f4") for x in exact.get_inputs() if "past" in x.name
    }

    def run(session, end, past):
        ids = np.array([TOKENS[next(iter(past.values())).shape[2] : end]])
        found, *presents = session.run(
            None, {"input_ids": ids, "attention_mask": np.ones((1, end), int), **past}
        )
        return found[0], dict(zip(past, map(np.array, presents), strict=True))

    (_, theirs), (_, ours) = run(exact, 30, past), run(session, 30, past)
    assert off(ours["past_key_values.0.key"], theirs["past_key_values.0.key"]) < 0.02
    assert measure(run(session, len(TOKENS), theirs)[0]) < 1.5

    result = edgeattn_here("verify", path, "--json")
    assert (result.returncode, json.loads(result.stdout)["kv"]) == (0, "int8")


@pytest.mark.parametrize("backend", ["cpu", "reference", "vulkan"])
def test_single_channels_of_slow_pairs_in_a_key_norm(backend, tmp_path):
    folder = write_chat_model(tmp_path / "model", "qwen3", rope_theta=1e6)

    def cache_error(backend):
        exact = logits(folder, weights="float32", kv="float32", backend="cpu")
        return off(logits(folder, weights="float32", backend=need_backend(backend)), exact)

    usual, tensors = cache_error("cpu"), load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        for side, power in (("k", 1), ("q", -1)):
            if f".{side}_norm." in name:
                tensor[-1] *= 128.0**power
    save_file(tensors, folder / "model.safetensors")
    assert cache_error(backend) < 2 * usual


def test_a_saved_conversation_resumes_in_any_cache(models, measure, tmp_path):
    for saved, resumed in (("int8", "float32"), ("float32", "int8")):
        chat = edgeattn.load(models[1], weights="float32", kv=saved).conversation()
        chat.feed(TOKENS[:70])
        chat.save(tmp_path / "chat")
        chat = edgeattn.load(models[1], weights="float32", kv=resumed).resume(tmp_path / "chat")
        assert measure(chat.feed(TOKENS[70:], all_logits=True)) < 1.5


def test_a_prepared_folder_has_its_factors(models, measure, tmp_path):
    assert edgeattn_here("prepare", models[1], "--weights", "float32", "-o", tmp_path).returncode == 0
    assert measure(logits(tmp_path)) < 1.5
