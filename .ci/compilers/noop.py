"""The GPUs, and how to start Python on each one's driver over a kernel device that does nothing."""

import os
import platform
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

MESA = Path(os.environ["EDGEATTN_TEST_MESA"])
PROJECT = Path(__file__).resolve().parents[2]


class NoOpGpu(NamedTuple):
    driver: str
    shim: str
    variables: dict[str, str]
    arm_only: bool = False

    def python(self) -> tuple[list[str], dict[str, str]]:
        """The command and its environment."""
        on_arm = platform.machine() == "aarch64"
        debian, machine = ("arm64", "aarch64") if on_arm or self.arm_only else ("amd64", "x86_64")
        root = MESA / debian
        libraries = root / f"usr/lib/{machine}-linux-gnu"
        manifest = next(root.glob(f"usr/share/vulkan/icd.d/{self.driver}_icd*.json"))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
        environment |= self.variables | {
            "VK_DRIVER_FILES": str(manifest),
            "VK_LOADER_LAYERS_DISABLE": "~all~",
            "MESA_SHADER_CACHE_DISABLE": "true",
        }
        if machine == platform.machine():
            emulator, python = [], sys.executable
            its_own = [sysconfig.get_config_var("LIBDIR"), f"/usr/lib/{machine}-linux-gnu"]
        else:
            other = MESA.parent / machine  # from .ci/emulators
            emulator, python = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", root], other / "usr/bin/python3"
            its_own = [other / f"{folder}/{machine}-linux-gnu" for folder in ("usr/lib", "lib")]
            paths = [PROJECT, PROJECT / "plugins", root / "site", other / "site"]
            environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        command = [
            *(*emulator, next(libraries.glob("ld-linux-*"))),
            *("--library-path", os.pathsep.join(map(str, [libraries, *its_own]))),
            *("--preload", libraries / f"lib{self.shim}_noop_drm_shim.so", python),
        ]
        return list(map(str, command)), environment


GPUS = {
    "adreno-750": NoOpGpu("freedreno", "freedreno", {"FD_GPU_ID": "750"}),
    "adreno-618": NoOpGpu("freedreno", "freedreno", {"FD_GPU_ID": "618"}),
    "mali-g610": NoOpGpu(
        "panfrost", "panfrost", {"PAN_GPU_ID": "a867", "PAN_I_WANT_A_BROKEN_VULKAN_DRIVER": "1"}, True
    ),
    "rdna3": NoOpGpu("radeon", "amdgpu", {"AMDGPU_GPU_ID": "navi31"}),
    "nvidia": NoOpGpu("nouveau", "nouveau", {"NOUVEAU_CHIPSET": "194"}),
}
