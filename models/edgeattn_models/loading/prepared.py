"""Open a folder that `edgeattn prepare` wrote, in any release. docs/formats.md describes it.

    edgeattn.json    the format's version, the model's identity, and every other file's size and hash
    fused.onnx ...   what `Fused.write` writes
    weights/         the files that the graph reads, as they were
    config.json ...  the model's configs, tokenizer and chat template

Nothing in it is a link or an absolute path, and no time or permission matters, so any copy of it works.
"""

import json
import os
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from edgeattn.errors import BadInput, Unsupported
from edgeattn.files import as_path
from edgeattn.graph.upgrade import upgraded
from edgeattn.plugin import disk_cache
from edgeattn.program.fused import GRAPH_FILE, MANIFEST_FILE, Fused
from edgeattn.program.typed import parse
from edgeattn.progress import Progress
from edgeattn.snapshot import Snapshot
from edgeattn_models import WEIGHTS, read_json
from edgeattn_models.embedding_files import text_files
from edgeattn_models.layout import inside
from edgeattn_models.loading import digests
from edgeattn_models.loading.digests import KnownFiles
from edgeattn_models.loading.identity import FusedModel, Identity
from edgeattn_models.refusals import wrong_kind_error

FORMAT, VERSION = "edgeattn model", 2
INDEX_FILE, WEIGHTS_FOLDER = "edgeattn.json", "weights"
_AGAIN = "copy the whole folder again"


@dataclass(frozen=True)
class Entry:
    bytes: int
    hash: str
    """Its SHA-256. In format 1, its sampled hash."""


@dataclass(frozen=True)
class FolderIndex:
    format: str
    version: int
    model: Identity
    weights: str | None
    files: dict[str, Entry]


def prepared_folder(name: str | os.PathLike[str]) -> Path | None:
    """The prepared folder, whole or not, that `name` is. Its graph and its JSON files stand for it too."""
    path = as_path(name)
    is_part = (path.name == GRAPH_FILE or path.suffix == ".json") and not os.path.isdir(path)  # noqa: PTH112
    folder = path.parent if is_part else path

    def has(file: str) -> bool:
        return os.path.isfile(folder / file)  # noqa: PTH113  (Path's raises for a name that is too long)

    found = has(INDEX_FILE) or (has(GRAPH_FILE) and has(MANIFEST_FILE))
    return folder.absolute() if found else None


class PreparedFolder:
    """The ModelFiles. Making one checks every byte of the folder."""

    def __init__(self, folder: Path, weights: str | None, embeds: bool | None = False) -> None:
        with Snapshot([folder / INDEX_FILE]).unchanged():
            index = read_index(folder / INDEX_FILE)
            files = {folder / inside(name, folder / INDEX_FILE): each for name, each in index.files.items()}
            self.snapshot = Snapshot([folder / INDEX_FILE, *files])
        self.folder, self.weights, self._version = folder, index.weights, index.version
        self.is_export = self.weights is None
        if weights not in (None, self.weights):
            raise BadInput(
                f"weights is {weights}, but {folder} was prepared with {self.weights or 'its own'}: "
                "leave it out, or prepare the model again",
                about="weights",
            )
        with self.snapshot.unchanged():
            for path, entry in files.items():
                _require_size(path, entry.bytes)
            self._hashes = dict(zip(files, digests.of_files(list(files)), strict=True))
            self._identity = index.model
            if index.version == 1:
                self._check_format_1(files)
                self._identity = Identity(
                    None, index.model.sampled, digests.of_values(*self._hashes.values())
                )
            else:
                _require_same(self._hashes, [entry.hash for entry in files.values()])
            self.embeds = read_json(folder / MANIFEST_FILE).get("generation", {}) is None
        if embeds not in (None, self.embeds):
            raise wrong_kind_error(folder, embeds=self.embeds)
        self.text_files = text_files(folder, embeds=self.embeds)

    def read(self, progress: Progress | None) -> FusedModel:
        with self.snapshot.unchanged():
            fused = Fused.read(self.folder)
        # The folder may come from anyone, and its manifest could name any file of this machine.
        place = Path(fused.manifest.weights_folder)
        paths = [place / name for name in fused.manifest.weights]
        if place != self.folder / WEIGHTS_FOLDER or not self._hashes.keys() >= set(paths):
            manifest = self.folder / MANIFEST_FILE
            raise BadInput(f"{manifest} wants weights from outside its folder: prepare the model again")
        weights = KnownFiles(self.snapshot, {path: self._hashes[path] for path in paths})
        if self._version == 1:
            with self.snapshot.unchanged():
                fused = upgraded(fused, disk_cache.digest(*self._hashes.values()), _smoothing)
        return FusedModel(fused, self._identity, weights)

    def _check_format_1(self, files: dict[Path, Entry]) -> None:
        """Its index vouches only for samples. Between them, two kinds of damage can still be seen."""
        paths = list(files)
        samples = digests.remembered("samples", paths, lambda: [*map(digests.sampled, paths)])
        _require_same(dict(zip(paths, samples, strict=True)), [entry.hash for entry in files.values()])

        # Zeros, as an interrupted copy leaves them. A model with an MLP bias could have as many of its own.
        data = self.folder / WEIGHTS_FOLDER / "model.onnx.data"
        can_tell = self.weights in ("int8", "int4") and not read_json(self.folder / "config.json").get(
            "mlp_bias"
        )
        if can_tell and digests.remembered("holes", [data], partial(_has_hole, data)):
            raise _changed(data)

        # Any change since this copy of the folder was first loaded.
        key = disk_cache.digest(self.snapshot.stamps[self.folder / INDEX_FILE], samples)
        if (first := disk_cache.load("files", key)) is None:
            disk_cache.save("files", key, json.dumps(list(self._hashes.values())).encode())
        else:
            _require_same(self._hashes, json.loads(first))


