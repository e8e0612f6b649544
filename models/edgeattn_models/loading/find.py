"""What a model's name leads to: its original files, or a folder that `edgeattn prepare` made from them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import edgeattn_models
from edgeattn.progress import Progress
from edgeattn.snapshot import Snapshot
from edgeattn_models.loading.identity import FusedModel
from edgeattn_models.loading.prepared import PreparedFolder, prepared_folder
from edgeattn_models.loading.source_model import SourceModel


class ModelFiles(Protocol):
    folder: Path
    """Where the configs, the tokenizer and the chat template lie."""
    weights: str | None
    """What the model is converted to. None for an ONNX export that keeps its own."""
    is_export: bool
    """Whether another tool is known to have written the graph, which may then contradict the config."""
    embeds: bool
    """Whether it is an embedding model, and not a language model."""
    text_files: Sequence[str]
    """All in `folder` that the model may have beside its graph and its weights."""
    snapshot: Snapshot
    """Of all the model's files, from when it was found. Read them within its `unchanged`."""

    def read(self, progress: Progress | None) -> FusedModel:
        """The model as it was in `snapshot`, converted and fused if need be."""


def find(
    name: str | os.PathLike[str], weights: str | None, *, progress: bool, embeds: bool | None = False
) -> ModelFiles:
    """`progress` shows downloads. `embeds` asks for an embedding model or not, and None takes either."""
    if name and (folder := prepared_folder(name)):
        return PreparedFolder(folder, weights, embeds)
    return SourceModel(edgeattn_models.locate(name, progress=progress, embeds=embeds), weights, embeds)
