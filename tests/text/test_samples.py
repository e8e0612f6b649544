"""Each family's sample, on each backend, against the logits that come with it."""

import numpy as np
import pytest

import edgeattn
import support

SAMPLES = support.ROOT.parent / "shared" / "families"
NAMES = [
    "gemma4",
    "genai-lfm2",
    "genai-qwen3_5",
    "granite",
    "lfm2",
    "ministral3",
    "phi3",
    "qwen3_5",
    "smollm3",
]
QUICK = {"cpu": NAMES, "reference": ["gemma4", "genai-qwen3_5"], "vulkan": ["qwen3_5"], "opencl": []}


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        pytest.param(backend, name, marks=() if name in quick else pytest.mark.slow)
        for backend, quick in QUICK.items()
        for name in NAMES
    ],
)
def test_every_way_to_a_token_gives_the_reference_logits(backend, name, tmp_path):
    if not (folder := SAMPLES / name).is_dir():
        support.missing("the samples of each family are not in ../shared/families")
    with np.load(folder / "reference.npz") as file:
        ids, right = file["input_ids"][0].tolist(), file["logits"].reshape(file["input_ids"].size, -1)

    def check(logits, rows):
        np.testing.assert_allclose(logits, right[rows], atol=1e-3, rtol=0)

    def load(backend):
        weights = "float32" if (folder / "model.safetensors").exists() else None
        return edgeattn.load(folder, backend=support.need_backend(backend), weights=weights, kv="float32")

    with load(backend) as model, load("cpu") as other:
        assert model.report.whole_model == (backend != "reference")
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
        check(
            decoder.forward([(cache, ids[:end]) for cache, end in zip(caches, ends, strict=True)]), ends - 1
        )
        check(decoder.forward([(cache, [ids[len(cache)]]) for cache in caches]), ends)

        # To the CPU and back.
        chat.save(tmp_path / "chat")
        for resuming, new in ((other, slice(100, 120)), (model, slice(120, len(ids)))):
            chat = resuming.resume(tmp_path / "chat")
            check(chat.feed(ids[new], all_logits=True), new)
            assert chat._sequence.computed == new.stop - new.start
            chat.save(tmp_path / "chat")
