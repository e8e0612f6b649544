"""prepared-N.zip holds a folder of format N, a conversation that was saved with it, and onnxruntime's logits.

Every later release must open each. `PYTHONPATH=tests python THIS_FILE` writes the present version's, which
must not be done again once that version is released.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import edgeattn
import edgeattn_models
import gpus
from chatmodels import write_chat_model
from checkpoints import write_checkpoint
from commands import assert_mistake, edgeattn_here
from decoding import plain_logits
from edgeattn_models.loading.prepared import VERSION, _has_hole
from editing import LARGE, edit, overwrite

TOKENS = [5, 60, 7, 200, 9]
OWN_JSON = ("edgeattn.json", "manifest.json", "program.json")


def archive(version):
    return Path(__file__).with_name(f"prepared-{version}.zip")


def unpacked(version, folder):
    shutil.unpack_archive(archive(version), folder)
    return folder


def write_sample(folder):
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        }
        original = write_chat_model(Path(scratch, "tiny"), "qwen2", num_hidden_layers=1, **sizes)
        assert edgeattn_here("prepare", original, "-o", folder / "model").returncode == 0
        graph = edgeattn_models.convert(original, Path(scratch), weights="int8")
        np.save(folder / "logits.npy", plain_logits(graph, np.array([TOKENS]))[0, -1])
        with edgeattn.load(original, backend="cpu") as model:
            conversation = model.conversation(system="Be brief.")
            list(conversation.send("Why?", max_tokens=3))
            conversation.save(folder / "chat")
    return folder


def keys(value):
    """Those of all the objects in some JSON."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return set(value if isinstance(value, dict) else ()).union(*map(keys, inner))


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_folder_and_a_conversation_of_each_version_open(version, backend, tmp_path):
    if backend != "cpu":
        gpus.need(backend)
    expected = np.load(unpacked(version, tmp_path) / "logits.npy")
    with edgeattn.load(tmp_path / "model", backend=backend) as model:
        assert model.report.on_device == (backend != "cpu")
        np.testing.assert_allclose(
            model.conversation().feed(TOKENS), expected, atol=0.03 * np.abs(expected).max()
        )
        conversation = model.resume(tmp_path / "chat")
        assert [each["content"] for each in conversation.messages[:2]] == ["Be brief.", "Why?"]
        answer = conversation.send("So?", max_tokens=1)
        list(answer)
        has_keys = answer.stats.prefilled_tokens < answer.stats.prompt_tokens / 2
        assert has_keys == (version > 1)  # a sampled hash cannot vouch for keys


def in_format_1(original, folder, weights):
    """Its index is all that a later format has changed about the weights."""
    assert edgeattn_here("prepare", original, "-o", folder, "--weights", weights).returncode == 0
    files = json.loads((folder / "edgeattn.json").read_bytes())["files"]
    for name, entry in files.items():
        content = (folder / name).read_bytes()
        pages = [content[at : at + 4096] for at in range(0, len(content), max(len(content) // 256, 4096))]
        entry["hash"] = hashlib.sha256(b"".join([str(len(content)).encode(), *pages])).hexdigest()
    edit(folder / "edgeattn.json", version=1, model="0" * 64, files=files)
    return folder / "weights" / "model.onnx.data"


def test_format_1_sees_a_change_between_its_samples_once_it_has_been_loaded(tmp_path):
    data = in_format_1(write_chat_model(tmp_path / "original", **LARGE), tmp_path / "model", "float32")
    edgeattn.load(tmp_path / "model", backend="cpu").close()
    overwrite(data, 5000, b"damage")
    assert_mistake(edgeattn_here("run", tmp_path / "model", "a"), str(data), "has changed")


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_format_1_tells_a_hole_in_its_weights_from_weights_that_are_zero(tmp_path, weights):
    original = write_checkpoint(tmp_path / "original", "llama", vocab_size=10_000)
    tensors = load_file(original / "model.safetensors")
    data = in_format_1(original, tmp_path / "damaged", weights)
    overwrite(data, 100_001, bytes(2**16))
    assert _has_hole(data)  # a file this small is sampled too densely for `load` to get so far
    tensors["model.embed_tokens.weight"][100:] = 0
    save_file(tensors, original / "model.safetensors")
    assert bytes(2**16) in in_format_1(original, tmp_path / "sound", weights).read_bytes()
    edgeattn.load(tmp_path / "sound", backend="cpu").close()


def test_a_new_file_or_field_comes_with_a_new_version(tmp_path):
    """An older release would call the folder damaged, in place of asking for an update."""

    def outline(folder):
        return {name: keys(json.loads((folder / "model" / name).read_bytes())) for name in OWN_JSON}

    assert outline(write_sample(tmp_path / "new")) == outline(unpacked(VERSION, tmp_path / "old"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as sample:
        shutil.make_archive(str(archive(VERSION).with_suffix("")), "zip", write_sample(Path(sample)))
