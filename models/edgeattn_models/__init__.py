"""Find a model's files, and turn a safetensors checkpoint into a standard ONNX decoder or encoder.

Importing this package loads none of onnx, safetensors and huggingface_hub: a phone has none of them.
"""

from collections.abc import Callable
from pathlib import Path

from edgeattn.errors import BadInput, desktop_packages
from edgeattn_models.formats import read_json
from edgeattn_models.layout import TEXT_FILES
from edgeattn_models.source import Source, locate

__all__ = ["TEXT_FILES", "VERSION", "WEIGHTS", "Source", "convert", "locate", "read_json"]

VERSION = 5
"""Goes up whenever `convert` would write other bytes for the same checkpoint."""

WEIGHTS = ("int8", "int4", "float16", "float32")


def convert(
    source_folder: Path,
    target_folder: Path,
    *,
    weights: str,
    progress: Callable[[int, int], None] | None = None,
    embeds: bool = False,
) -> Path:
    """Write `model.onnx` and `model.onnx.data` into an empty folder, and return the graph's path.

    `weights` is one of `WEIGHTS`. `progress` is called with the bytes written and the bytes in all.
    With `embeds`, the checkpoint is an encoder's.
    """
    if weights not in WEIGHTS:
        raise BadInput(f"weights is {weights!r}: choose one of {', '.join(WEIGHTS)}")
    with desktop_packages(f"converting {source_folder}"):
        from edgeattn_models.builder import ModelBuilder
        from edgeattn_models.checkpoint import Checkpoint
        from edgeattn_models.config import read_model
    transformer = read_model(source_folder, embeds=embeds)
    model = ModelBuilder(
        Checkpoint(source_folder), weights, balances=weights.startswith("int"), decodes=not embeds
    )
    transformer.build(model)
    return model.save(target_folder / "model.onnx", progress)
