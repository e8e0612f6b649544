"""Drivers that are missing, wrong or crashing, and what `auto` and `edgeattn devices` make of them."""

import itertools
import logging
import os
import subprocess
import sys

import pytest

import edgeattn
import gpus
from commands import assert_mistake, edgeattn_here, edgeattn_process
from edgeattn.gpu import child, installed
from edgeattn.gpu.tiling import Shape, variant
from edgeattn.plugin import choice
from edgeattn.plugin.disk_cache import NotNow


def kernels_used(backend):
    with (
        edgeattn.gpu.profile(backend.name) as seconds,
        edgeattn.CacheManager(layers=1, kv_heads=2, head_dim=32, backend=backend.name) as manager,
    ):
        gpus.step(manager, manager.new(), 3)
    return set(seconds)


@pytest.mark.parametrize(
    ("driver", "words"), [("wrong", "6 heads over 2 is wrong by"), ("crashing", r"crashed \(SIGABRT\)")]
)
def test_a_bad_driver_is_refused_with_the_reason(driver, words, monkeypatch):
    backend = gpus.register(monkeypatch, driver)
    with pytest.raises(edgeattn.Unsupported, match=f"failed the self-test.*{words}"):
        kernels_used(backend)
    assert not backend.counts


@pytest.mark.parametrize(
    ("driver", "kernel", "words"),
    [
        ("wrong_when_fused", "qkv", "passed (staged); fused failed: int8 prefill"),
        pytest.param(
            "crashing_when_fused",
            "qkv",
            "passed (staged); fused failed: the driver crashed",
            marks=pytest.mark.slow,
        ),
        (
            "refusing_signed_dots",
            "flash",
            "passed (fused with mixed_dot); fused with integer_dot failed: internal compiler error",
        ),
    ],
)
def test_what_fails_is_replaced_by_what_passes(driver, kernel, words, monkeypatch, caplog):
    backend = gpus.register(monkeypatch, driver)
    assert kernel in kernels_used(backend)
    assert words.rpartition("failed: ")[2] in caplog.text
    assert words in backend.probe().devices[0].details["self-test"]


@pytest.mark.slow
def test_kernels_that_pass_on_the_sample_but_fail_on_a_model_s_shape_are_replaced(monkeypatch, caplog):
    monkeypatch.setenv("EDGEATTN_GPU_TUNE", "1")
    backend = gpus.register(monkeypatch, "wrong_for_heads_of_32")
    assert backend.probe().devices[0].details["self-test"] == "passed (fused)"
    assert "qkv" in kernels_used(backend)
    assert "is wrong by" in caplog.text


@pytest.mark.parametrize("driver", ["vulkan", "crashing"])
def test_a_verdict_is_found_once(driver, monkeypatch):
    first = gpus.register(monkeypatch, driver).probe()
    monkeypatch.setattr(child, "call", pytest.fail)
    assert gpus.register(monkeypatch, driver).probe() == first


def test_a_child_that_hangs_or_is_killed_is_an_error():
    with pytest.raises(NotNow, match="SIGKILL"):
        child.call("signal:raise_signal", 9)
    with pytest.raises(edgeattn.Unsupported, match="did not answer"):
        child.call("time:sleep", 60, seconds=0.5)


def test_a_kernel_that_does_not_build_has_the_compiler_s_log(monkeypatch):
    device = gpus.need("opencl").gpu(0).device
    monkeypatch.setattr("edgeattn_opencl.device.source", lambda variant: b"kernel void run() { misspelt(); }")
    with pytest.raises(edgeattn.Unsupported, match=r"kernel merge does not build.*misspelt"):
        device.build(variant("merge", Shape("int8", 64, 1, 8, 8), 64), None)


def test_devices_shows_limits_features_and_verdict(backend):
    lines = edgeattn_here("devices").stdout.splitlines()
    details = next(after for line, after in itertools.pairwise(lines) if line.startswith(backend.name))
    assert all(
        words in details for words in ("largest buffer", "local memory", "features", "self-test: passed")
    )


