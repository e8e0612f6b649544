"""Where edgeattn keeps what it can rebuild, and how it writes so that no reader sees half a file."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import BinaryIO

import platformdirs

from edgeattn.errors import Unsupported


def cache_folder() -> Path:
    """`EDGEATTN_CACHE`, or the user's cache folder. It may not exist yet."""
    return Path(os.environ.get("EDGEATTN_CACHE") or platformdirs.user_cache_dir("edgeattn")).expanduser()


def installed_file(package: str, name: str) -> Path:
    """A file that the build put into `package`: a library or a kernel."""
    path = Path(str(resources.files(package).joinpath(name)))
    if not path.exists():
        raise Unsupported(f"{package} was installed without {name}: install edgeattn again")
    return path


@contextmanager
def writing_file(path: Path) -> Iterator[BinaryIO]:
    """A stream that replaces `path` once it is whole and on disk. A failure leaves the old file."""
    draft = _draft_of(path)
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """An empty folder that becomes `path` once it is whole. If another process wins the race, its stays."""
    draft = _draft_of(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        try:
            draft.rename(path)
        except OSError:
            if not path.is_dir():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
