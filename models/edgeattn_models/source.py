"""From what a user typed to a model's files on this machine."""

import os
from dataclasses import dataclass
from pathlib import Path

from edgeattn.errors import BadInput, desktop_packages
from edgeattn_models.address import parse_address
from edgeattn_models.formats import PICKLES, check_file, pickle_error
from edgeattn_models.layout import GENAI_CONFIG, Folder, checkpoint_files, choose_graph, external_files

_CONFIGS = ("config.json", GENAI_CONFIG)


@dataclass(frozen=True)
class Source:
    folder: Path
    """Where the configs, the tokenizer and the chat template lie."""
    onnx: Path | None
    """The graph, or None for a safetensors checkpoint."""
    files: tuple[Path, ...]
    """The graph, configs and weights. When one of them changes, it is another model."""


def locate(name: str | os.PathLike[str], *, progress: bool, embeds: bool | None = False) -> Source:
    """Find a folder, a file or a model on the hub, and download what is missing. A path wins over a name.

    `embeds` says whether an embedding model is wanted or a language model. With None, either will do.
    """
    text = os.fspath(name)
    if not text.strip():
        raise BadInput("the model's name is empty: give a hub name, a folder or an .onnx file")
    path = Path(os.path.expanduser(text))  # noqa: PTH111  (Path's raises for an unknown ~user)
    if not os.path.exists(path):  # noqa: PTH110  (Path's raises for a name that is too long)
        address = parse_address(text) if isinstance(name, str) else None
        if address is None:
            raise BadInput(
                f"{text!r} does not exist: give a folder, an .onnx file or a hub name (owner/model)"
            )
        with desktop_packages(f"{text} is not a path here, and downloading"):
            from edgeattn_models.hub import download
        path = download(address, progress=progress, embeds=embeds)
    try:
        return _in_folder(path.absolute()) if path.is_dir() else _of_file(path.absolute())
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): check it and its permissions") from None


def _in_folder(folder: Path) -> Source:
    listing = Folder(folder)
    if graph := choose_graph(listing):
        return _of_graph(folder / graph, folder)
    names = [*checkpoint_files(listing), "config.json"]
    return Source(folder, None, tuple(check_file(folder / name) for name in names))


def _of_file(path: Path) -> Source:
    suffix = check_file(path).suffix.lower()
    if suffix in (".safetensors", ".json"):
        return _in_folder(path.parent)
    if suffix in PICKLES:
        raise pickle_error(path)
    return _of_graph(path, path.parent)


def _of_graph(graph: Path, named: Path) -> Source:
    weights = [check_file(graph.parent / name) for name in external_files(graph)]
    # Hub repositories keep their graphs in onnx/, and everything else above it.
    places = (graph.parent, graph.parent.parent) if graph.parent.name == "onnx" else (named,)
    marks = ("tokenizer.json", *_CONFIGS)
    folder = next((place for mark in marks for place in places if (place / mark).exists()), graph.parent)
    configs = [folder / name for name in _CONFIGS if (folder / name).exists()]
    return Source(folder, graph, (graph, *weights, *configs))
