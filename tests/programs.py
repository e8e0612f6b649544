"""Find and run the compilers, emulators and other programs that tests need."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from support import missing

HOST = platform.machine()
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "edgeattn-ci")
INSTALL = "`source .ci/emulators` installs it"


def tool(name):
    return shutil.which(name) or missing(f"{name} is not installed: {INSTALL}")


def run(command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=7200, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    return result.stdout
