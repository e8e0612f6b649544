"""Compile kernels_cl/ to the SPIR-V in this folder: `source .ci/gpu-tools`, then run this file.

The files are committed, because users have no shader compiler. A test compiles them again and compares.
"""

import os
import subprocess
from pathlib import Path

from edgeattn.gpu.selection import every_variant
from edgeattn_vulkan.spirv import file_name

HERE = Path(__file__).resolve().parent
KERNELS = HERE.parents[2] / "kernels_cl"


def compile_all(glslc: str) -> dict[str, bytes]:
    """Unoptimised, which keeps the constants' names. A driver optimises once it knows their values."""
    dialect = (HERE / "dialect.glsl").read_bytes()
    command = [
        glslc,
        "-fshader-stage=compute",
        "--target-env=vulkan1.1",
        "-Werror",
        f"-I{KERNELS}",
        "-o",
        "-",
    ]
    return {
        file_name(variant): subprocess.run(
            [*command, *(f"-D{name}={value}" for name, value in variant.switches), "-"],
            input=dialect + f'#include "{variant.name}.cl"\n'.encode(),
            stdout=subprocess.PIPE,
            check=True,
        ).stdout
        for variant in every_variant()
    }


if __name__ == "__main__":
    compiled = compile_all(os.environ["GLSLC"])
    for stale in HERE.glob("*.spv"):
        stale.unlink()
    for name, code in compiled.items():
        (HERE / name).write_bytes(code)
