"""What each GPU's compiler makes of a variant, kept on disk by its SPIR-V and constants."""

import json
import subprocess
from pathlib import Path

from noop import GPUS, MESA, PROJECT

from edgeattn.gpu.device import Description, Variant
from edgeattn.plugin.disk_cache import digest
from edgeattn_vulkan import spirv

WORKER = Path(__file__).with_name("worker.py")


def describe(gpu: str) -> Description:
    if not _description_path(gpu).exists():
        _work(gpu, {})
    fields = json.loads(_description_path(gpu).read_text())
    return Description(**fields | {"features": tuple(fields["features"])})


def compile_all(gpu: str, variants: list[Variant]) -> dict[Variant, dict]:
    """Each one's `statistics` and `code`, or its `failure`."""
    paths = {each: _path(gpu, spirv.load(spirv.file_name(each)).code, each.constants) for each in variants}
    crashes = {}
    while left := {path: each for each, path in paths.items() if not path.exists() and each not in crashes}:
        if crash := _work(gpu, left):
            for path in [path for path in left if not path.exists()][:1]:
                crashes[left[path]] = {"failure": f"the compiler crashed: {crash}"}
    return {each: crashes.get(each) or json.loads(path.read_text()) for each, path in paths.items()}


def _work(gpu: str, variants: dict[Path, Variant]) -> str | None:
    """The worker's last words, if it crashed."""
    python, environment = GPUS[gpu].python()
    requests = json.dumps([(str(path), variant) for path, variant in variants.items()])
    command = [*python, WORKER, _description_path(gpu)]
    done = subprocess.run(command, env=environment, input=requests, capture_output=True, text=True)
    if "Traceback" in done.stderr or not _description_path(gpu).exists():
        raise SystemExit(f"{gpu}'s worker failed:\n{done.stderr}")
    return f"status {done.returncode} {done.stderr.strip()[-200:]}" if done.returncode else None


def _description_path(gpu: str) -> Path:
    return _path(gpu, (PROJECT / "plugins/edgeattn_vulkan/driver.py").read_bytes())


def _path(gpu: str, *key: object) -> Path:
    folder = MESA / "results" / gpu
    folder.mkdir(parents=True, exist_ok=True)
    return folder / digest(WORKER.read_bytes(), *key)
