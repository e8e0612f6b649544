"""A wheel, an sdist and a git URL, each installed outside the checkout."""

import json
import sys
import zipfile
from pathlib import PurePosixPath

import pytest

from chatmodels import write_chat_model
from installing import Environment
from programs import HOST, run, tool
from support import QUESTION, ROOT, SMOLLM2, smollm2

pytestmark = pytest.mark.slow

NO_NETWORK = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("the network was used:", arguments, file=sys.stderr, flush=True)
        os._exit(9)

sys.addaudithook(watch)
"""


def test_the_wheel_holds_what_runs_and_nothing_else(wheel):
    assert wheel.name.endswith(f"-py3-none-linux_{HOST}.whl")
    with zipfile.ZipFile(wheel) as archive:
        paths = [PurePosixPath(name) for name in archive.namelist() if ".dist-info/" not in name]
    packages = {"edgeattn", *(f"edgeattn_{name}" for name in ("cpu", "models", "opencl", "vulkan"))}
    assert {path.parts[0] for path in paths} == packages
    others = {str(path) for path in paths if path.suffix != ".py"}
    assert others == {
        *(f"{package}/py.typed" for package in packages),
        *(f"edgeattn_opencl/kernels/{path.name}" for path in ROOT.glob("kernels_cl/[!.]*")),
        *(f"edgeattn_vulkan/shaders/{path.name}" for path in ROOT.glob("plugins/*/shaders/*.spv")),
        "edgeattn/plugin/native.h",
        "edgeattn/ort/libedgeattn_bridge.so",
        "edgeattn/text/libedgeattn_sampling.so",
        "edgeattn_cpu/libedgeattn_cpu.so",
    }


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_runs_a_model_on_every_backend_with_no_network(kind, wheel, sdist, tmp_path):
    """Clang builds the sdist. The git URL is of the last commit."""
    smollm2()
    user = Environment(tmp_path)
    what = {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}[kind]
    user.install(what, CC=tool("clang" if kind == "sdist" else "gcc"))
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(NO_NETWORK)
    user.variables["PYTHONPATH"] = str(tmp_path / "site")

    assert "Paris" in user.run("edgeattn", "run", SMOLLM2, QUESTION, "--max-tokens", 8)
    tiny = [
        write_chat_model(tmp_path / "tiny"),
        "Why?",
        "--weights=float32",
        "--kv=float32",
        "--max-tokens=8",
    ]
    answers = {user.run("edgeattn", "run", *tiny, "--backend", name) for name in ("cpu", "opencl", "vulkan")}
    assert len(answers) == 1
    if kind == "wheel":
        user.run("edgeattn", "prepare", SMOLLM2, "-o", "prepared")
        assert "30 of 30" in user.run("edgeattn", "inspect", SMOLLM2)
        assert "passed" in user.run("edgeattn", "verify", SMOLLM2, "--tokens", 8)


def test_the_example_plugin_installs_as_its_guide_says(wheel, tmp_path):
    user = Environment(tmp_path)
    user.install(wheel)
    assert "example" not in user.run("edgeattn", "devices")
    user.install(ROOT / "plugins" / "example")
    assert "example" in user.run("edgeattn", "devices")
    assert json.loads(user.run("edgeattn", "check", "example", "--quick", "--json"))["passed"] > 200
    assert " 0 bytes leaked" in user.run("edgeattn", "stress", "--backend", "example")
    assert "Paris" in user.run("edgeattn", "run", smollm2(), QUESTION, "--backend=example", "--max-tokens=8")

    (tmp_path / "typed.py").write_text("import edgeattn\nreveal_type(edgeattn.load('a').cache_nbytes)")
    mypy = [sys.executable, "-m", "mypy", "--python-executable", user.python, "typed.py"]
    assert 'int"' in run(mypy, cwd=tmp_path)


def test_the_wheel_runs_on_a_processor_older_than_the_one_that_built_it(desktop, tmp_path):
    desktop.run(
        "edgeattn", "prepare", write_chat_model(tmp_path / "tiny"), "-o", "prepared", "--weights=float32"
    )
    cpu = {"x86_64": "Nehalem", "aarch64": "cortex-a53"}[HOST]
    asking = ["-m", "edgeattn", "run", "prepared", "Why?", "--kv=float32", "--max-tokens=8"]
    emulated = desktop.run(
        tool(f"qemu-{HOST}"), "-U", "OPENBLAS_CORETYPE", "-cpu", cpu, desktop.python, *asking
    )
    assert emulated == desktop.run("python", *asking)
