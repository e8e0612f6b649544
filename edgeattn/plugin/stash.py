"""Kernel binaries, tunings and verdicts on disk. Each can be made again, so no trouble here is an error.

A file is named for its key. It holds the SHA-256 of FORMAT, key and content, and then the content.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeattn.files import cache_folder, writing_file

FORMAT = 1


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


def load_json(kind: str, key: str) -> Any:
    content = load(kind, key)
    return None if content is None else json.loads(content)


def save_json(kind: str, key: str, value: Any) -> None:
    save(kind, key, json.dumps(value).encode())


def _path(kind: str, key: str) -> Path:
    return cache_folder() / "devices" / kind / key


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(f"{FORMAT} {key} ".encode() + content).digest()
