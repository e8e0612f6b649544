"""The tensors of a safetensors checkpoint, whole or sharded, read some rows at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors then asks for by name)
import numpy as np
import safetensors
from numpy.typing import NDArray

from edgeattn.errors import BadInput, Unsupported
from edgeattn_models.formats import check_file
from edgeattn_models.layout import Folder, checkpoint_files

_VALUES_PER_READ = 1 << 20
# A multimodal checkpoint keeps its text decoder under one of the last two.
_PREFIXES = ("model.language_model.", "language_model.", "model.")


@dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def rows(self) -> Iterator[NDArray[np.float32]]:
        step = max(1, _VALUES_PER_READ // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            # Opened anew each time, so that the pages already read do not stay in our address space.
            with _open(self.path) as file:
                rows = file.get_slice(self.name)[start : min(start + step, self.shape[0])].astype(np.float32)
            if not np.isfinite(rows).all():
                raise BadInput(f"{self.name} in {self.path} holds NaN or infinity: download the model again")
            yield rows


class Checkpoint:
    """Tensors go by their names inside the decoder: `layers.0.mlp.up_proj.weight`, `lm_head.weight`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, Tensor] = {}
        for shard in checkpoint_files(Folder(folder)):
            with _open(check_file(folder / shard)) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    view = file.get_slice(name)
                    short = name
                    for prefix in _PREFIXES:
                        short = short.removeprefix(prefix)
                    self._tensors[short] = Tensor(
                        folder / shard, name, (*view.get_shape(),), view.get_dtype()
                    )

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._tensors:
            raise BadInput(
                f"{self._folder} has no tensor {name}, which its config.json calls for: "
                "check that both belong to the same model"
            )
        tensor = self._tensors[name]
        if tensor.dtype not in ("BF16", "F16", "F32", "F64"):
            raise Unsupported(f"{name} in {tensor.path} is {tensor.dtype}: name the model's float checkpoint")
        if tensor.shape != shape:
            raise BadInput(
                f"{name} in {tensor.path} has the shape {list(tensor.shape)}, but config.json calls for "
                f"{list(shape)}: check that both belong to the same model"
            )
        return tensor


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise BadInput(f"{path} is truncated or is not safetensors ({error}): download it again") from None
