"""What users stored with the first release opens whole: caches, prepared folders and conversations."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import edgeattn
from chatmodels import write_text_files
from editing import edit
from support import ROOT, missing

MODELS = ["gemma3_text", "genai-llama-tied-int4", "llama", "optimum-gpt2", "qwen3"]
# Of the logits' norm. The int8 models quantize activations, which moves them by 2.5% between processors.
MOST_ERROR = {"float32": 1e-4, "float16": 2e-3, "int8": 0.06}


def stored(name):
    path = ROOT.parent / "shared" / "release-1" / name
    if not path.exists():
        missing("the first release's files are not in ../shared/release-1")
    return path


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("kv", ["float32", "float16", "int8"])
def test_a_cache_holds_the_keys_and_values_that_it_was_saved_with(kv, backend):
    shape = {"layers": 2, "kv_heads": 2, "head_dim": 24, "rope": 10000.0, "windows": [None, 40]}
    with edgeattn.CacheManager(**shape, kv=kv, backend=backend) as manager:
        cache = manager.load(stored(f"cache-{kv}.npz"))
        with np.load(stored(f"cache-{kv}-read.npz")) as expected:
            for layer in range(2):
                for name, found in zip(("keys", "values"), cache.read(layer), strict=True):
                    np.testing.assert_allclose(found, expected[f"{name}{layer}"], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("form", ["original", "prepared"])
@pytest.mark.parametrize("name", MODELS)
def test_a_conversation_goes_on_with_either_form_of_its_model(name, form):
    expected = json.loads((stored(name) / "expected.json").read_text())
    options = {"weights": expected["weights"], "kv": expected["kv"], "backend": "cpu", "threads": 1}
    with edgeattn.load(stored(name) / form, **options) as model:
        conversation = model.resume(stored(name) / "chat.edgeattn")
        assert (conversation.messages, conversation.tokens) == (expected["messages"], expected["tokens"])
        wanted = np.array(expected["logits_after_token_9"])
        error = np.linalg.norm(conversation.feed([9]) - wanted) / np.linalg.norm(wanted)
        assert error < MOST_ERROR[expected["kv"]]
        while conversation.tokens:
            conversation.undo()
        assert conversation.messages == expected["messages"][:1]


@pytest.mark.native
@pytest.mark.parametrize("name", ["gemma3_text", "genai-llama-tied-int4", "llama"])
def test_onnxruntime_runs_the_functions_of_an_old_graph_for_a_backend_that_only_attends(name):
    """Its matmuls are calls of Linear functions. A Llama's layers, with their attention, are in a Chain."""
    expected = json.loads((stored(name) / "expected.json").read_text())
    graph = (stored(name) / "prepared" / "fused.onnx").read_bytes()
    assert (b"Linear" in graph, b"Chain" in graph) == (True, "llama" in name)
    with edgeattn.load(stored(name) / "prepared", kv=expected["kv"], backend="reference") as model:
        logits = model.resume(stored(name) / "chat.edgeattn").feed([9])
    wanted = np.array(expected["logits_after_token_9"])
    assert np.linalg.norm(logits - wanted) / np.linalg.norm(wanted) < MOST_ERROR["int8"]


def writable(name, tmp_path):
    folder = shutil.copytree(stored(name) / "original", tmp_path / name, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_an_edit_of_the_config_locks_no_conversation_out(name, tmp_path, caplog):
    expected = json.loads((stored(name) / "expected.json").read_text())
    edit((folder := writable(name, tmp_path)) / "config.json", transformers_version="9.0")
    with edgeattn.load(folder, backend="cpu", threads=1) as model:
        assert model.resume(stored(name) / "chat.edgeattn").tokens == expected["tokens"]
    assert "goes on from its tokens" in caplog.text


@pytest.mark.parametrize("other", ["weights", "layers", "vocabulary"])
def test_another_model_takes_a_conversation_s_messages_only_when_asked(other, tmp_path):
    folder = writable("llama", tmp_path)
    if other == "vocabulary":
        write_text_files(folder, "unigram")
    elif other == "layers":
        edit(folder / "config.json", num_hidden_layers=1)
    else:
        tensors = load_file(folder / "model.safetensors")
        save_file({name: each[::-1].copy() for name, each in tensors.items()}, folder / "model.safetensors")
    with edgeattn.load(folder, backend="cpu", threads=1) as model:
        with pytest.raises(ValueError, match=f"another model, with .*{other}.*any_model"):
            model.resume(stored("llama") / "chat.edgeattn")
        messages = model.resume(stored("llama") / "chat.edgeattn", any_model=True).messages
    assert messages == json.loads((stored("llama") / "expected.json").read_text())["messages"]


def test_a_conversation_moves_between_an_old_prepared_folder_and_its_original(tmp_path):
    path = stored("llama") / "chat.edgeattn"
    expected = json.loads((stored("llama") / "expected.json").read_text())
    for form in ("prepared", "original", "prepared"):
        with edgeattn.load(stored("llama") / form, backend="cpu", threads=1) as model:
            conversation = model.resume(path)
            assert conversation.tokens == expected["tokens"]
            conversation.save(path := tmp_path / "chat")
