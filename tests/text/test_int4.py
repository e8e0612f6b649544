"""Whole models over an int4 cache."""

import numpy as np
import pytest

import edgeattn
from chatmodels import write_chat_model
from edgeattn.plugin.registry import registry

pytestmark = pytest.mark.native

TOKENS = np.random.default_rng(0).integers(8, 250, 3000).tolist()


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


def error(logits, right):
    return np.linalg.norm(logits - right) / np.linalg.norm(right)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_logits_stay_near_onnxruntime_s_in_less_memory(load, plain, long_folder, backend):
    models = [load(long_folder, backend=backend, kv=kv) for kv in ("int8", "int4")]
    chats = [model.conversation() for model in models]
    right = plain(TOKENS[:1500], long_folder)[-1]
    with_int8, with_int4 = (error(chat.feed(TOKENS[:1500]), right) for chat in chats)
    assert with_int8 < with_int4 < 0.1
    assert models[1].cache_nbytes < 0.75 * models[0].cache_nbytes


def test_a_resumed_conversation_goes_on_bit_for_bit(load, long_folder, tmp_path):
    chat = load(long_folder, backend="cpu", kv="int4").conversation()
    chat.feed(TOKENS[:700])
    chat.save(tmp_path / "chat")
    resumed = load(long_folder, backend="cpu", kv="int4").resume(tmp_path / "chat")
    np.testing.assert_array_equal(resumed.feed(TOKENS[700:800]), chat.feed(TOKENS[700:800]))


def test_a_budget_holds_more_tokens_before_it_slides(load, long_folder):
    budget, room = 250_000, {}
    for kv in ("int8", "int4"):
        model = load(long_folder, backend="cpu", kv=kv, budget=budget, on_full="slide")
        room[kv], chat = model._scheduler.capacity.tokens, model.conversation()
        chat.feed(TOKENS[: room[kv] - 100])
        for token in TOKENS[room[kv] - 100 : room[kv]]:
            chat.feed([token])
        assert len(chat._sequence.cached_tokens) == room[kv]
        assert np.isfinite(chat.feed(TOKENS[:200])).all() and model.cache_nbytes <= budget
    assert room["int4"] > 1.6 * room["int8"]


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_undo_goes_back_to_a_snapshot_whose_pages_have_not_aged_since(load, tmp_path, family):
    folder = write_chat_model(tmp_path, family, max_position_embeddings=4096)
    chat = load(folder, backend="cpu", kv="int4").conversation()
    chat.feed(TOKENS[:300])
    first = chat.feed(TOKENS[300:700])
    chat.undo()
    np.testing.assert_array_equal(chat.feed(TOKENS[300:700]), first)


def test_a_backend_without_4_bit_pages_declines(load, monkeypatch):
    monkeypatch.setattr(type(registry().backends["cpu"]), "ages_pages", False)
    with pytest.raises(edgeattn.Unsupported, match=r"cpu declines.*no 4-bit pages.*use int8"):
        load(backend="cpu", kv="int4")
