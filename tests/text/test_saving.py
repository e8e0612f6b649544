import json
import shutil

import numpy as np
import pytest

import edgeattn
from chatmodels import write_chat_model


def say(conversation, text):
    answer = conversation.send(text, max_tokens=12)
    return "".join(answer), answer.stats.prefilled_tokens


@pytest.fixture
def saved(load, tmp_path):
    conversation = load().conversation(system="Be brief, é.")
    say(conversation, "One " * 30)
    conversation.feed([9, 10])
    say(conversation, "Two")
    conversation.save(tmp_path / "chat")
    return conversation, tmp_path / "chat"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_resumed_conversation_goes_on_and_back_as_the_original_does(load, saved, backend):
    original, path = saved
    resumed = load(backend=backend).resume(path)
    assert say(resumed, "Three") == say(original, "Three")
    for _ in range(4):
        assert (resumed.tokens, resumed.messages) == (original.tokens, original.messages)
        resumed.undo()
        original.undo()
    assert resumed.tokens == []


def test_a_copy_of_the_model_can_resume_it_and_other_weights_rebuild_the_cache(load, folder, saved, tmp_path):
    original, path = saved
    assert say(load(shutil.copytree(folder, tmp_path / "copy")).resume(path), "Three")[1] < 40
    assert say(load(weights="float16").resume(path), "Three")[1] > len(original)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_conversation_that_has_slid_resumes_without_a_prefill(load, tmp_path, family):
    folder = write_chat_model(tmp_path / "model", family, max_position_embeddings=256)
    original = load(folder, on_full="slide").conversation(system="Be brief. " * 5)
    say(original, "word " * 100)
    original.save(tmp_path / "chat")
    text, prefilled = say(load(folder, on_full="slide").resume(tmp_path / "chat"), "More")
    assert (text, prefilled) == say(original, "More")
    assert prefilled < 40


def test_an_empty_or_closed_conversation_can_be_saved(load, saved):
    original, path = saved
    load().conversation().save(path)
    assert load().resume(path).tokens == []
    original.close()
    original.save(path)
    assert say(load().resume(path), "Three") == say(original, "Three")


def test_a_budget_too_small_for_the_cache_still_resumes_the_messages(load, saved):
    original, path = saved
    resumed = load(budget="64k", backend="reference").resume(path)
    assert resumed.messages == original.messages
    with pytest.raises(edgeattn.OutOfMemory, match="budget"):
        say(resumed, "Three")
    assert say(load(budget="64k", backend="reference", on_full="slide").resume(path), "Three")[0]


def test_numpy_alone_reads_the_messages(saved):
    original, path = saved
    with np.load(path) as file:
        notes = json.loads(file["header"].tobytes())["notes"]["conversation"]
    assert notes["tokens"] == original.tokens
    assert notes["system"] == original.system
    assert [each for turn in notes["turns"] for each in turn["messages"]] == original.messages[1:]


def test_a_file_that_is_cut_or_altered_is_refused(load, saved):
    model, path, data = load(), saved[1], saved[1].read_bytes()
    middle = len(data) // 3
    flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
    for damaged in (b"", data[:middle], data[:-1], flipped, data.replace(b"Be brief", b"Be BRIEF")):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            model.resume(path)
    model.trim()
    assert model.cache_nbytes == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "update edgeattn"),
        ({"tokens": [10**30]}, "damaged"),
        ({"cached": [1]}, "damaged"),
        ({"turns": [{"messages": [], "start": 10**9, "replaced": []}]}, "damaged"),
        ({"turns": [{"messages": ["one"], "start": 0, "replaced": []}]}, "damaged"),
        ({"turns": 3}, "damaged"),
        ({"tokens": [10**6] * 1000}, "damaged"),
        ({"model": "a hash"}, "damaged"),
        ({"system": 3}, "damaged"),
        (None, "no conversation"),
    ],
)
def test_notes_that_another_program_got_wrong_are_refused(load, saved, change, words):
    path = saved[1]
    with np.load(path) as file:
        notes = json.loads(file["header"].tobytes())["notes"]["conversation"]
    with edgeattn.CacheManager(layers=2, kv_heads=2, head_dim=16, kv="float32") as manager:
        manager.load(path).save(path, notes=change and {"conversation": notes | change})
    with pytest.raises(ValueError, match=words):
        load().resume(path)