def test_without_drivers_devices_says_what_to_install(tmp_path):
    nowhere = dict.fromkeys(("OCL_ICD_VENDORS", "VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(tmp_path))
    listed = edgeattn_process("devices", env=os.environ | nowhere).stdout.splitlines()
    for api in gpus.APIS:
        assert any(line.startswith(api) and "not available" in line and "install" in line for line in listed)


def test_without_a_loader_vulkan_says_what_to_install():
    script = """
import sys, edgeattn.plugin.registry as r
class Finder:
    def find_spec(self, name, *rest):
        if name == "vulkan": raise OSError("Cannot find Vulkan SDK version")
sys.meta_path.insert(0, Finder())
print(r.registry().probe("vulkan").reason)
"""
    assert "install libvulkan1" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_a_device_that_is_not_there_is_one_line(backend):
    assert_mistake(edgeattn_here("check", f"{backend.name}:9"), "there is no device", f"{backend.name}:0")


def test_a_misspelt_setting_is_one_line(monkeypatch):
    backend = gpus.need("vulkan")
    monkeypatch.setenv("EDGEATTN_GPU_KERNELS", "flush")
    with pytest.raises(edgeattn.Error, match="EDGEATTN_GPU_KERNELS is 'flush', but must be one of"):
        kernels_used(backend)


class TestAuto:
    @pytest.fixture(autouse=True)
    def a_machine_with_a_gpu(self, monkeypatch, request, caplog):
        caplog.set_level(logging.INFO, "edgeattn")
        monkeypatch.setattr(installed, "fingerprint", lambda: request.node.name)
        for api in gpus.APIS:
            monkeypatch.setattr(choice.registry().backends[api], "priority", None)

    def time_as(self, monkeypatch, gpu_seconds):
        monkeypatch.setattr(
            choice, "turn_seconds", lambda backend, _: 1 if backend.name == "cpu" else gpu_seconds
        )

    def test_it_never_takes_a_software_driver(self, monkeypatch, caplog):
        backend = gpus.register(monkeypatch, "vulkan", priority=70)
        monkeypatch.setattr(backend, "probe", pytest.fail)
        assert choice.choose("auto", 1, []).name == "cpu"
        assert f"{backend.name} finds no GPU, or only a software driver" in caplog.text

    def test_it_takes_a_gpu_that_is_faster(self, monkeypatch, caplog):
        backend = gpus.register(monkeypatch, "real_gpu", priority=70)
        self.time_as(monkeypatch, 0.25)
        assert choice.choose("auto", 2, []).name == backend.name
        assert caplog.messages[-1].endswith("because backend cpu takes 4.0 times as long")

    def test_a_gpu_that_was_slower_is_not_loaded_again(self, monkeypatch, caplog):
        backend = gpus.register(monkeypatch, "real_gpu", priority=70)
        assert choice.choose("auto", 3, []).name == "cpu"  # really timed: it is a software driver underneath
        assert backend.dispatches
        choice._timed.clear()
        with monkeypatch.context() as patch:
            patch.setattr(choice.registry(), "_probed", {})
            patch.setattr(backend, "probe", pytest.fail)
            patch.setattr(choice, "_said", set())
            caplog.clear()
            assert choice.choose("auto", 3, []).name == "cpu" and f"{backend.name} takes" in caplog.text
        assert choice.choose("auto", 3, [], race=False).name == backend.name

    def test_it_warns_of_a_gpu_that_failed(self, monkeypatch, caplog):
        gpus.register(monkeypatch, "real_but_wrong_gpu", priority=70)
        with caplog.at_level(logging.WARNING, "edgeattn"):
            assert choice.choose("auto", 1, []).name == "cpu"
        assert "using backend cpu, because" in caplog.text and "failed the self-test" in caplog.text


def test_a_start_on_the_cpu_loads_no_driver():
    script = """
import sys, edgeattn
edgeattn.CacheManager(layers=1, kv_heads=1, head_dim=8, backend="auto")
print([name for name in ("pyopencl", "vulkan") if name in sys.modules])
"""
    if choice.choose("auto", None, []).name != "cpu":
        pytest.skip("this machine's GPU is faster than its CPU")
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
