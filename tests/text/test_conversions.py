"""The cache folder never serves another model's conversion, and never works twice for the same model."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgeattn
import edgeattn_models
from chatmodels import write_chat_model
from edgeattn import graph, snapshot
from edgeattn.decode import failover
from edgeattn_models.loading import digests
from editing import LARGE, flip_a_bit, overwrite
from support import export

TOKENS = [5, 6, 7]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEATTN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two large checkpoints of one size."""
    return [write_chat_model(tmp_path_factory.mktemp("version"), seed=seed, **LARGE) for seed in (0, 1)]


@pytest.fixture
def model(versions, tmp_path):
    return shutil.copytree(versions[0], tmp_path / "model")


def logits(model):
    return model.conversation().feed(TOKENS)


def become(model, version):
    overwrite(model / "model.safetensors", 0, (version / "model.safetensors").read_bytes())


def forbid_work(monkeypatch):
    for owner, name in ((edgeattn_models, "convert"), (graph, "fuse_decoder"), (digests, "of_tensors")):
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"{name} ran again"))


def test_other_weights_of_the_same_size_and_date_are_converted_again(load, plain, model, versions, cache):
    load(model)
    become(model, versions[1])
    np.testing.assert_allclose(logits(load(model)), plain(TOKENS, versions[1])[-1], atol=1e-3)
    assert len(list(cache.iterdir())) == 2


def test_a_moved_model_is_neither_hashed_nor_converted_again(load, model, tmp_path, monkeypatch):
    expected = logits(load(model))
    forbid_work(monkeypatch)
    hashed, of_file = [], digests.of_file
    monkeypatch.setattr(digests, "of_file", lambda path: hashed.append(path.stat().st_size) or of_file(path))
    np.testing.assert_array_equal(logits(load(model.rename(tmp_path / "moved"))), expected)
    assert sum(hashed) < 2**20


@pytest.mark.parametrize("name", ["optimum-llama", "genai-llama-int4"], ids=["inside", "external"])
def test_a_copy_of_an_export_is_not_fused_again_and_runs_its_own_weights(load, name, tmp_path, monkeypatch):
    first = shutil.copytree(export(name), tmp_path / "first", copy_function=shutil.copyfile)
    with load(first, weights=None) as model:
        expected = logits(model)
    for path in first.glob("model.onnx*"):
        path.write_bytes(bytes(path.stat().st_size))
    forbid_work(monkeypatch)
    np.testing.assert_array_equal(logits(load(export(name), weights=None)), expected)


def test_a_conversion_stays_while_a_copy_still_leads_to_it(load, model, versions, monkeypatch):
    load(versions[0])
    load(model)
    become(model, versions[1])
    load(model)
    forbid_work(monkeypatch)
    load(versions[0])


def test_the_conversion_of_a_deleted_model_goes_after_a_month_and_nothing_else_does(load, model, cache):
    load(model)
    shutil.rmtree(model)
    (cache / "my-own-model").mkdir()
    load(weights="int8")
    assert len(list(cache.glob("float32-*"))) == 2
    for path in cache.rglob("*"):
        os.utime(path, (time.time() - 40 * 24 * 3600,) * 2)
    load(weights="int4")
    assert sorted(path.name.partition("-")[0] for path in cache.iterdir()) == ["int4"] * 2 + ["int8"] * 2 + [
        "my"
    ]


def test_loads_at_once_share_one_conversion_and_mend_it_together(load, plain, model, versions, cache):
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            for loaded in pool.map(load, [model] * 3):
                np.testing.assert_allclose(logits(loaded), plain(TOKENS, versions[0])[-1], atol=1e-3)
        assert len(list(cache.iterdir())) == 2
        flip_a_bit(next(cache.glob("*/model.onnx.data")))


@pytest.mark.parametrize("stage", ["Hashing the model", "Converting the model"])
def test_a_model_that_changes_on_the_way_in_is_refused_and_leaves_no_trace(
    load, plain, model, versions, stage
):
    changes = [versions[0], versions[1]]  # there and back again

    def progress(label, done, total):
        if label == stage and changes:
            become(model, changes.pop())

    with pytest.raises(ValueError, match="changed while it was being read"):
        load(model, progress=progress)
    np.testing.assert_allclose(logits(load(model)), plain(TOKENS, versions[0])[-1], atol=1e-3)


def test_weights_that_change_while_the_backend_opens_them_are_refused(load, cache, monkeypatch):
    decoder = failover.Decoder

    def late(*arguments, **options):
        flip_a_bit(next(cache.glob("*/model.onnx.data")))
        return decoder(*arguments, **options)

    monkeypatch.setattr(failover, "Decoder", late)
    with pytest.raises(ValueError, match=r"model\.onnx\.data changed while"):
        load()


def test_weights_are_opened_again_only_if_they_are_the_same(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"one")
    known = digests.KnownFiles(snapshot.Snapshot([path]), {path: digests.of_file(path)})
    path.unlink()
    path.write_bytes(b"one")
    with known.unchanged():
        pass
    for change in (flip_a_bit, os.unlink):
        change(path)
        with pytest.raises(edgeattn.Error, match="since the model was loaded"), known.unchanged():
            pass


@pytest.mark.parametrize("tick", [10**7, 2 * 10**9], ids=["a jiffy", "FAT"])
def test_a_write_in_the_tick_of_the_last_one_is_seen(tmp_path, monkeypatch, tick):
    start = 1_700_000_000 * 10**9 + (tick < 10**9) * tick
    now, written = [start + 1], [start]
    monkeypatch.setattr(time, "time_ns", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.insert(0, now[0] + round(seconds * 1e9)))
    monkeypatch.setattr(snapshot, "_stamp", lambda path, **_: snapshot.Stamp(1, 1, 9, 0, written[0]))
    taken = snapshot.Snapshot([tmp_path])
    written[0] = now[0] // tick * tick
    with pytest.raises(ValueError, match="changed"):
        taken.require_unchanged()


def test_a_link_that_is_pointed_away_and_back_is_seen(versions, tmp_path):
    (link := tmp_path / "current").symlink_to(versions[0])
    taken = snapshot.Snapshot([link / "model.safetensors"])
    for version in reversed(versions):
        link.unlink()
        link.symlink_to(version)
    with pytest.raises(ValueError, match="current changed"):
        taken.require_unchanged()


@pytest.mark.parametrize("cut", [3, 100, -1])
def test_a_checkpoint_that_is_cut_short_is_named(load, model, cut):
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:cut])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        load(model)
