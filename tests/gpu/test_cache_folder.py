"""Kernel binaries and verdicts on disk: used when whole, and never needed."""

import os
import time

import platformdirs
import pytest

import edgeattn
import gpus
from edgeattn.gpu.device import load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.tiling import Shape, variant
from edgeattn.plugin import disk_cache

SHAPE = Shape("int8", 64, 3, 32, 32)
MERGE = variant("merge", SHAPE, 64)


def binaries_offered(api):
    """What a new process would hand the driver, as it builds one kernel."""
    gpu, offered = Gpu(load_driver(f"edgeattn_{gpus.need(api).name}.driver"), 0), []
    gpu.device.gives_binaries, build = True, gpu.device.build
    gpu.device.build = lambda variant, binary: offered.append(binary is not None) or build(variant, binary)
    gpu.kernel(MERGE)
    return offered


@pytest.mark.parametrize("api", gpus.APIS)
@pytest.mark.parametrize("damage", ["cut short", "altered", "foreign"])
def test_a_binary_is_reused_unless_it_is_damaged(api, damage, backends_probed, new_cache_folder):
    assert binaries_offered(api) == [False]
    assert binaries_offered(api) == [True]
    (path,) = (new_cache_folder / "devices/kernels").iterdir()
    whole = path.read_bytes()
    if damage == "foreign":
        disk_cache.save("kernels", "another key", whole[32:])
        (path.parent / "another key").replace(path)
    else:
        path.write_bytes(whole[:-9] if damage == "cut short" else whole[:-1] + bytes([whole[-1] ^ 1]))
    assert binaries_offered(api) == [False]
    assert binaries_offered(api) == [True]


def test_a_binary_that_the_driver_refuses_is_built_again(backends_probed, new_cache_folder):
    binaries_offered("opencl")
    (path,) = (new_cache_folder / "devices/kernels").iterdir()
    disk_cache.save("kernels", path.name, b"from another driver" * 9)
    assert binaries_offered("opencl") == [True, False]


@pytest.fixture
def backends_probed():
    """Before the folder changes, so that no self-test fills it."""
    for api in gpus.APIS:
        gpus.need(api)


@pytest.mark.parametrize("trouble", ["cannot be made", "full"])
def test_a_folder_that_cannot_be_written_costs_only_time(trouble, new_cache_folder, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    if trouble == "full":
        monkeypatch.setattr("os.fsync", full)
        disk_cache.save("kernels", "key", b"content")
        assert disk_cache.remembered("verdicts", "key", lambda: 7) == 7
        assert not [path for path in new_cache_folder.rglob("*") if path.is_file()]
    else:
        new_cache_folder.write_text("a file")  # which stops root too, as a mode would not
        gpus.assert_conforms(gpus.register(monkeypatch, "vulkan"), "options-together/dense", kv="int8")


def test_a_refusal_is_kept_for_a_day_and_bad_luck_not_at_all(new_cache_folder, monkeypatch):
    def refusing(kind):
        def find():
            raise kind("no")

        return find

    for kind in (disk_cache.NotNow, edgeattn.Unsupported):
        with pytest.raises(kind):
            disk_cache.remembered("verdicts", kind.__name__, refusing(kind))
    assert disk_cache.remembered("verdicts", "NotNow", lambda: 1) == 1
    with pytest.raises(edgeattn.Unsupported):
        disk_cache.remembered("verdicts", "Unsupported", lambda: 1)
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert disk_cache.remembered("verdicts", "Unsupported", lambda: 1) == 1


def test_opencl_needs_no_home_folder_but_its_driver_s(tmp_path):
    gpus.need("opencl")
    (tmp_path / "file").touch()
    own = os.environ.get("POCL_CACHE_DIR") or f"{platformdirs.user_cache_dir()}/pocl/kcache"
    output = gpus.workload(
        "opencl", "features", "int8", XDG_CACHE_HOME=f"{tmp_path}/file/x", POCL_CACHE_DIR=own
    )
    assert "Error" not in output
