"""Converted and fused models in the cache folder, found by what they were made from.

    models/KIND-KEY/     KEY is a hash of the source's content, and of the version of what made the folder
        ...              what it wrote
        hashes.json      the SHA-256 of each of those files. A loaded model holds a shared lock on it
        sources/HASH     a path at which the source was seen; the file's time is that of its last use

A folder goes when all of its sources have changed, or have been missing for a month since its last use.
"""

import json
import os
import re
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from edgeattn.errors import BadInput, Error
from edgeattn.files import cache_folder, discard_folder, locked, writing_folder
from edgeattn.snapshot import Snapshot
from edgeattn_models.loading import digests
from edgeattn_models.loading.digests import KnownFiles

HASHES, SOURCES = "hashes.json", "sources"
# The first release's too.
FOLDER_NAME = re.compile(r"(?P<kind>.+)-(?:[0-9a-f]{32}|[0-9a-f]{12}-[0-9a-f]{12})")
_MONTH = 30 * 24 * 3600


def models_folder() -> Path:
    return cache_folder().absolute() / "models"


def cached(kind: str, key: str, source: Path, make: Callable[[Path], object]) -> tuple[Path, KnownFiles]:
    """The folder and its files, checked. If it is missing or damaged, `make` fills an empty one."""
    folder = models_folder() / f"{kind}-{key[:32]}"
    source = source.parent.resolve() / source.name
    note = folder / SOURCES / digests.of_values(str(source))[:32]
    if not os.path.exists(note):  # noqa: PTH110  (Path's raises for a folder that is not ours to read)
        _remove_stale(folder, kind, note.name)
    files = _checked(folder) or _made(folder, make)
    with suppress(OSError):  # a read-only cache serves what it has
        note.parent.mkdir(exist_ok=True)
        if not note.exists() or not note.stat().st_size:
            note.write_bytes(os.fsencode(source))
        note.touch()
    return folder, files


def _checked(folder: Path) -> KnownFiles | None:
    with suppress(OSError, ValueError, TypeError), ExitStack() as in_use:
        in_use.enter_context(locked(folder / HASHES, shared=True))
        paths = _files(folder)
        snapshot, hashes = Snapshot(paths), digests.of_files(paths)
        if json.loads((folder / HASHES).read_bytes()) == _by_name(paths, hashes):
            files = KnownFiles(snapshot, dict(zip(paths, hashes, strict=True)))
            weakref.finalize(files, in_use.pop_all().close)
            return files
    return None


def _made(folder: Path, make: Callable[[Path], object]) -> KnownFiles:
    try:
        # Another process may have seen the same damage, and be using a sound folder by now.
        with locked(folder) as ours:
            if ours is not False and folder.exists() and not _checked(folder):
                discard_folder(folder)
        with writing_folder(folder) as draft:
            make(draft)
            paths = _files(draft)
            (draft / HASHES).write_text(json.dumps(_by_name(paths, digests.of_files(paths))))
    except BadInput:
        raise
    except (OSError, Error) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        raise Error(  # the writer's own message names the draft, which is gone by now
            f"cannot write the model to {folder.parent} ({cause.strerror or cause}): "
            "make room there, or set EDGEATTN_CACHE to another folder"
        ) from None
    if files := _checked(folder):
        return files
    raise Error(f"{folder} changed as soon as it was written: try again, or set EDGEATTN_CACHE elsewhere")


def _remove_stale(current: Path, kind: str, note: str) -> None:
    """The source of this `note` now leads to `current`, and no longer to another folder of its kind."""
    for folder in current.parent.glob("*"):
        if folder == current or not (name := FOLDER_NAME.fullmatch(folder.name)):
            continue
        with suppress(OSError):
            notes, old = list(folder.glob(f"{SOURCES}/*")), folder / SOURCES / note
            outdated = name["kind"] == kind and old in notes
            if outdated:
                old.unlink()
                notes.remove(old)
            if not any(Path(os.fsdecode(each.read_bytes())).exists() for each in notes):
                last_use = max(each.stat().st_mtime for each in notes or [folder])
                if outdated or time.time() - last_use > _MONTH:
                    discard_folder(folder)


def _files(folder: Path) -> list[Path]:
    """A file manager may have left a hidden file of its own."""
    names = sorted(path.name for path in folder.iterdir())
    return [folder / name for name in names if name not in (HASHES, SOURCES) and not name.startswith(".")]


def _by_name(paths: list[Path], hashes: list[str]) -> dict[str, str]:
    return {path.name: each for path, each in zip(paths, hashes, strict=True)}
