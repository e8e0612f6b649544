"""Which edits of a model keep a saved conversation's keys, which its tokens, and which only its messages."""

import json
import shutil

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import edgeattn
import edgeattn_models
from chatmodels import say, write_chat_model, write_text_files
from edgeattn import graph
from edgeattn.cache import archive
from edgeattn_models.loading import onnx_digest, preparing
from edgeattn_models.loading.find import find
from editing import LARGE, edit
from support import export


@pytest.fixture(scope="module")
def saved(folder, tmp_path_factory):
    """A file, with its conversation's tokens and messages."""
    path = tmp_path_factory.mktemp("saved") / "chat"
    with edgeattn.load(folder, weights="float32", kv="float32", threads=1) as model:
        conversation = model.conversation(system="Be brief.")
        say(conversation, "One " * 30)
        say(conversation, "Two")
        conversation.save(path)
        return path, conversation.tokens, conversation.messages


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def kept_its_keys(conversation):
    answer = conversation.send("Three", max_tokens=1)
    list(answer)
    conversation.undo()
    return answer.stats.prefilled_tokens < 40


def reshard(folder):
    tensors = load_file(folder / "model.safetensors")
    shards = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        some = {name: each for name, each in tensors.items() if shards[name] == shard}
        save_file(some, folder / shard, metadata={"saved": "again"})
    edit(folder / "model.safetensors.index.json", weight_map=shards)
    (folder / "model.safetensors").unlink()


def reorder(folder):
    for path in (folder / "config.json", folder / "tokenizer.json"):
        path.write_text(json.dumps(dict(reversed(json.loads(path.read_text()).items())), indent=1))


def add_a_token(folder):
    definition = json.loads((folder / "tokenizer.json").read_text())
    pad = definition["added_tokens"][0] | {"id": len(definition["model"]["vocab"]), "content": "<pad>"}
    edit(folder / "tokenizer.json", added_tokens=[*definition["added_tokens"], pad])


def swap_two_tokens(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"O": model["vocab"]["Q"], "Q": model["vocab"]["O"]}
    edit(folder / "tokenizer.json", model=model)


def tune_one_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.weight"][7, 7] += 0.5
    save_file(tensors, folder / "model.safetensors")


HARMLESS = {
    "version": lambda folder: edit(folder / "config.json", transformers_version="9", _name_or_path="x"),
    "a default": lambda folder: edit(folder / "config.json", hidden_act="silu", mlp_bias=False),
    "sampling": lambda folder: edit(folder / "generation_config.json", do_sample=True, temperature=0.6),
    "tokenizer": lambda folder: edit(folder / "tokenizer_config.json", model_max_length=99),
    "order": reorder,
    "shards": reshard,
    "padding": add_a_token,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_an_edit_that_changes_no_computation_keeps_the_keys(load, copy, saved, name):
    HARMLESS[name](copy)
    assert kept_its_keys(load(copy).resume(saved[0]))


def test_an_onnx_model_is_known_by_its_graph_and_weights_alone(load, tmp_path):
    folder = shutil.copytree(export("genai-llama-fp32"), tmp_path / "a", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    conversation = load(folder, weights=None).conversation()
    conversation.feed(range(10, 90))
    conversation.save(tmp_path / "chat")
    edit(folder / "config.json", transformers_version="9")
    model = load(folder, weights=None)
    assert model.resume(tmp_path / "chat").tokens == conversation.tokens and model.cache_nbytes
    content = (folder / "model.onnx.data").read_bytes()
    (folder / "model.onnx.data").unlink()
    (folder / "model.onnx.data").write_bytes(content[:-4] + b"\0\0\1\0")
    with pytest.raises(ValueError, match="other weights"):
        load(folder, weights=None).resume(tmp_path / "chat")


def annotate(model):
    model.doc_string = model.graph.doc_string = model.graph.input[0].doc_string = "a note"
    model.producer_name, model.producer_version, model.model_version, model.graph.name = "me", "2", 7, "mine"
    model.metadata_props.add(key="licence", value="MIT")
    for each in (*model.graph.node, *model.graph.initializer):
        each.doc_string = "another"


def rename(model):
    graph = model.graph
    ports = {"", *(each.name for each in (*graph.input, *graph.output))}
    for node in graph.node:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [name if name in ports else name[::-1] for name in names]
    for each in (*graph.initializer, *graph.value_info):
        each.name = each.name if each.name in ports else each.name[::-1]


def shuffle(model):
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3), "unused"))
    for each in (model.graph.initializer, model.opset_import, *(node.attribute for node in model.graph.node)):
        each.reverse()


def set_epsilon(model):
    next(each for node in model.graph.node for each in node.attribute if each.name == "epsilon").f = 0.5


def swap_gate_and_up(model):
    gate, up = (
        next(t for t in model.graph.initializer if f"0.mlp.{name}" in t.name) for name in ("gate", "up")
    )
    gate.name, up.name = up.name, gate.name


@pytest.fixture
def edited_export(load, tmp_path):
    """Gives the export after a change. The original saved tmp_path / "chat"."""
    original = export("genai-llama-fp32")
    conversation = load(original, weights=None).conversation()
    conversation.feed(range(10, 90))
    conversation.save(tmp_path / "chat")

    def run(change, **storage):
        (folder := tmp_path / "edited").mkdir()
        model = onnx.load(original / "model.onnx")
        change(model)
        onnx.save(model, folder / "model.onnx", **storage)
        return folder

    return run


