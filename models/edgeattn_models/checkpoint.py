"""The tensors of a safetensors checkpoint, whole or sharded, read some rows at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors then asks for by name)
import numpy as np
import safetensors

from edgeattn.errors import BadInput, Unsupported
from edgeattn_models.formats import check_file, safetensors_error
from edgeattn_models.layout import Folder, checkpoint_files
from edgeattn_models.tensor import Floats, Tensor

_VALUES_PER_READ = 1 << 17  # stays in the processor's cache while it is quantized
_READS_PER_OPEN = 32  # the file is mapped, and what was read stays resident until it is closed
# A multimodal checkpoint keeps its text decoder under one of the last two.
_PREFIXES = ("model.language_model.", "language_model.", "model.")


class Checkpoint:
    """Tensors go by their names inside the decoder: `layers.0.mlp.up_proj.weight`, `lm_head.weight`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        for shard in checkpoint_files(Folder(folder)):
            with _open(check_file(folder / shard)) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    self._places[reduce(str.removeprefix, _PREFIXES, name)] = folder / shard, name

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._places:
            raise BadInput(
                f"{self._folder} has no tensor {name}, which its config.json calls for: "
                "check that both belong to the same model"
            )
        path, key = self._places[name]
        with _open(path) as file:
            dtype, found = file.get_slice(key).get_dtype(), file.get_slice(key).get_shape()
        if dtype not in ("BF16", "F16", "F32", "F64"):
            raise Unsupported(f"{key} in {path} is {dtype}: name the model's float checkpoint")
        if found != [*shape]:
            raise BadInput(
                f"{key} in {path} has the shape {found}, but config.json calls for {[*shape]}: "
                "check that both belong to the same model"
            )
        return Tensor(key, shape, lambda: _rows(path, key, shape))


def _rows(path: Path, key: str, shape: tuple[int, ...]) -> Iterator[Floats]:
    step = max(1, _VALUES_PER_READ // math.prod(shape[1:]))
    starts = range(0, shape[0], step)
    for first in range(0, len(starts), _READS_PER_OPEN):
        with _open(path) as file:
            for start in starts[first : first + _READS_PER_OPEN]:
                rows = file.get_slice(key)[start : min(start + step, shape[0])].astype(np.float32)
                if not np.isfinite(rows).all():
                    raise BadInput(f"{key} in {path} holds NaN or infinity: download the model again")
                yield rows


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise safetensors_error(path, error) from None
