"""The tuner: what it tries and in what order, what it refuses, how long it takes, and what it remembers."""

from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest

import edgeattn
import gpus
from chatmodels import write_chat_model
from edgeattn.gpu import child, tuning
from edgeattn.gpu.device import load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.tiling import ROLES, Shape, variant
from edgeattn.gpu.tuning import Search, Tuner, wins
from edgeattn.plugin import disk_cache
from edgeattn.progress import reporting_to

FAMILIES = [["dot 1", "dot 2"], ["half 1", "half 2", "half 3"], ["float 1", "float 2"]]


@pytest.fixture
def device(monkeypatch, new_cache_folder):
    """Each comparison takes a second. `times` has the tiles' times; one that it lacks crashes."""
    device = SimpleNamespace(now=0, tried=[], times=dict.fromkeys(chain(*FAMILIES), 1.0))

    def call(job, driver, index, subject, best, role, rival, seconds):
        assert device.now + seconds <= tuning.TUNING_SECONDS
        device.now += 1
        device.tried.append((subject, role, rival))
        if rival not in device.times:
            raise edgeattn.Unsupported("the driver crashed")
        return device.times[rival] < device.times[best[role]]

    monkeypatch.setenv("EDGEATTN_GPU_TUNE", "1")
    monkeypatch.setattr(child, "call", call)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: device.now))
    return device


def tuned(*subjects, driver="1.0"):
    """The decode tile of each, as a new process would get it."""
    given = dict.fromkeys(ROLES, "dot 1"), dict.fromkeys(ROLES, FAMILIES)
    searches = [Search("job", each, *given) for each in subjects]
    Tuner(("driver", 0), "GPU", lambda: driver).tune(searches)
    return [each.best["decode"] for each in searches]


def test_it_tries_each_feature_and_then_the_tiles_of_the_best_and_outlives_a_crash(device):
    device.times |= {"half 1": 0.8, "half 3": 0.7}
    del device.times["half 2"]
    assert tuned("matmul") == ["half 3"]
    assert [x for _, role, x in device.tried if role == "decode"] == ["half 1", "float 1", "half 2", "half 3"]


def test_all_searches_share_one_time_which_shows_as_progress(device, monkeypatch):
    monkeypatch.setattr(tuning, "TUNING_SECONDS", 5)
    device.times["half 1"], shown = 0.5, []
    with reporting_to(lambda *given: shown.append(given)):
        assert tuned("matmul", "attention") == ["half 1", "half 1"]
    assert len(device.tried) == 5
    assert shown == [("Tuning GPU, once", done, 5) for done in range(6)]


def test_by_default_nothing_is_searched_and_what_was_found_is_used(device, monkeypatch):
    def under(setting, **options):
        monkeypatch.setenv("EDGEATTN_GPU_TUNE", setting)
        device.now = 0
        return *tuned("matmul", **options), device.now > 0

    device.times["dot 2"] = 0.5
    disk_cache.save("speeds", "gpu", b"untuned")
    assert under("") == ("dot 1", False)
    assert under("1") == ("dot 2", True)
    assert disk_cache.load("speeds", "gpu") is None
    assert under("") == under("1") == ("dot 2", False)
    assert under("0") == under("", driver="2.0") == ("dot 1", False)


def test_a_rival_wins_only_if_it_does_not_spill_and_is_clearly_faster_and_right():
    def trial_of(tiles):
        def check():
            if tiles["decode"] == 0.1:
                raise edgeattn.Unsupported("it is wrong")

        return SimpleNamespace(seconds=tiles.get, check=check)

    gpu, best = SimpleNamespace(spills=lambda build: build == "large"), dict.fromkeys(ROLES, 1.0)
    assert [wins(gpu, "small", trial_of, best, "decode", each) for each in (0.5, 0.99)] == [True, False]
    with pytest.raises(edgeattn.Unsupported, match="wrong"):
        wins(gpu, "small", trial_of, best, "decode", 0.1)
    with pytest.raises(edgeattn.Unsupported, match="spills"):
        wins(gpu, "large", pytest.fail, best, "decode", 0.5)


def test_opencl_tells_a_gpu_s_private_memory():
    gpus.need("opencl")
    import pyopencl

    gpu, merge = Gpu(load_driver("drivers:real_opencl"), 0), variant("merge", Shape("int8", 64, 1, 8, 8), 64)
    handle = gpu.kernel(merge).handle
    told = handle.get_work_group_info(
        pyopencl.kernel_work_group_info.PRIVATE_MEM_SIZE, *handle.context.devices
    )
    assert gpu.spills(merge) == told
    assert Gpu(load_driver("edgeattn_opencl.driver"), 0).spills(merge) == 0


@pytest.mark.slow
def test_a_model_is_tuned_once_as_it_loads_and_gives_right_results(tmp_path, monkeypatch, new_cache_folder):
    def logits(backend):
        with edgeattn.load(folder, backend=backend, weights="int8") as model:
            loaded = len(compared)
            found = model.conversation().feed(list(range(70)))
        assert len(compared) == loaded
        return found

    def one_of_each(job, *arguments, **options):
        """Each job really compares once, and every later rival is said to win."""
        if not job.endswith("_wins"):
            return call(job, *arguments, **options)
        compared.append(job)
        return compared.count(job) > 1 or answers.append(call(job, *arguments))

    folder, compared, answers, call = write_chat_model(tmp_path / "chat"), [], [], child.call
    monkeypatch.setenv("EDGEATTN_GPU_TUNE", "1")
    monkeypatch.setattr(child, "call", one_of_each)
    monkeypatch.setattr(tuning, "TUNING_SECONDS", 600)
    first = logits(gpus.register(monkeypatch, "vulkan").name)
    assert [type(each) for each in answers] == [bool, bool]
    monkeypatch.delenv("EDGEATTN_GPU_TUNE")
    monkeypatch.setattr(child, "call", pytest.fail)
    np.testing.assert_array_equal(first, logits(gpus.register(monkeypatch, "vulkan").name))
    right = logits("cpu")
    assert np.linalg.norm(first - right) < 0.05 * np.linalg.norm(right)
