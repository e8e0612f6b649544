"""Systems that are not here. Zig's compiler brings their C libraries, so ours are built for them, not run."""

import struct

import pytest

from edgeattn.files import installed_file
from installing import Environment
from programs import run, tool
from support import ROOT

TARGETS = {
    "aarch64-macos": ("Darwin", b"\xcf\xfa\xed\xfe"),
    "x86_64-windows-gnu": ("Windows", b"MZ"),
    "aarch64-linux-musl": ("Linux", b"\x7fELF"),
}
# Zig spells Arm's versions its own way. It links no macOS bundle, but a dynamic library has the same symbols.
COMPILER = """#!/bin/bash
set -- "${{@/#-march=armv8.2-a/-mcpu=generic+v8_2a}}"
exec "{zig}" cc -target {target} "${{@/#-bundle/-shared}}"
"""


@pytest.fixture(scope="module")
def zig(tmp_path_factory):
    tools = Environment(tmp_path_factory.mktemp("zig"))
    tools.install("ziglang")
    return next(tools.folder.glob("venv/lib/*/site-packages/ziglang/zig"))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_libraries_build_with_no_warning(target, zig, tmp_path):
    system, magic = TARGETS[target]
    compiler = tmp_path / "cc"
    compiler.write_text(COMPILER.format(zig=zig, target=target))
    compiler.chmod(0o755)
    settings = {"CMAKE_SYSTEM_NAME": system, "CMAKE_C_COMPILER": compiler, "EDGEATTN_WERROR": "ON"}
    settings["CMAKE_BUILD_TYPE"] = "Release"
    run([tool("cmake"), "-S", ROOT, "-B", tmp_path, *(f"-D{key}={value}" for key, value in settings.items())])
    run([tool("cmake"), "--build", tmp_path])
    assert [path.read_bytes().startswith(magic) for path in tmp_path.rglob("libedgeattn_*.so")] == [True] * 3


@pytest.mark.parametrize("library", ["edgeattn.ort:bridge", "edgeattn.text:sampling", "edgeattn_cpu:cpu"])
def test_the_libraries_load_with_pages_of_up_to_64_kb(library):
    package, name = library.split(":")
    elf = installed_file(package, f"libedgeattn_{name}.so").read_bytes()
    if not elf.startswith(b"\x7fELF\x02"):
        pytest.skip("this system's libraries are not 64-bit ELF")
    start, size, count = struct.unpack_from("<32xQ14xHH", elf)
    segments = (struct.unpack_from("<I44xQ", elf, start + size * index) for index in range(count))
    assert {alignment for kind, alignment in segments if kind == 1} == {2**16}
