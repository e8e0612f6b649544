"""What users stored with the first release opens whole: caches, prepared folders and conversations."""

import json

import numpy as np
import pytest

import edgeattn
from support import ROOT, missing

MODELS = ["gemma3_text", "genai-llama-tied-int4", "llama", "optimum-gpt2", "qwen3"]
# Of the logits' norm. The int8 models round their activations, which moves them by 2.5% between processors.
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
