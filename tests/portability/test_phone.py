"""The Android guide, as near as a desktop comes: Termux's versions, but with glibc and a software GPU."""

import json
import os
import shutil

import pytest

from installing import PIP, Environment, python_of, requirements
from phone import LACKING, ON_DEVICE
from programs import HOST, run, tool
from support import QUESTION

pytestmark = pytest.mark.slow

PYTHON = "3.14"
TOKENIZERS = "tokenizers==0.23.*"  # Termux installs it without its dependencies


def test_a_prepared_model_answers_on_arm(sdist, prepared, tmp_path):
    python, site, root = python_of(PYTHON, "aarch64"), tmp_path / "site", tmp_path / "root"
    cross = {"CC": tool("aarch64-linux-gnu-gcc"), "_PYTHON_HOST_PLATFORM": "linux_aarch64"}
    run([*PIP, "wheel", "--no-deps", "--no-cache-dir", "-w", tmp_path, sdist], env=os.environ | cross)
    wheel = next(tmp_path.glob("*aarch64.whl"))
    platforms = (f"--platform={tag}_aarch64" for tag in ("linux", "manylinux2014", "manylinux_2_28"))
    install = [
        *PIP,
        "install",
        "--target",
        site,
        "--only-binary=:all:",
        "--python-version",
        PYTHON,
        *platforms,
    ]
    run([*install, *requirements(wheel, PYTHON, "android")])
    run([*install, "--no-deps", TOKENIZERS, wheel])
    assert not {path.name for path in site.iterdir()}.intersection(LACKING)

    root.mkdir()
    if HOST != "aarch64":
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    edgeattn = [tool("qemu-aarch64"), "-cpu", "cortex-a76", "-L", root, python, "-m", "edgeattn"]
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""}}
    cpu = next(
        each for each in json.loads(run([*edgeattn, "devices", "--json"], **where)) if each["name"] == "cpu"
    )
    assert "neon_dotprod" in cpu["devices"][0]["name"]
    assert "Paris" in run([*edgeattn, "run", prepared, QUESTION, "--max-tokens", 8], **where)


def test_a_prepared_model_answers_on_the_cpu_on_vulkan_and_with_pyopencl_on_opencl(wheel, prepared, tmp_path):
    phone = Environment(tmp_path, python_of(PYTHON))
    phone.install(*requirements(wheel, PYTHON, "android"))
    phone.install("--no-deps", TOKENIZERS, wheel)
    assert not any(map(phone.can_import, LACKING))
    pushed = shutil.copytree(prepared, tmp_path / "Download" / "smollm2", copy_function=shutil.copyfile)

    def answer(backend):
        return phone.run("edgeattn", "run", pushed, QUESTION, "--backend", backend, "--max-tokens", 8)

    assert "Paris" in answer("cpu")
    assert "Paris" in answer("vulkan")
    phone.run("python", "-c", ON_DEVICE, pushed, "vulkan")
    phone.install("pyopencl")
    assert "Paris" in answer("opencl")
