"""prepared-N.zip holds a folder of format N, a conversation that was saved with it, and onnxruntime's logits.

Every later release must open each. `PYTHONPATH=tests python THIS_FILE` writes the present version's, which
must not be done again once that version is released.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import edgeattn
import edgeattn_models
import gpus
from chatmodels import write_chat_model
from commands import edgeattn_here
from decoding import plain_logits
from edgeattn.text.prepared import VERSION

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
        assert answer.stats.prefilled_tokens < answer.stats.prompt_tokens / 2


def test_a_new_file_or_field_comes_with_a_new_version(tmp_path):
    """An older release would call the folder damaged, in place of asking for an update."""

    def outline(folder):
        return {name: keys(json.loads((folder / "model" / name).read_bytes())) for name in OWN_JSON}

    assert outline(write_sample(tmp_path / "new")) == outline(unpacked(VERSION, tmp_path / "old"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as sample:
        shutil.make_archive(str(archive(VERSION).with_suffix("")), "zip", write_sample(Path(sample)))
