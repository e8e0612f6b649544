"""Download from the Hugging Face hub just the files that a model needs, into the hub's own cache.

The cache cannot say whether a file that it lacks exists at all. So each commit's list of files is kept
beside it, and a second start needs no network.
"""

import errno
import json
import os
import posixpath
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from edgeattn.errors import BadInput, Error, Unsupported
from edgeattn_models.address import Address
from edgeattn_models.embedding_files import embedding_files, is_embedding_model
from edgeattn_models.formats import PICKLES, gguf_error, pickle_error, read_json
from edgeattn_models.layout import TEXT_FILES, checkpoint_files, choose_graph, external_files


class Unreachable(Unsupported):
    """The hub did not answer."""


def download(address: Address, *, progress: bool, embeds: bool | None) -> Path:
    """The model's graph, or its checkpoint's folder. `embeds` is as in `locate`."""
    if address.path.lower().endswith(".gguf"):
        raise gguf_error(address)
    if address.path.lower().endswith(PICKLES):
        raise pickle_error(address)
    snapshot = _cached_snapshot(address)
    if snapshot is None:
        return _fetch_model(_online(address, None, progress), embeds)
    with suppress(BadInput, OSError, KeyError, TypeError):
        kept = _Repository(address, set(read_json(_list_path(snapshot))["files"]), snapshot, progress)
        return _fetch_model(kept, embeds)

    # Another program filled the cache, perhaps with a part of the model only.
    cached = None
    with suppress(Error):
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
        cached = _fetch_model(_Repository(address, names, snapshot, progress), embeds)
        if (cached.is_dir() or cached == snapshot / address.path) and _can_chat(snapshot):
            return cached
    try:
        return _fetch_model(_online(address, snapshot, progress), embeds)
    except Unreachable:
        if cached is None:
            raise
        return cached


class _Repository:
    """The folder of a repository that an address points into. Names are relative to that folder."""

    def __init__(self, address: Address, files: set[str], snapshot: Path | None, progress: bool) -> None:
        self.address, self.files, self.snapshot, self._progress = address, files, snapshot, progress
        self.folder, self.file = (
            posixpath.split(address.path) if address.path in files else (address.path, "")
        )
        prefix = f"{self.folder}/" if self.folder else ""
        self.names: Collection[str] = {name.removeprefix(prefix) for name in files if name.startswith(prefix)}
        if not self.names and address.path:
            graphs = ", ".join(sorted(name for name in files if name.endswith(".onnx"))) or "none"
            raise BadInput(f"{address.repo} has no {address.path}: check the name (its ONNX files: {graphs})")

    def has(self, name: str) -> bool:
        return self.full_name(name) in self.files

    def fetch(self, name: str) -> Path:
        name = self.full_name(name)
        if name not in self.files:
            raise BadInput(
                f"{self.address.repo} has no {name}, which the model needs: use another repository"
            )
        if self.snapshot and (self.snapshot / name).is_file():
            return self.snapshot / name
        # The first file settles the commit, so that a push in between cannot mix two models.
        revision = self.snapshot.name if self.snapshot else self.address.revision
        with (
            _asking_hub(self.address),
            _progress_bars(self._progress and not name.endswith((".json", *TEXT_FILES))),
        ):
            path = Path(hf.hf_hub_download(self.address.repo, name, revision=revision))
        self.snapshot = path.parents[name.count("/")]
        return path

    def full_name(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, name))

    def __str__(self) -> str:
        return str(self.address)


def _fetch_model(repository: _Repository, embeds: bool | None) -> Path:
    named = repository.file.lower().endswith(".onnx")
    graph = repository.file if named else choose_graph(repository)
    folder = posixpath.dirname(graph or "")
    above = posixpath.basename(repository.full_name(folder)) == "onnx"
    for place in (folder, posixpath.join(folder, "..")) if above else (folder,):
        top = posixpath.join(place, "")
        for name in filter(repository.has, (top + name for name in TEXT_FILES)):
            repository.fetch(name)
        for name in () if embeds is False else embedding_files(repository, top):
            repository.fetch(name)

    if graph:
        path = repository.fetch(graph)
        for name in external_files(path):
            repository.fetch(posixpath.join(folder, name))
    else:
        from edgeattn_models.config import read_model

        path = repository.fetch("config.json").parent
        # Refuse an unknown architecture before gigabytes, not after.
        read_model(path, embeds=is_embedding_model(path, None) if embeds is None else embeds)
        for name in checkpoint_files(repository):
            repository.fetch(name)
    return path


def _online(address: Address, snapshot: Path | None, progress: bool) -> _Repository:
    with _asking_hub(address):
        info = hf.HfApi().model_info(
            address.repo, revision=snapshot.name if snapshot else address.revision, timeout=15
        )
    files = {sibling.rfilename for sibling in info.siblings or ()}
    with suppress(OSError):  # a torn or absent list only costs a request
        _list_path(Path(str(info.sha))).write_text(json.dumps({"files": sorted(files)}))
    return _Repository(address, files, snapshot, progress)


def _cached_snapshot(address: Address) -> Path | None:
    """By the cache's documented layout: importing `snapshot_download` would slow every start."""
    repository = Path(constants.HF_HUB_CACHE) / f"models--{address.repo.replace('/', '--')}"
    commit = address.revision or "main"
    with suppress(OSError, ValueError):
        commit = (repository / "refs" / commit).read_text().strip()
    snapshot = repository / "snapshots" / commit
    return snapshot if commit and os.path.isdir(snapshot) else None  # noqa: PTH112  (Path's can raise)


def _list_path(snapshot: Path) -> Path:
    return (
        Path(hf.cached_assets_path("edgeattn", subfolder="files-1", assets_dir=constants.HF_ASSETS_CACHE))
        / f"{snapshot.name}.json"
    )


def _can_chat(folder: Path) -> bool:
    if not (folder / "tokenizer.json").exists():
        return False
    settings = read_json(folder / "tokenizer_config.json")
    return "chat_template" in settings or (folder / "chat_template.jinja").exists()


@contextmanager
def _progress_bars(show: bool) -> Iterator[None]:
    hide = not show and not are_progress_bars_disabled() and constants.HF_HUB_DISABLE_PROGRESS_BARS is None
    if hide:
        disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            enable_progress_bars()


@contextmanager
def _asking_hub(address: Address) -> Iterator[None]:
    """Turn the hub's many-line errors into one line."""
    try:
        yield
    except errors.GatedRepoError:
        raise BadInput(
            f"{address.repo} is gated: accept its terms at https://huggingface.co/{address.repo}, "
            "then run `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise BadInput(
            f"{address.repo} has no revision {address.revision!r}: name a branch, tag or commit"
        ) from None
    except Exception as error:  # the HTTP library's errors share no base with the hub's, and vary by version
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (400, 401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise BadInput(
                f"{address} is not a path here, nor a model that the hub will serve: check the name, "
                "or run `hf auth login` if it is private"
            ) from None
        if (isinstance(cause, OSError) and cause.filename) or getattr(cause, "errno", None) == errno.ENOSPC:
            raise Error(
                f"cannot store {address} ({cause}): make room, or set HF_HOME to another folder"
            ) from None
        reason = f"HTTP {status}" if status else str(cause).partition("\n")[0][:80] or type(cause).__name__
        if isinstance(cause, errors.OfflineModeIsEnabled):
            reason = "HF_HUB_OFFLINE is set"
        raise Unreachable(
            f"cannot reach the hub for {address} ({reason}): connect to the network, or name a local folder"
        ) from None