@pytest.mark.parametrize(
    ("change", "storage"),
    [
        (annotate, {}),
        (rename, {"location": "other", "size_threshold": 999}),
        (shuffle, {"all_tensors_to_one_file": False}),
    ],
)
def test_an_onnx_edit_that_changes_no_computation_keeps_the_keys(
    load, edited_export, tmp_path, change, storage
):
    model = load(edited_export(change, save_as_external_data=bool(storage), **storage), weights=None)
    assert len(model.resume(tmp_path / "chat")) == 80 and model.cache_nbytes


@pytest.mark.parametrize("change", [set_epsilon, swap_gate_and_up])
def test_another_attribute_or_wiring_is_another_model(load, edited_export, tmp_path, change):
    with pytest.raises(ValueError, match="another model"):
        load(edited_export(change), weights=None).resume(tmp_path / "chat")


def test_an_onnx_model_is_hashed_once_and_its_prepared_folder_agrees(
    load, edited_export, tmp_path, monkeypatch
):
    folder = edited_export(annotate)
    load(folder, weights=None)
    monkeypatch.delattr(onnx_digest, "of_onnx")
    preparing.write(find(folder, None, progress=False), tmp_path / "prepared", None)
    model = load(tmp_path / "prepared", weights=None)
    assert len(model.resume(tmp_path / "chat")) == 80 and model.cache_nbytes


def test_other_settings_rebuild_the_keys_from_the_tokens(load, plain, copy, saved):
    path, tokens, _ = saved
    edit(copy / "config.json", rope_theta=50.0)
    expected = plain([*tokens, 5], copy)[-1]
    assert np.abs(expected - plain([*tokens, 5])[-1]).max() > 0.1
    np.testing.assert_allclose(load(copy).resume(path).feed([5]), expected, atol=1e-3)


@pytest.mark.parametrize("part", [edgeattn_models, graph], ids=["converter", "fuser"])
def test_a_later_release_rebuilds_the_keys_from_the_tokens(load, copy, saved, monkeypatch, part):
    monkeypatch.setattr(part, "VERSION", part.VERSION + 1)
    conversation = load(copy).resume(saved[0])
    assert conversation.tokens == saved[1] and not kept_its_keys(conversation)


@pytest.mark.parametrize(("change", "words"), [(tune_one_weight, "weights"), (swap_two_tokens, "vocabulary")])
def test_another_model_is_refused_with_the_way_out(load, copy, saved, change, words):
    change(copy)
    with pytest.raises(ValueError, match=f"another model, with .*{words}.*any_model"):
        load(copy).resume(saved[0])


def test_every_weight_of_a_large_model_counts(load, tmp_path):
    folder = write_chat_model(tmp_path / "model", **LARGE)
    load(folder).conversation().save(tmp_path / "chat")
    tune_one_weight(folder)
    with pytest.raises(ValueError, match="other weights"):
        load(folder).resume(tmp_path / "chat")


def test_another_model_goes_on_from_the_messages_when_asked(load, saved, tmp_path):
    path, _, messages = saved
    other = write_chat_model(tmp_path / "other", "qwen3", vocab_size=400)
    model = load(write_text_files(other, "byte fallback", "built from parts"))
    conversation = model.resume(path, any_model=True)
    assert conversation.messages == messages
    expected = model.generate([*messages, {"role": "user", "content": "Three"}], max_tokens=12)
    assert say(conversation, "Three") == "".join(expected)
    for length in (5, 3, 1):
        conversation.undo()
        assert conversation.messages == messages[:length]
    assert conversation.tokens == []


def test_another_model_goes_on_from_fed_tokens_when_asked_if_it_has_them(load, plain, folder, tmp_path):
    other, path = write_chat_model(tmp_path / "other", vocab_size=400), tmp_path / "chat"
    conversation = load(other).conversation()
    conversation.feed([10, 11, 12])
    conversation.feed([13])
    conversation.save(path)
    with pytest.raises(ValueError, match="any_model to go on from its tokens"):
        load().resume(path)
    resumed = load().resume(path, any_model=True)
    resumed.undo()
    np.testing.assert_allclose(resumed.feed([5]), plain([10, 11, 12, 5])[-1], atol=1e-3)
    conversation.feed([399])
    conversation.save(path)
    with pytest.raises(ValueError, match=r"other weights: resume it with the one that saved it$"):
        load().resume(path, any_model=True)


def test_asking_for_any_model_costs_the_same_model_nothing(load, saved):
    assert kept_its_keys(load().resume(saved[0], any_model=True))


def test_a_conversation_is_saved_as_the_model_that_was_loaded(load, copy, tmp_path):
    conversation = load(copy).conversation()
    say(conversation, "One " * 30)
    shutil.rmtree(copy)
    write_chat_model(copy, seed=1)
    conversation.save(tmp_path / "chat")
    assert kept_its_keys(load().resume(tmp_path / "chat"))
    with pytest.raises(ValueError, match="another model"):
        load(copy).resume(tmp_path / "chat")


def test_a_file_that_is_replaced_while_it_is_resumed_is_read_as_it_was(load, plain, tmp_path, monkeypatch):
    model = load()
    for name, first in (("chat", 10), ("newer", 100)):
        conversation = model.conversation()
        conversation.feed(range(first, first + 50))
        conversation.save(tmp_path / name)
        conversation.close()
    read_array = archive.Saved.array

    def replacing(*arguments):
        if (tmp_path / "newer").exists():
            (tmp_path / "newer").replace(tmp_path / "chat")
        return read_array(*arguments)

    monkeypatch.setattr(archive.Saved, "array", replacing)
    logits = model.resume(tmp_path / "chat").feed([5])
    np.testing.assert_allclose(logits, plain([*range(10, 60), 5])[-1], atol=1e-3)
