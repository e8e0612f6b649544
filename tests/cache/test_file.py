import errno
import json
import os
import random
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import edgeattn
from filling import contents, feed, filled, manager, tokens
from support import need_backend

MODEL = {"windows": [None, 40], "rope": 10000.0}


@pytest.fixture
def saved(tmp_path):
    cache = filled(manager(**MODEL), tokens(150))
    cache.save(path := tmp_path / "a cäche")
    return cache, path


def rewrite(path, change, *, checksum=True):
    with np.load(path) as file:
        arrays = dict(file)
    header = json.loads(arrays["header"].tobytes())
    change(header, arrays)
    if checksum:
        del header["crc32"]
        header["crc32"] = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    with path.open("wb") as stream:
        np.savez(stream, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


@pytest.mark.parametrize("kv", ["int8", "int4", "float16", "float32"])
def test_a_loaded_cache_goes_on_bit_for_bit(kv, tmp_path):
    first, second = manager(kv=kv, **MODEL), manager(kv=kv, **MODEL)
    cache = filled(first, tokens(350))
    cache.save(tmp_path / "cache")
    loaded = second.load(tmp_path / "cache")
    np.testing.assert_array_equal(feed(second, loaded, tokens(50, 1)), feed(first, cache, tokens(50, 1)))


@pytest.mark.parametrize("backend", ["reference", "opencl", "vulkan"])
def test_another_backend_loads_the_same_bytes(saved, backend):
    cache, path = saved
    loaded = manager(backend=need_backend(backend), **MODEL).load(path)
    np.testing.assert_array_equal(contents(loaded), contents(cache))


def test_another_type_and_page_size_are_converted_there_and_back(saved):
    cache, path = saved
    small = manager(kv="float32", chunk=16, **MODEL)
    np.testing.assert_array_equal(contents(loaded := small.load(path)), contents(cache))
    feed(small, loaded, tokens(1))  # drops small pages, so that the window starts inside a large one
    loaded.save(path)
    np.testing.assert_allclose(contents(manager(**MODEL).load(path)), contents(loaded), atol=0.03)


@pytest.mark.parametrize(
    ("theirs", "ours", "limit"),
    [
        ({"kv": "int4"}, {"kv": "float32"}, 1e-6),
        ({"kv": "int4"}, {"kv": "int8"}, 0.02),
        ({"kv": "int4"}, {"kv": "int4", "chunk": 16}, 0.1),
        ({"kv": "int8"}, {"kv": "int4"}, 0.1),
        ({"kv": "float16", "chunk": 32}, {"kv": "int4"}, 0.1),
    ],
    ids=str,
)
def test_aged_pages_are_converted_to_and_from_other_types(theirs, ours, limit, tmp_path):
    model = {"windows": [None, 300], "rope": 10000.0}
    cache = filled(manager(**theirs, **model), tokens(700))
    cache.save(tmp_path / "cache")
    loaded = (owner := manager(**ours, **model)).load(tmp_path / "cache")
    assert np.linalg.norm(contents(loaded) - contents(cache)) < limit * np.linalg.norm(contents(cache))
    (in_int8 := manager(**model)).load(tmp_path / "cache")
    assert (owner.nbytes < 0.8 * in_int8.nbytes) == (ours["kv"] == "int4")
    assert np.isfinite(feed(owner, loaded, tokens(70, 1))).all()


def test_an_empty_cache_stays_empty(tmp_path):
    manager().new().save(tmp_path / "empty")
    assert len(manager(kv="float16").load(tmp_path / "empty")) == 0


def test_numpy_alone_reads_it(saved):
    cache, path = saved
    with np.load(path) as file:
        length, pages = json.loads(file["header"].tobytes())["tokens"], file["layer0"]
    keys = (
        pages["keys"] * pages["key_scales"][..., None]
        + pages["key_weights"][..., None] * pages["key_offset"][:, :, None]
    )
    np.testing.assert_array_equal(np.concatenate(keys, axis=1)[:, :length].swapaxes(0, 1), cache.read(0)[0])


def test_notes_are_kept_as_json_has_them(saved):
    cache, path = saved
    cache.save(path, notes={2: "b", 10: ("c", {1: None, "a": 0.5})})
    assert len(manager(**MODEL).load(path)) == len(cache)
    with np.load(path) as file:
        notes = json.loads(file["header"].tobytes())["notes"]
    assert notes == {"2": "b", "10": ["c", {"1": None, "a": 0.5}]}


@pytest.mark.parametrize("notes", [{"tokens": np.arange(3)}, {(1, 2): 3}, "text", 7])
def test_notes_that_are_not_json_leave_the_old_file(saved, notes):
    cache, path = saved
    before = path.read_bytes()
    with pytest.raises(edgeattn.Error, match="notes must be"):
        cache.save(path, notes=notes)
    assert path.read_bytes() == before


def test_tokens_that_were_cut_off_are_not_in_the_file(tmp_path):
    rows = tokens(20)
    cache = filled(manager(kv="float32"), rows)
    cache.truncate(10)
    cache.save(tmp_path / "cache")
    data = (tmp_path / "cache").read_bytes()
    assert rows[9, 0, 2, 0].tobytes() in data and rows[10, 0, 2, 0].tobytes() not in data


def test_aged_tokens_that_were_cut_off_are_not_in_the_file(tmp_path):
    cache = filled(manager(kv="int4"), tokens(400))
    cache.truncate(150)
    cache.save(tmp_path / "cache")
    with np.load(tmp_path / "cache") as file:
        for codes in (file["aged0"][name][-1] for name in ("keys", "values")):
            assert codes[:, 150 % 64 - 1].any() and not codes[:, 150 % 64 :].any()


def test_a_file_of_format_1_still_loads():
    loaded = manager(chunk=16, windows=[None, 8], rope=10000.0).load(Path(__file__).with_name("format-1.npz"))
    again = filled(
        manager(kv="float32", windows=[None, 8], rope=10000.0),
        np.sin(np.arange(26 * 192)).reshape(26, 2, 3, 2, 16),
    )
    np.testing.assert_allclose(contents(loaded), contents(again), atol=0.01)


def test_no_cut_or_changed_byte_loads_as_something_else(saved):
    cache, path = saved
    data, owner, chance = path.read_bytes(), manager(**MODEL), random.Random(0)
    places = [*chance.sample(range(len(data)), 100), *range(300), *range(len(data) - 300, len(data))]
    for place in places:
        flipped = data[:place] + bytes([data[place] ^ 1 << chance.randrange(8)]) + data[place + 1 :]
        for damaged in (data[:place], flipped):
            path.write_bytes(damaged)
            try:
                loaded = contents(owner.load(path))
            except edgeattn.Error as error:
                assert path.name in str(error) and "\n" not in str(error)
            else:  # a zip has fields that mean nothing, such as dates
                np.testing.assert_array_equal(loaded, contents(cache))


@pytest.mark.parametrize(
    ("change", "checksum", "message"),
    [
        (lambda header, arrays: header.update(version=3), False, "version 3.*update edgeattn"),
        (lambda header, arrays: header.update(tokens=149), False, "header fails its checksum"),
        (lambda header, arrays: header.update(tokens=2**29), True, "too small to hold them"),
        (lambda header, arrays: header.update(tokens=10**30), True, "declares"),
        (
            lambda header, arrays: header["layers"][1].update(start=128, first=128),
            True,
            "cannot start at 128",
        ),
        (lambda header, arrays: header["layers"][0].update(aged_pages=1), True, "int8 cannot have aged"),
        (lambda header, arrays: arrays["layer1"]["values"].fill(0), True, "layer 1 fails its checksum"),
        (lambda header, arrays: arrays.update(layer1=np.array([print], object)), True, "type and shape"),
    ],
)
def test_an_altered_file_is_refused_and_costs_nothing(saved, change, checksum, message):
    rewrite(saved[1], change, checksum=checksum)
    owner = manager(**MODEL)
    with pytest.raises(edgeattn.Error, match=message):
        owner.load(saved[1])
    assert owner.nbytes == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_heads": 4}, "another model: its kv_heads is 2, and here it is 4"),
        ({"rope": 500000.0}, "another model: its rope differs"),
        ({"max_tokens": 100}, "150 tokens, above max_tokens=100"),
    ],
)
def test_a_manager_that_it_does_not_fit_says_how(saved, changes, message):
    with pytest.raises(edgeattn.Error, match=message):
        manager(**MODEL | changes).load(saved[1])


def test_a_full_disk_leaves_the_old_file(saved, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cache, path = saved
    before = path.read_bytes()
    cache.truncate(0)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(edgeattn.Error, match="No space left"):
        cache.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_kill_while_saving_leaves_the_old_file(saved):
    path = saved[1]
    before = path.read_bytes()
    script = (
        "import os, sys, edgeattn; os.fsync = lambda _: os._exit(9);"
        "edgeattn.CacheManager(layers=1, kv_heads=1, head_dim=8).new().save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert path.read_bytes() == before
