"""On the CPU, a token's logits are the same bits however they were computed."""

import functools
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import edgeattn
from chatmodels import write_chat_model
from commands import edgeattn_here
from support import export

pytestmark = pytest.mark.native

LENGTH = 330  # beyond a page, a block of keys and a slice
TOKENS = np.random.default_rng(0).integers(3, 250, LENGTH).tolist()
MODELS = {
    "llama-int4": ("llama", "int4"),
    "qwen3-int8": ("qwen3", "int8"),
    "gemma2-float16": ("gemma2", "float16"),
    "gemma3-float32": ("gemma3_text", "float32"),
    "optimum-llama-q4": None,
    "optimum-gpt2": None,
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def folder(name):
        return (
            write_chat_model(tmp_path_factory.mktemp(name), MODELS[name][0]) if MODELS[name] else export(name)
        )

    @functools.cache
    def load(name, kv, threads):
        weights = MODELS[name] and MODELS[name][1]
        return edgeattn.load(folder(name), backend="cpu", weights=weights, kv=kv, threads=threads)

    return load


@pytest.mark.parametrize("kv", ["int8", "float16", "float32"])
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=4)
@given(
    cuts=st.lists(st.integers(1, LENGTH - 8), min_size=3, max_size=3, unique=True), threads=st.integers(1, 5)
)
def test_slices_threads_reuse_files_and_batches_change_no_bit(
    load, tmp_path_factory, name, kv, cuts, threads
):
    alone, model = load(name, kv, 1), load(name, kv, threads)
    alone.trim()
    whole = alone.conversation().feed(TOKENS, all_logits=True)
    first, second, third = sorted(cuts)

    chat = model.conversation()
    assert model.report.whole_model
    np.testing.assert_array_equal(chat.feed(TOKENS[:first]), whole[first - 1])
    np.testing.assert_array_equal(chat.feed(TOKENS[first:second], all_logits=True), whole[first:second])
    chat.save(path := tmp_path_factory.mktemp("chat") / "saved")
    np.testing.assert_array_equal(model.conversation().feed(TOKENS[:third]), whole[third - 1])  # reused
    chat = model.resume(path)
    for at in range(second, second + 5):
        np.testing.assert_array_equal(chat.feed([TOKENS[at]]), whole[at])

    decoder = model._scheduler.failover.decoder
    caches, ends = [decoder.manager.new() for _ in cuts], np.array(cuts)
    batch = decoder.forward([(cache, TOKENS[:end]) for cache, end in zip(caches, cuts, strict=True)])
    np.testing.assert_array_equal(batch, whole[ends - 1])
    batch = decoder.forward([(cache, [TOKENS[end]]) for cache, end in zip(caches, cuts, strict=True)])
    np.testing.assert_array_equal(batch, whole[ends])


def test_a_seed_gives_one_answer_cold_cached_and_in_a_batch(load):
    model, options = load("llama-int4", "int8", 2), {"seed": 3, "temperature": 1.0, "max_tokens": 40}
    prompts = ["Tell me about a lighthouse keeper's morning.", "Name a harbour town."]
    model.trim()
    cold, cached = ("".join(model.generate(prompts[0], **options)) for _ in range(2))
    assert cold == cached == model.generate_batch(prompts, **options)[0]


def test_overwriting_a_loaded_models_files_changes_nothing(tmp_path):
    source, folder = write_chat_model(tmp_path / "source"), tmp_path / "prepared"
    assert edgeattn_here("prepare", source, "-o", folder).returncode == 0
    expected = edgeattn.load(shutil.copytree(folder, tmp_path / "copy")).conversation().feed(TOKENS)
    model = edgeattn.load(folder, backend="cpu")
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        path.write_bytes(b"")
    np.testing.assert_array_equal(model.conversation().feed(TOKENS), expected)
