"""`edgeattn models` shows what the cache folder holds, and removes only that."""

import gc
import json
import shutil

import pytest

import edgeattn
import edgeattn_models
from chatmodels import write_chat_model
from commands import assert_mistake, edgeattn_here, edgeattn_process
from embedders import write_embedder


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """Two models, one of them where the hub would put it, and a cache folder with three conversions."""
    root = tmp_path_factory.mktemp("housekeeping")
    write_chat_model(root / "hub/models--acme--tiny/snapshots/0123abcd")
    write_embedder(root / "my embedder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEATTN_CACHE", str(root / "cache"))
        for weights in ("int8", "float32"):
            edgeattn.load(root / "hub/models--acme--tiny/snapshots/0123abcd", weights=weights).close()
        edgeattn.load_embedder(root / "my embedder").close()
    return root


@pytest.fixture
def cache(filled, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEATTN_CACHE", str(shutil.copytree(filled / "cache", tmp_path / "cache")))
    return tmp_path / "cache/models"


def listed(*arguments):
    return json.loads(edgeattn_here("models", "--json", *arguments).stdout)


def kinds():
    return sorted(each["weights"] for each in listed())


def test_the_list_has_each_conversion_with_its_size_and_place(cache, filled):
    found = listed()
    assert [(each["model"], each["weights"]) for each in found] == [
        (str(filled / "my embedder"), "float16"),
        ("acme/tiny", "float32"),
        ("acme/tiny", "int8"),
    ]
    assert sum(each["nbytes"] for each in found) == sum(
        x.stat().st_size for x in cache.rglob("*") if x.is_file()
    )
    assert {folder for each in found for folder in each["folders"]} == set(map(str, cache.iterdir()))
    text = edgeattn_here("models").stdout
    assert all(word in text for word in ("acme/tiny", "float16", "KiB", str(cache)))


def test_an_absent_cache_folder_is_an_empty_list(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEATTN_CACHE", str(tmp_path / "none"))
    assert listed() == listed("--remove", "--all") == []


def test_a_model_is_removed_by_its_hub_name_its_path_or_its_folder(cache, filled, monkeypatch):
    before = sorted(filled.rglob("*"))
    assert len(listed("--remove", "https://huggingface.co/acme/tiny", "--weights", "int8")) == 1
    assert kinds() == ["float16", "float32"]
    monkeypatch.chdir(filled)
    assert "removed" in edgeattn_here("models", "--remove", "my embedder/").stdout
    assert kinds() == ["float32"]
    listed("--remove", next(cache.iterdir()).name)
    assert not any(cache.iterdir())
    assert sorted(filled.rglob("*")) == before


def test_a_mistake_removes_nothing(cache, filled):
    assert_mistake(edgeattn_here("models", "--remove", "acme/tiny", "acme/other"), "acme/other")
    assert_mistake(edgeattn_here("models", "--remove", filled), "no conversion")
    assert_mistake(edgeattn_here("models", "--remove"), "--all")
    assert_mistake(edgeattn_here("models", "--remove", "--all", "acme/tiny"), "--all")
    assert len(listed()) == 3


def test_the_users_own_files_stay_even_in_the_cache_folder(cache, filled):
    own = [cache / "notes/a.txt", cache / f"mine-{'0' * 32}/model.onnx"]
    own.append(next(cache.glob("int8-fused-*")) / "chat.saved")
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (cache / f"int4-{'1' * 32}").symlink_to(target := next((filled / "cache/models").iterdir()))
    result = edgeattn_here("models", "--remove", "--all")
    assert (result.returncode, "chat.saved" in result.stderr, kinds()) == (1, True, ["int8"])
    assert all(path.exists() for path in (*own, target / "hashes.json"))


def test_a_folder_of_the_first_release_can_be_removed(cache):
    (old := cache / f"tiny-int4-{'a' * 12}-{'b' * 12}").mkdir()
    (old / "model.onnx").write_bytes(b"graph")
    (old / "sizes.json").write_text('{"model.onnx": 5}')
    assert [each["weights"] for each in listed("--remove", old)] == ["int4"]
    assert not old.exists()


def test_a_model_that_another_process_uses_stays(cache, filled):
    with edgeattn.load_embedder(filled / "my embedder"):
        model = edgeattn.load(filled / "hub/models--acme--tiny/snapshots/0123abcd")
        result = edgeattn_process("models", "--remove", "--all")
    assert (result.returncode, result.stderr.count("is in use"), kinds()) == (1, 2, ["float16", "int8"])
    model.close()
    del model
    gc.collect()
    assert len(listed("--remove", "--all")) == 2


def test_a_moved_model_is_listed_at_its_new_place_and_not_converted_again(
    cache, filled, tmp_path, monkeypatch
):
    moved = shutil.copytree(filled / "my embedder", tmp_path / "moved")
    monkeypatch.setattr(edgeattn_models, "convert", lambda *_, **__: pytest.fail("converted again"))
    edgeattn.load_embedder(moved).close()
    assert [each["model"] for each in listed()] == [str(moved), "acme/tiny", "acme/tiny"]
