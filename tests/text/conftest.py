import tempfile
from pathlib import Path

import numpy as np
import pytest

import edgeattn
from chatmodels import write_chat_model
from decoding import plain_logits
from edgeattn_models import convert


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def load(folder):
    """`edgeattn.load` in the exact mode, of the tiny model unless another is named."""
    models = []

    def run(path=folder, **options):
        models.append(
            edgeattn.load(path, **({"weights": "float32", "kv": "float32", "threads": 1} | options))
        )
        return models[-1]

    yield run
    for model in models:
        model.close()


@pytest.fixture(scope="session")
def plain(folder, tmp_path_factory):
    """The logits (tokens, vocab) that plain onnxruntime gives, with no cache."""
    graphs = {}

    def run(tokens, path=folder):
        if path not in graphs:
            target = Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))
            graphs[path] = convert(path, target, weights="float32")
        return plain_logits(graphs[path], np.array([tokens], np.int64))[0]

    return run
