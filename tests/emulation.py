"""Build the CPU's library and the sampler for any architecture, and run Python or `edgeattn` with them."""

import fcntl
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pytest

from programs import HOST, INSTALL, TOOLS, run, tool
from support import ROOT, missing


@dataclass(frozen=True)
class Build:
    architecture: str
    compiler: str
    emulate_avx512: bool = False

    def __str__(self):
        return f"{self.architecture}-{self.compiler}{'-simde' * self.emulate_avx512}"


PHONE = Build("aarch64", "clang")


def case(build, *values, id):
    """Each build takes a minute to compile, so only a phone's is made without --slow."""
    return pytest.param(build, *values, id=id, marks=() if build == PHONE else pytest.mark.slow)


class Workshop:
    def __init__(self, folder):
        """Several processes may share the folder."""
        self._folder = folder

    def built(self, build):
        """The folder in which the project's own CMake files have built the libraries, with -Werror."""
        folder = self._folder / str(build)
        with (self._folder / f"{build}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "site").exists():
                self._build(build, folder)
        return folder

    def _build(self, build, folder):
        triple = f"{build.architecture}-linux-gnu"
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_C_COMPILER": tool("clang" if build.compiler == "clang" else f"{triple}-gcc"),
            "CMAKE_C_COMPILER_TARGET": triple,
            "EDGEATTN_WERROR": "ON",
        }
        if build.emulate_avx512:
            if not Path("/usr/include/simde").is_dir():
                missing(f"SIMDe is not installed: {INSTALL}")
            settings["EDGEATTN_EMULATE_AVX512"] = ROOT / "tests" / "isa" / "avx512"
            settings["CMAKE_C_FLAGS_RELEASE"] = "-O1"  # at -O3, SIMDe takes a minute to compile
        run(
            [
                tool("cmake"),
                "-S",
                ROOT,
                "-B",
                folder,
                *(f"-D{key}={value}" for key, value in settings.items()),
            ]
        )
        targets = ["--target", "edgeattn_cpu", "edgeattn_sampling"]
        run([tool("cmake"), "--build", folder, *targets, "--parallel", os.cpu_count()])
        _install(folder)

    def command(self, build, cpu, *arguments):
        return self.python(build, cpu, "-m", "edgeattn", *arguments)

    def python(self, build, cpu, *arguments):
        """Python with that build of the libraries, on qemu's `cpu`, or if None on this machine's."""
        python, packages, emulator = sys.executable, sysconfig.get_path("platlib"), []
        if cpu is not None:
            emulator = [tool(f"qemu-{build.architecture}"), "-cpu", cpu]
        if build.architecture != HOST:
            root = TOOLS / build.architecture
            if not (root / "recipe").exists():
                missing(f"there is no Python for {build.architecture}: {INSTALL}")
            python, packages, emulator = root / "usr/bin/python3", root / "site", [*emulator, "-L", root]
        site = self.built(build) / "site"
        # -S keeps the installed edgeattn out of sight.
        return [
            *("env", "-C", site, "-u", "EDGEATTN_CPU_ISA", "-u", "PYTHONDONTWRITEBYTECODE"),
            *("-u", "OPENBLAS_CORETYPE"),  # it may name kernels that the emulated processor lacks
            *(f"PYTHONPATH={site}:{packages}", *emulator, python, "-S", *arguments),
        ]


def _install(folder):
    site, package = folder / "site", Path("plugins", "edgeattn_cpu")
    shutil.copytree(ROOT / "edgeattn", site / "edgeattn")
    shutil.copytree(ROOT / "models" / "edgeattn_models", site / "edgeattn_models")
    shutil.copytree(ROOT / package, site / package.name)
    shutil.copy(folder / package / "libedgeattn_cpu.so", site / package.name)
    shutil.copy(folder / "edgeattn/text/libedgeattn_sampling.so", site / "edgeattn/text")
    (metadata := site / "edgeattn-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: edgeattn\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[edgeattn]\ncpu = edgeattn_cpu\nreference = edgeattn.plugin.reference\n"
    )
