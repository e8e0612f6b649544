"""What is slow to learn about a machine, on disk: kernel binaries, tunings, verdicts and timings.

Each can be made again, so no trouble with a file is an error. A file is named for its key. It holds the
SHA-256 of FORMAT, key and content, and then the content.
"""

import hashlib
import json
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeattn.errors import Unsupported
from edgeattn.files import cache_folder, writing_file

FORMAT = 1

_REFUSAL_SECONDS = 24 * 3600  # no bad day condemns a device for good


class NotNow(Unsupported):
    """A refusal that says more about the moment than about the device, and so is not remembered."""


def digest(*parts: object) -> str:
    """Of values whose repr is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def load(kind: str, key: str) -> bytes | None:
    """None if it is missing, cut short, altered, or was saved under another key."""
    with suppress(OSError):
        stored = _path(kind, key).read_bytes()
        if stored[:32] == _seal(key, stored[32:]):
            return stored[32:]
    return None


def save(kind: str, key: str, content: bytes) -> None:
    with suppress(OSError):
        path = _path(kind, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_file(path) as stream:
            stream.write(_seal(key, content) + content)


def remembered(kind: str, key: str, find: Callable[[], Any]) -> Any:
    """What `find` returns, as JSON gives it back, or the Unsupported that it raised within the last day."""
    content = load(kind, key)
    entry = {} if content is None else json.loads(content)
    if "value" not in entry and abs(time.time() - entry.get("time", 0)) > _REFUSAL_SECONDS:
        try:
            content = json.dumps({"value": find()}).encode()
        except NotNow:
            raise
        except Unsupported as error:
            content = json.dumps({"refusal": str(error), "time": time.time()}).encode()
        save(kind, key, content)
        entry = json.loads(content)
    if "refusal" in entry:
        raise Unsupported(entry["refusal"])
    return entry["value"]


def forget(kind: str) -> None:
    shutil.rmtree(_path(kind, ""), ignore_errors=True)


def _path(kind: str, key: str) -> Path:
    return cache_folder() / "devices" / kind / key


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(f"{FORMAT} {key} ".encode() + content).digest()
