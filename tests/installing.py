"""Environments outside the checkout, filled by pip as a user's would be."""

import os
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement

from programs import HOST, TOOLS, run
from support import missing

PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def python_of(version, machine=HOST):
    prefix = TOOLS / f"python-{version}-{machine}"
    if not (prefix / ".complete").exists():
        missing(f"there is no Python {version} for {machine}: `source .ci/pythons` installs it")
    return prefix / "bin" / f"python{version}"


def requirements(wheel, python, platform=sys.platform):
    """What pip would install beside the wheel, for that version of Python and that platform."""
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        listed = map(Requirement, message_from_bytes(archive.read(name)).get_all("Requires-Dist"))
    where = {"python_version": python, "sys_platform": platform, "extra": ""}
    return [
        f"{each.name}{each.specifier}" for each in listed if not each.marker or each.marker.evaluate(where)
    ]


class Environment:
    """A new virtual environment, with a cache folder of its own. Its programs run in an empty folder."""

    def __init__(self, folder: Path, python=sys.executable):
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        self.variables = os.environ | {"EDGEATTN_CACHE": str(folder / "cache")}
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
            self.variables.pop(name, None)
        run([python, "-m", "venv", "--without-pip", folder / "venv"])

    def install(self, *what, **variables):
        run([*PIP, "--python", self.python, "install", "--no-compile", *what], env=self.variables | variables)

    def run(self, program, *arguments):
        return run([self.python.parent / program, *arguments], cwd=self.folder, env=self.variables)

    def can_import(self, name):
        return not subprocess.run([self.python, "-c", f"import {name}"], capture_output=True).returncode
