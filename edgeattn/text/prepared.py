"""The folder that `edgeattn prepare` writes. Every later release must open it; docs/android.md describes it.

    edgeattn.json    the format's version, where the model came from, and every other file's size and hash
    fused.onnx ...   what `Fused.write` writes
    weights/         the files that the graph reads, as they were
    config.json ...  the model's configs, tokenizer and chat template

Nothing in it is a link or an absolute path, and no time or permission matters, so any copy of it works.
"""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgeattn.errors import BadInput, Error, Unsupported
from edgeattn.files import as_path
from edgeattn.graph.fused import GRAPH_FILE, MANIFEST_FILE, Fused
from edgeattn.text import digests
from edgeattn.text.engine import Progress
from edgeattn.text.folder import TextFiles
from edgeattn_models import TEXT_FILES, WEIGHTS, read_json
from edgeattn_models.layout import inside

if TYPE_CHECKING:
    from edgeattn.text.origin import Origin

FORMAT, VERSION = "edgeattn model", 1
INDEX_FILE, WEIGHTS_FOLDER = "edgeattn.json", "weights"
_AGAIN = "copy the whole folder again"


def prepared_folder(name: str | os.PathLike[str]) -> Path | None:
    """The prepared folder, whole or not, that `name` is. Its graph and its JSON files stand for it too."""
    path = as_path(name)
    is_part = (path.name == GRAPH_FILE or path.suffix == ".json") and not os.path.isdir(path)  # noqa: PTH112
    folder = path.parent if is_part else path

    def has(file: str) -> bool:
        return os.path.isfile(folder / file)  # noqa: PTH113  (Path's raises for a name that is too long)

    found = has(INDEX_FILE) or (has(GRAPH_FILE) and has(MANIFEST_FILE))
    return folder.absolute() if found else None


class Prepared:
    """An Origin. Making one checks the folder."""

    def __init__(self, folder: Path, weights: str | None) -> None:
        index = _read_index(folder / INDEX_FILE)
        self.folder = folder
        self.weights: str | None = index["weights"]
        self.fingerprint: str = index["model"]
        if weights not in (None, self.weights):
            raise BadInput(
                f"weights is {weights}, but {folder} was prepared with {self.weights or 'its own'}: "
                "leave it out, or prepare the model again",
                about="weights",
            )
        for name, entry in index["files"].items():
            _check_file(folder / inside(name, folder / INDEX_FILE), entry)
        _require_own_weights(folder, index["files"])

    def fused(self, progress: Progress | None) -> Path:
        return self.folder


def require_vacant(target: Path) -> None:
    """Nothing is ever overwritten: an earlier model's folder may hold saved conversations too."""
    try:
        if not any(target.iterdir()):
            return
        problem = "is not empty"
    except FileNotFoundError:
        return
    except OSError as error:
        problem = f"cannot be used ({error.strerror})"
    raise BadInput(f"{target} {problem}: name a new or an empty folder")


def write(origin: Origin, target: Path, progress: Progress | None) -> int:
    """Into a vacant `target`, which a failure leaves as it was. Returns the bytes written."""
    TextFiles(origin.folder).check()
    fused, is_new = Fused.read(origin.fused(progress)), not target.exists()
    require_vacant(target)
    try:
        target.mkdir(parents=True, exist_ok=True)
        # Inside the target, which may be the working folder or a mount point, and so cannot be replaced.
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=target) as draft:
            nbytes = _fill(Path(draft), origin, fused, progress)
            for path in sorted(Path(draft).iterdir(), key=lambda path: path.name == INDEX_FILE):
                path.rename(target / path.name)
        return nbytes
    except OSError as error:
        raise Error(
            f"cannot write {target} ({error.strerror or error}): make room there, or name another folder"
        ) from None
    finally:
        if is_new:
            with suppress(OSError):  # only a failure leaves it empty
                target.rmdir()


def _fill(folder: Path, origin: Origin, fused: Fused, progress: Progress | None) -> int:
    manifest = fused.manifest
    portable = dataclasses.replace(manifest, weights_folder=WEIGHTS_FOLDER)
    dataclasses.replace(fused, manifest=portable).write(folder)
    copies = {name: origin.folder / name for name in TEXT_FILES if (origin.folder / name).exists()}
    copies |= {f"{WEIGHTS_FOLDER}/{name}": Path(manifest.weights_folder, name) for name in manifest.weights}
    done, total = 0, sum(source.stat().st_size for source in copies.values())
    for name, source in copies.items():
        if progress is not None:
            progress("Copying the weights", done, total)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        done += shutil.copyfile(source, folder / name).stat().st_size

    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    index = {"format": FORMAT, "version": VERSION, "model": origin.fingerprint, "weights": origin.weights}
    files = {
        name: {"bytes": path.stat().st_size, "hash": digests.sampled(path).hex()}
        for name, path in sorted(paths.items())
    }
    nbytes = (folder / INDEX_FILE).write_bytes(json.dumps(index | {"files": files}, indent=2).encode())
    return nbytes + sum(path.stat().st_size for path in paths.values())


def _read_index(path: Path) -> dict[str, Any]:
    index = read_json(path)
    match index:
        case {"format": str(kind), "version": int(version)} if kind == FORMAT and version > VERSION:
            raise Unsupported(
                f"{path.parent} has format version {version}, and this edgeattn reads up to {VERSION}: "
                "update edgeattn"
            )
        case {"format": kind, "version": 1, "model": str(), "weights": weights, "files": dict(files)} if (
            kind == FORMAT
            and weights in (None, *WEIGHTS)
            and {GRAPH_FILE, MANIFEST_FILE} <= files.keys()
            and all(isinstance(entry, dict) and {"bytes", "hash"} <= entry.keys() for entry in files.values())
        ):
            return index
    raise BadInput(f"{path} is damaged, or `edgeattn prepare` did not write it: {_AGAIN}")


def _check_file(path: Path, entry: dict[str, Any]) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise BadInput(f"{path} is missing: {_AGAIN}") from None
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): check the file and its permissions") from None
    if size != entry["bytes"]:
        raise BadInput(f"{path} has {size} bytes, and was prepared with {entry['bytes']}: {_AGAIN}")
    if digests.sampled(path).hex() != entry["hash"]:
        raise BadInput(f"{path} has changed since it was prepared: {_AGAIN}")


def _require_own_weights(folder: Path, files: dict[str, Any]) -> None:
    """The folder may come from anyone, and its manifest could name any file of this machine."""
    match read_json(folder / MANIFEST_FILE):
        case {"weights_folder": place, "weights": dict(names)} if place == WEIGHTS_FOLDER:
            if all(f"{place}/{name}" in files for name in names):
                return
    raise BadInput(f"{folder / MANIFEST_FILE} wants weights from outside its folder: prepare the model again")
