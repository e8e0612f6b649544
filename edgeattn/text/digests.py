"""Quick hashes of a model's files. Saved conversations and prepared folders hold them: they never change."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from edgeattn.errors import BadInput
from edgeattn_models import read_json

_SAMPLES, _SAMPLE_BYTES = 256, 4096


def fingerprint(files: Iterable[Path]) -> str:
    """It depends neither on the files' names and order, nor on how their JSON is laid out."""
    digests = (_of_json(path) if path.suffix == ".json" else sampled(path) for path in files)
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def sampled(path: Path) -> bytes:
    """Of a file's size and of evenly spaced samples, which up to 1 MiB are all of it."""
    try:
        size = path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with path.open("rb") as stream:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                stream.seek(start)
                digest.update(stream.read(_SAMPLE_BYTES))
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): check the file and its permissions") from None
    return digest.digest()


def _of_json(path: Path) -> bytes:
    return hashlib.sha256(json.dumps(read_json(path), sort_keys=True).encode()).digest()
