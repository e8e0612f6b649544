"""What `inspect` and `verify` share: from a model's name to an ONNX file and its config."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgeattn.errors import BadInput


@contextmanager
def located(name: str, weights: str | None) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A safetensors model is converted first, into a folder that lasts as long as the block."""
    import edgeattn_models

    source = edgeattn_models.locate(name, progress=True)
    config_file = source.folder / "config.json"
    config = edgeattn_models.read_json(config_file) if config_file.exists() else {}
    if source.onnx is None:
        with tempfile.TemporaryDirectory(prefix="edgeattn-") as folder:
            yield edgeattn_models.convert(source.folder, Path(folder), weights=weights or "int8"), config
    elif weights is not None:
        raise BadInput(
            f"{source.onnx} keeps its own weights: leave --weights out, or name a safetensors model"
        )
    else:
        yield source.onnx, config
