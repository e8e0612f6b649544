import errno
import os
import subprocess
import sys

import numpy as np
import pytest

import edgeattn
import edgeattn_models
from chatmodels import write_chat_model
from edgeattn.plugin import HostAllocator
from editing import flip_a_bit


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEATTN_CACHE", str(tmp_path / "the cäche"))
    return tmp_path / "the cäche" / "models"


def logits(model):
    return model.conversation().feed([5, 6, 7])


def test_a_second_start_imports_nothing_that_converts(load, folder, cache):
    load()
    script = (
        f"import sys, edgeattn; model = edgeattn.load({str(folder)!r}, weights='float32');"
        "list(model.generate('a', max_tokens=2));"
        "sys.exit(' '.join({'onnx', 'onnx_ir', 'safetensors', 'huggingface_hub'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_onnxruntime_stores_no_telemetry_unasked(folder, tmp_path):
    home = tmp_path / "home"
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "EDGEATTN_CACHE": str(tmp_path / "cache")}
    script = f"import edgeattn; edgeattn.load({str(folder)!r}, backend='cpu').conversation().feed([5])"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert not list(home.rglob("*"))


def test_a_changed_checkpoint_replaces_its_converted_form(load, plain, tmp_path, cache):
    load(write_chat_model(tmp_path / "model"))
    model = load(write_chat_model(tmp_path / "model", seed=1))
    np.testing.assert_allclose(logits(model), plain([5, 6, 7], tmp_path / "model")[-1], atol=1e-3)
    assert len(list(cache.iterdir())) == 2


def test_a_cached_file_that_was_cut_altered_or_removed_is_made_again(load, cache):
    with load() as model:
        expected = logits(model)
    for damage in (lambda path: os.truncate(path, 10), os.unlink, flip_a_bit):
        for path in sorted(cache.glob("*/*.*")):
            damage(path)
            with load() as model:
                np.testing.assert_array_equal(logits(model), expected)


def test_a_full_disk_leaves_nothing(load, cache, monkeypatch):
    def fill(source, target, **options):
        (target / "model.onnx.data").write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(edgeattn_models, "convert", fill)
    with pytest.raises(edgeattn.Error, match=r"No space left.*EDGEATTN_CACHE"):
        load()
    assert not list(cache.iterdir())


def test_a_cache_folder_that_cannot_be_written_is_named(load, cache):
    cache.parent.touch()
    with pytest.raises(edgeattn.Error, match=r"the cäche.*EDGEATTN_CACHE"):
        load()


def test_a_disk_that_fills_while_converting_names_the_cache_folder(load, cache):
    def fill(label, done, total):
        if done > total / 2:
            raise OSError(errno.ENOSPC, "No space left")

    with pytest.raises(edgeattn.Error, match=r"models \(No space left\).*EDGEATTN_CACHE"):
        load(progress=fill)
    assert not list(cache.iterdir())


def test_what_a_killed_conversion_left_is_removed_and_a_live_one_is_not(load, folder, cache):
    script = f"import edgeattn; edgeattn.load({str(folder)!r}, progress=lambda *_: input('\\n'))"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        load()
        assert len(list(cache.glob(".*"))) == 1
        child.kill()
    load(weights="int8")
    assert not list(cache.glob(".*"))


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "nowhere"},
        {"kv": "int3"},
        {"weights": "int3"},
        {"threads": 0},
        {"budget": "lots"},
        {"on_full": "drop"},
        {"prefill_size": 0},
        {"allocator": 3},
        {"allocator": HostAllocator},
        {"progress": True},
        {"progress": False},
    ],
)
def test_a_wrong_option_is_refused_before_the_model_is_looked_for(options):
    with pytest.raises(edgeattn.Error, match=next(iter(options))):
        edgeattn.load("./absent", **options)


def test_an_onnx_model_keeps_its_weights(load, folder, tmp_path):
    graph = edgeattn_models.convert(folder, tmp_path, weights="float32")
    np.testing.assert_allclose(logits(load(graph, weights=None)), logits(load()), atol=1e-5)
    with pytest.raises(ValueError, match="keeps its own weights"):
        load(graph, weights="float16")
