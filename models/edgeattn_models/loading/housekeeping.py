"""List and remove what `conversions` has put in the cache folder, and nothing else."""

import json
import os
import re
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from edgeattn.errors import BadInput, Error
from edgeattn.files import as_path, discard_folder, locked
from edgeattn_models import WEIGHTS
from edgeattn_models.address import parse_address
from edgeattn_models.loading.conversions import FOLDER_NAME, HASHES, SOURCES, models_folder

_FIRST_RELEASE_INDEX = "sizes.json"
_IN_HUB_CACHE = re.compile(r".*/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/[^/]+(?P<path>/.*)?")


@dataclass(frozen=True)
class Conversion:
    """All that was made from one model, with one type of weights."""

    model: str
    """Its hub name or its path, when it was last used. The first release's go by their folder's name."""
    weights: str | None
    """None if it was only fused."""
    nbytes: int
    last_used: float
    folders: tuple[Path, ...]
    """The largest first."""
    sources: tuple[Path, ...]
    """Every place at which the model was seen."""

    def is_named(self, name: str) -> bool:
        """By the model's hub name or path, or by one of the folders."""
        path = as_path(name).absolute()
        places = {Path(os.path.realpath(path)), Path(os.path.realpath(path.parent), path.name)}
        address = parse_address(name) if not os.path.exists(path) else None  # noqa: PTH110  (Path's can raise)
        names = {name, *([f"{address.repo}/{address.path}".rstrip("/")] if address else [])}
        for source in self.sources:
            # A graph also goes by its folder, and by the one above onnx/.
            above = source.parents[: 2 if source.parent.name == "onnx" else 1] if _is_graph(source) else ()
            if any(each in places or _title(each) in names for each in (source, *above)):
                return True
        return name == self.model or any(
            each.name == name or each.resolve() in places for each in self.folders
        )

    def remove(self) -> None:
        """All of it, or with an error nothing."""
        try:
            with ExitStack() as locks:
                for folder in self.folders:
                    if locks.enter_context(locked(folder / HASHES)) is False:
                        raise Error(
                            f"{self.model} is in use: end the program that has it loaded, and try again"
                        )
                    if added := _added_files(folder):
                        raise BadInput(
                            f"{folder} holds {added[0]}, which edgeattn did not write: move that away"
                        )
                for folder in self.folders:
                    discard_folder(folder)
        except FileNotFoundError:  # another process was quicker
            return
        except OSError as error:
            raise Error(f"cannot remove {error.filename} ({error.strerror}): check its permissions") from None


def conversions() -> list[Conversion]:
    """The most recently used first."""
    groups: dict[tuple[str, str | None], list[Conversion]] = defaultdict(list)
    for folder in sorted(models_folder().glob("*")):
        with suppress(OSError):  # it may be going just now
            if found := _read(folder):
                groups[found.model, found.weights].append(found)
    return sorted(map(_joined, groups.values()), key=lambda each: -each.last_used)


def _read(folder: Path) -> Conversion | None:
    name = FOLDER_NAME.fullmatch(folder.name)
    if not name or folder.is_symlink() or _index(folder) is None:
        return None
    notes = sorted(folder.glob(f"{SOURCES}/[!.]*"), key=lambda note: -note.stat().st_mtime)
    sources = tuple(Path(os.fsdecode(note.read_bytes())) for note in notes)
    weights = next((each for each in name["kind"].split("-") if each in WEIGHTS), None)
    nbytes = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
    used = (notes[0] if notes else folder).stat().st_mtime
    return Conversion(
        _title(sources[0]) if sources else folder.name, weights, nbytes, used, (folder,), sources
    )


def _joined(parts: list[Conversion]) -> Conversion:
    parts = sorted(parts, key=lambda each: -each.nbytes)
    return Conversion(
        parts[0].model,
        parts[0].weights,
        sum(each.nbytes for each in parts),
        max(each.last_used for each in parts),
        tuple(folder for each in parts for folder in each.folders),
        tuple(dict.fromkeys(source for each in parts for source in each.sources)),
    )


def _index(folder: Path) -> Path | None:
    """The list of its files, which shows that a folder is ours."""
    return next((path for path in (folder / HASHES, folder / _FIRST_RELEASE_INDEX) if path.is_file()), None)


def _added_files(folder: Path) -> list[str]:
    """A file manager's hidden files do not count, and a damaged index tells nothing."""
    with suppress(ValueError, TypeError):
        if index := _index(folder):
            own = {index.name, SOURCES, *json.loads(index.read_bytes())}
            return sorted(path.name for path in folder.glob("[!.]*") if path.name not in own)
    return []


def _is_graph(source: Path) -> bool:
    return source.suffix.lower() == ".onnx"


def _title(source: Path) -> str:
    hub = _IN_HUB_CACHE.fullmatch(source.as_posix())
    return f"{hub['owner']}/{hub['name']}{hub['path'] or ''}" if hub else str(source)
