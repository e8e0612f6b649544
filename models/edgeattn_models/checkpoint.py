"""The tensors of a safetensors checkpoint, whole or sharded, read some rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from edgeattn.errors import BadInput, Unsupported
from edgeattn_models.formats import TensorSpan, check_file, read_json, safetensors_error, tensor_spans
from edgeattn_models.layout import Folder, checkpoint_files
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import Floats, Tensor, read_rows

# A multimodal checkpoint keeps its text decoder under one of the first two, and a classifier its encoder
# under one of the last four.
_PREFIXES = (
    "model.language_model.",
    "language_model.",
    "model.",
    "bert.",
    "roberta.",
    "mpnet.",
    "distilbert.",
)
_FP8 = "F8_E4M3"
_DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    _FP8: ml_dtypes.float8_e4m3fn,
}


class Checkpoint:
    """Tensors go by their names inside the decoder: `layers.0.mlp.up_proj.weight`, `lm_head.weight`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places = {
            reduce(str.removeprefix, _PREFIXES, span.name): (folder / shard, span)
            for shard in checkpoint_files(Folder(folder))
            for span in _spans(check_file(folder / shard))
        }

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def tensor(self, name: str, *shape: int) -> Tensor:
        path, span = self._find(name)
        if span.shape != [*shape]:
            raise _wrong_shape(path, span, shape)
        tensor = Tensor(span.name, shape, lambda: _rows(path, span, shape))
        return self._scaled(name, tensor) if span.dtype == _FP8 and len(shape) == 2 else tensor

    def _find(self, name: str) -> tuple[Path, TensorSpan]:
        if name not in self._places:
            raise BadInput(
                f"{self._folder} has no tensor {name}, which its config.json calls for: "
                "check that both belong to the same model"
            )
        path, span = self._places[name]
        if span.dtype not in _DTYPES:
            raise Unsupported(f"{span.name} in {path} is {span.dtype}: name the model's float checkpoint")
        return path, span

    def _scaled(self, name: str, matrix: Tensor) -> Tensor:
        """An fp8 matrix has one scale, or one for each block of it."""
        path, span = self._find(f"{name}_scale_inv")
        height, width = matrix.shape if math.prod(span.shape) == 1 else self._fp8_block()
        grid = (-(-matrix.shape[0] // height), -(-matrix.shape[1] // width))
        if grid != (1, 1) and span.shape != [*grid]:
            raise _wrong_shape(path, span, grid)

        def rows() -> Iterator[Floats]:
            scales, at = np.concatenate([*_rows(path, span, grid)]), 0
            for some in matrix.rows():
                yield (
                    some
                    * scales[np.arange(at, at + len(some)) // height].repeat(width, 1)[:, : some.shape[1]]
                )
                at += len(some)

        return replace(matrix, rows=rows)

    def _fp8_block(self) -> tuple[int, ...]:
        path = self._folder / "config.json"
        given = JsonObject(read_json(path), path).section("quantization_config").values
        settings = JsonObject({"weight_block_size": given.get("weight_block_size") or [128, 128]}, path)
        return tuple(map(math.ceil, settings.numbers("weight_block_size", 2)))


def _spans(path: Path) -> list[TensorSpan]:
    """The library checks the header, but cannot read fp8 into NumPy."""
    try:
        with safetensors.safe_open(path, framework="numpy"), path.open("rb") as stream:
            return tensor_spans(stream, path)
    except (safetensors.SafetensorError, OSError) as error:
        raise safetensors_error(path, error) from None


def _rows(path: Path, span: TensorSpan, shape: tuple[int, ...]) -> Iterator[Floats]:
    try:
        for rows in read_rows(path, span.start, _DTYPES[span.dtype], shape):
            if not np.isfinite(rows).all():
                break
            yield rows
        else:
            return
    except (ValueError, OSError) as error:
        raise safetensors_error(path, error) from None
    raise BadInput(f"{span.name} in {path} holds NaN or infinity: download the model again")


def _wrong_shape(path: Path, span: TensorSpan, shape: tuple[int, ...]) -> BadInput:
    return BadInput(
        f"{span.name} in {path} has the shape {span.shape}, but config.json calls for {[*shape]}: "
        "check that both belong to the same model"
    )
