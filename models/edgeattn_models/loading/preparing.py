"""Write a prepared folder.

It is filled in a draft inside the target, which may be the working folder or a mount point and so cannot be
replaced. Then its files move up, the index last. So the draft of a killed run says what that run left.
"""

import dataclasses
import json
import shutil
from contextlib import suppress
from pathlib import Path

from edgeattn.errors import BadInput, Error
from edgeattn.files import locked
from edgeattn.progress import Progress
from edgeattn_models.loading import digests
from edgeattn_models.loading.find import ModelFiles
from edgeattn_models.loading.identity import FusedModel
from edgeattn_models.loading.prepared import (
    FORMAT,
    INDEX_FILE,
    VERSION,
    WEIGHTS_FOLDER,
    Entry,
    FolderIndex,
    read_index,
)

_DRAFT = "unfinished-edgeattn-model"


def require_vacant(target: Path) -> None:
    """Nothing is ever overwritten: an earlier model's folder may hold saved conversations too."""
    try:
        if set(target.iterdir()) <= set(_leftovers(target)):
            return
        problem = "is not empty"
    except FileNotFoundError:
        return
    except OSError as error:
        problem = f"cannot be used ({error.strerror})"
    raise BadInput(f"{target} {problem}: name a new or an empty folder")


def write(model_files: ModelFiles, target: Path, progress: Progress | None) -> int:
    """Into a vacant `target`, which a failure leaves vacant. Returns the bytes written."""
    model, is_new = model_files.read(progress), not target.exists()
    try:
        target.mkdir(parents=True, exist_ok=True)
        with locked(target) as ours:
            if ours is False:
                is_new = False
                raise BadInput(f"another process is writing {target}: wait for it, or name another folder")
            require_vacant(target)
            _remove_leftovers(target)
            try:
                (draft := target / _DRAFT).mkdir()
                with model_files.snapshot.unchanged(), model.weights.unchanged():
                    nbytes = _fill(draft, model_files, model, progress)
                for path in sorted(draft.iterdir(), key=lambda path: path.name == INDEX_FILE):
                    path.rename(target / path.name)
            finally:
                _remove_leftovers(target)
        return nbytes
    except OSError as error:
        raise Error(
            f"cannot write {target} ({error.strerror or error}): make room there, or name another folder"
        ) from None
    finally:
        if is_new:
            with suppress(OSError):  # only a failure leaves it empty
                target.rmdir()


def _fill(folder: Path, model_files: ModelFiles, model: FusedModel, progress: Progress | None) -> int:
    manifest = model.fused.manifest
    portable = dataclasses.replace(manifest, weights_folder=WEIGHTS_FOLDER)
    dataclasses.replace(model.fused, manifest=portable).write(folder)
    copies = {name: model_files.folder / name for name in model_files.text_files}
    copies = {name: path for name, path in copies.items() if path.exists()}
    copies |= {f"{WEIGHTS_FOLDER}/{name}": Path(manifest.weights_folder, name) for name in manifest.weights}
    done, total = 0, sum(source.stat().st_size for source in copies.values())
    for name, source in copies.items():
        if progress is not None:
            progress("Copying the weights", done, total)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        done += shutil.copyfile(source, folder / name).stat().st_size

    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    hashes = zip(names, digests.of_files([folder / name for name in names]), strict=True)
    files = {name: Entry((folder / name).stat().st_size, each) for name, each in hashes}
    index = FolderIndex(FORMAT, VERSION, model.identity, model_files.weights, files)
    nbytes = (folder / INDEX_FILE).write_bytes(json.dumps(dataclasses.asdict(index), indent=2).encode())
    return nbytes + sum(entry.bytes for entry in files.values())


def _leftovers(target: Path) -> list[Path]:
    """What an unfinished run moved out of its draft, and then the draft."""
    draft, moved = target / _DRAFT, set[str]()
    with suppress(Error):  # it had no index yet, and had moved nothing
        moved = {name.partition("/")[0] for name in read_index(draft / INDEX_FILE).files}
    found = [path for path in target.iterdir() if path.name in moved and not (draft / path.name).exists()]
    return [*found, draft] if draft.exists() else []


def _remove_leftovers(target: Path) -> None:
    for path in _leftovers(target):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
