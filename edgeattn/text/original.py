"""A model's converted and fused forms, made on first use and kept in the cache folder.

Each is `models/NAME-KIND-PLACE-STATE`. PLACE stands for where its source lies, and STATE for the sizes and
times of the source's files: a new state replaces the old.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import edgeattn_models
from edgeattn import graph
from edgeattn.errors import BadInput, Error
from edgeattn.files import cache_folder, writing_folder
from edgeattn.text import digests
from edgeattn.text.engine import Progress
from edgeattn_models import Source

DEFAULT_WEIGHTS = "int8"
_SIZES = "sizes.json"


class Original:
    """An Origin: a checkpoint or an ONNX export."""

    def __init__(self, source: Source, weights: str | None) -> None:
        if source.onnx is not None and weights is not None:
            raise BadInput(
                f"weights is {weights}, but {source.onnx} keeps its own weights: "
                "leave it out, or name a safetensors model",
                about="weights",
            )
        self.source, self.folder = source, source.folder
        self.weights = None if source.onnx else weights or DEFAULT_WEIGHTS

    @cached_property
    def fingerprint(self) -> str:
        return digests.fingerprint(self.source.files)

    def fused(self, progress: Progress | None) -> Path:
        onnx, files = self.onnx(progress)
        place = self.source.onnx or self.folder / str(self.weights)
        fuse = partial(graph.fuse_decoder, onnx)
        return _kept(f"{_title(self.folder)}-fused", place, files, graph.VERSION, fuse)

    def onnx(self, progress: Progress | None) -> tuple[Path, Sequence[Path]]:
        """The standard graph, and all of its files."""
        if self.source.onnx is not None:
            return self.source.onnx, self.source.files
        converting = progress and partial(progress, "Converting the model")
        convert = partial(
            edgeattn_models.convert, self.folder, weights=str(self.weights), progress=converting
        )
        name = f"{_title(self.folder)}-{self.weights}"
        folder = _kept(name, self.folder, self.source.files, edgeattn_models.VERSION, convert)
        return folder / "model.onnx", sorted(folder.iterdir())


def _kept(
    name: str, place: Path, files: Sequence[Path], version: int, make: Callable[[Path], object]
) -> Path:
    state = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    prefix = f"{name}-{_digest(str(place.parent.resolve() / place.name))}-"
    folder = cache_folder().absolute() / "models" / f"{prefix}{_digest(state, version)}"
    if _is_whole(folder):
        return folder
    try:
        for stale in folder.parent.glob(f"{prefix}*"):
            if stale != folder or not _is_whole(stale):
                shutil.rmtree(stale)
        with writing_folder(folder) as draft:
            make(draft)
            (draft / _SIZES).write_text(json.dumps(_sizes(draft)))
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
    return folder


def _is_whole(folder: Path) -> bool:
    """Cleaners of caches remove single files, and a power cut leaves them short."""
    with suppress(OSError, ValueError):
        return bool(json.loads((folder / _SIZES).read_bytes()) == _sizes(folder))
    return False


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _SIZES}


def _title(folder: Path) -> str:
    """For whoever looks into the cache folder. The hub keeps a model in models--OWNER--NAME/snapshots/."""
    name = next((part for part in folder.parts if part.startswith("models--")), folder.name)
    return re.sub(r"[^\w.]+", "_", name.rpartition("--")[2], flags=re.ASCII).strip("._")[:48] or "model"


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]
