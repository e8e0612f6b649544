"""The newer families as whole programs, on each backend, by every way that there is to a token's logits."""

import functools
import subprocess
import sys

import numpy as np
import pytest

import phone
import support
from chatmodels import write_chat_model
from checkpoints import NEWER
from commands import edgeattn_here
from decoding import plain_logits
from edgeattn_models import convert

SHARED = support.ROOT.parent / "shared" / "families"
SAMPLES = ["gemma4", "granite", "lfm2", "ministral3", "phi3", "qwen3_5", "smollm3"]
EXPORTS = ["genai-lfm2", "genai-qwen3_5"]
MODELS = [*NEWER, *(f"sample-{name}" for name in SAMPLES + EXPORTS)]
UNUSUAL = ["qwen3_5_text", "lfm2", "gemma4_text"]
BACKENDS = ["cpu", "vulkan", "opencl"]

_ON_PHONE = """
import sys, numpy, edgeattn

model = edgeattn.load(sys.argv[1], backend=sys.argv[2], kv="float16")
assert model.report.whole_model, model.report
chat, ids = model.conversation(), numpy.load(sys.argv[3])
numpy.save(sys.argv[3], [*chat.feed(ids[:-1], all_logits=True), chat.feed(ids[-1:])])
"""


def grid(quick):
    return [
        pytest.param(backend, name, marks=() if name in quick.get(backend, ()) else pytest.mark.slow)
        for backend in BACKENDS
        for name in MODELS
    ]


@pytest.fixture(scope="module")
def reference(tmp_path_factory, plain):
    """A folder, 150 token ids and their logits: those that come with a sample, or plain onnxruntime's."""

    @functools.cache
    def find(name):
        if name in NEWER:
            sizes = {"vocab_size_per_layer_input": 512} if name == "gemma4_text" else {}
            folder = write_chat_model(tmp_path_factory.mktemp(name), name, **sizes)
            ids = np.random.default_rng(0).integers(8, 250, 150).tolist()
            return folder, ids, plain(ids, folder)
        if not (folder := SHARED / name.removeprefix("sample-")).is_dir():
            support.missing("the samples of each family are not in ../shared/families")
        with np.load(folder / "reference.npz") as file:
            return folder, file["input_ids"][0].tolist(), file["logits"].reshape(file["input_ids"].size, -1)

    return find


@pytest.mark.parametrize(("backend", "name"), grid({"cpu": [*NEWER, *(f"sample-{x}" for x in EXPORTS)]}))
def test_every_way_to_a_token_gives_the_reference_logits(reference, load, backend, name, tmp_path):
    folder, ids, right = reference(name)
    weights = "float32" if (folder / "model.safetensors").exists() else None
    model, other = (load(folder, backend=support.need_backend(x), weights=weights) for x in (backend, "cpu"))

    def check(logits, rows):
        np.testing.assert_allclose(logits, right[rows], atol=1e-3, rtol=0)

    assert model.report.whole_model, model.report.obstacle
    chat = model.conversation()
    check(chat.feed(ids[:70], all_logits=True), slice(70))
    for at in range(70, 73):
        check(chat.feed([ids[at]]), at)

    chat.feed(ids[:70])
    chat.undo()
    check(chat.feed(ids[73:100]), 99)

    reusing = model.conversation()
    check(reusing.feed(ids[:90]), 89)
    assert reusing._sequence.computed <= 90 - 73

    decoder = model._scheduler.failover.decoder
    caches, ends = [decoder.manager.new() for _ in range(3)], np.array([1, 66, 20])
    check(decoder.forward([(cache, ids[:end]) for cache, end in zip(caches, ends, strict=True)]), ends - 1)
    check(decoder.forward([(cache, [ids[len(cache)]]) for cache in caches]), ends)

    # To the CPU and back.
    chat.save(tmp_path / "chat")
    for resuming, new in ((other, slice(100, 120)), (model, slice(120, len(ids)))):
        chat = resuming.resume(tmp_path / "chat")
        check(chat.feed(ids[new], all_logits=True), new)
        assert chat._sequence.computed == new.stop - new.start
        chat.save(tmp_path / "chat")


@pytest.mark.parametrize("weights", [pytest.param("int8", marks=pytest.mark.slow), "int4"])
@pytest.mark.parametrize(("backend", "name"), grid({"cpu": UNUSUAL}))
def test_a_prepared_folder_runs_with_a_phones_packages(reference, backend, name, weights, tmp_path):
    """Random weights take rounding badly, so the yardstick is what it costs them in plain onnxruntime."""
    folder, ids, right = reference(name)
    prepared, exchanged = tmp_path / "prepared", tmp_path / "array.npy"
    result = edgeattn_here("prepare", folder, "--weights", weights, "-o", prepared)
    assert result.returncode == 0, result.stderr
    np.save(exchanged, ids)
    subprocess.run(
        [sys.executable, "-c", _ON_PHONE, prepared, support.need_backend(backend), exchanged],
        env=phone.environment(tmp_path / "lacking", but=["pyopencl"]),
        check=True,
    )
    checkpoint, _, unrounded = reference(name.replace("genai-", ""))
    rounded = plain_logits(convert(checkpoint, tmp_path, weights=weights), np.array([ids]))[0]
    assert np.linalg.norm(np.load(exchanged) - right) < 1.5 * np.linalg.norm(rounded - unrounded)
