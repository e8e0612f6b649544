"""Where edgeattn keeps what it can rebuild, and how it writes so that no reader sees half a file."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from edgeattn.errors import BadInput, Unsupported


def as_path(path: Any) -> Path:
    """A path as a user gave it."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise BadInput(f"{path!r} is not a file name")
    return Path(os.path.expanduser(os.fsdecode(path)))  # noqa: PTH111  (Path's raises for an unknown ~user)


def cache_folder() -> Path:
    """`EDGEATTN_CACHE`, or the user's cache folder. It may not exist yet."""
    return as_path(os.environ.get("EDGEATTN_CACHE") or platformdirs.user_cache_dir("edgeattn"))


def installed_file(package: str, name: str) -> Path:
    """A file that the build put into `package`: a library or a kernel."""
    path = Path(str(resources.files(package).joinpath(name)))
    if not path.exists():
        raise Unsupported(f"{package} was installed without {name}: install edgeattn again")
    return path


@contextmanager
def writing_file(path: Path) -> Iterator[BinaryIO]:
    """A stream that replaces `path` once it is whole and on disk. A failure leaves the old file.

    The new file has the old one's permissions, and a link to it stays a link. Drafts of it that killed
    processes left are removed first.
    """
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(f"it is a {'folder' if path.is_dir() else 'device or a pipe'}, not a file")
    for other in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.part"):
        with suppress(OSError):
            if other.stat().st_size:  # an empty one may be just about to be locked
                with locked(other) as abandoned:
                    if abandoned:
                        other.unlink()
    draft = _draft_of(path)
    try:
        with ExitStack() as lock:
            with draft.open("xb") as stream:
                lock.enter_context(locked(draft))
                with suppress(OSError):
                    shutil.copymode(path, draft)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """An empty folder that becomes `path` once it is whole. If another process wins the race, its stays.

    Drafts that killed processes left beside it are removed first.
    """
    for other in path.parent.glob(".*.part"):
        with suppress(OSError):
            if any(other.iterdir()):  # an empty one may be just about to be locked
                with locked(other) as abandoned:
                    if abandoned:
                        shutil.rmtree(other)
    draft = _draft_of(path)
    draft.mkdir(parents=True)
    try:
        with locked(draft):
            yield draft
            try:
                draft.rename(path)
            except OSError:
                if not path.is_dir():
                    raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def discard_folder(path: Path) -> None:
    """Remove it so that no reader sees half of it."""
    doomed = path.rename(_draft_of(path))
    shutil.rmtree(doomed, ignore_errors=True)


@contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[bool | None]:
    """True if the lock was had, False if another holds it, and None if there is no telling.

    It ends with its process, however that ends. Many may hold a `shared` one, which is waited for.
    """
    with ExitStack() as stack:
        had = None
        with suppress(ImportError, OSError):  # Windows and some network file systems have no such lock
            import fcntl

            handle = os.open(path, os.O_RDONLY)
            stack.callback(os.close, handle)
            try:
                fcntl.flock(handle, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
                had = True
            except BlockingIOError:
                had = False
        yield had


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