def read_index(path: Path) -> FolderIndex:
    fields = read_json(path)
    match fields:
        case {"format": str(kind), "version": int(version)} if kind == FORMAT and version > VERSION:
            raise Unsupported(
                f"{path.parent} has format version {version}, and this edgeattn reads up to {VERSION}: "
                "update edgeattn"
            )
        case {"version": 1, "model": sampled}:
            fields["model"] = {"content": None, "sampled": sampled, "computation": None}
    damaged = BadInput(f"{path} is damaged, or `edgeattn prepare` did not write it: {_AGAIN}")
    try:
        index: FolderIndex = parse(FolderIndex, {name: fields[name] for name in FolderIndex.__annotations__})
    except (ValueError, TypeError, KeyError):
        raise damaged from None
    known = index.format == FORMAT and index.version >= 1 and index.weights in (None, *WEIGHTS)
    if not known or not {GRAPH_FILE, MANIFEST_FILE} <= index.files.keys():
        raise damaged
    return index


def _smoothing(fused: Fused) -> tuple[str, ...] | None:
    from edgeattn.ort.calibration import calibrated

    try:
        import onnxruntime  # noqa: F401
    except ImportError:
        raise disk_cache.NotNow(
            "calibrating it needs onnxruntime: install that, or prepare it again"
        ) from None
    return calibrated(fused).manifest.smoothing


def _require_size(path: Path, expected: int) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise BadInput(f"{path} is missing: {_AGAIN}") from None
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): check the file and its permissions") from None
    if size != expected:
        raise BadInput(f"{path} has {size} bytes, and was prepared with {expected}: {_AGAIN}")


def _require_same(found: dict[Path, str], expected: list[str]) -> None:
    for (path, actual), wanted in zip(found.items(), expected, strict=True):
        if actual != wanted:
            raise _changed(path)


def _changed(path: Path) -> BadInput:
    return BadInput(f"{path} has changed since it was prepared: {_AGAIN}")


def _has_hole(path: Path) -> bool:
    """Whether format 1's quantized weights hold 60 KiB of zeros that the converter cannot have written.

    It writes that many only as the scales of zero weights, whose codes are a longer run of 0x80 or 0x88.
    """
    with digests.opened(path) as stream:
        runs = groupby(iter(partial(stream.read, 4096), b""))
        fillers = {page[0] for page, run in runs if sum(1 for _ in run) >= 15 and len(set(page)) == 1}
    return 0 in fillers and fillers.isdisjoint((0x80, 0x88))
