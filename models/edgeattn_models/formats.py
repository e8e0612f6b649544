"""Read the small files of a model folder, and recognise what is often found in a model's place."""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from edgeattn.errors import BadInput, Unsupported

PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_MAX_JSON_BYTES = 64 * 2**20


def read_json(path: Path) -> dict[str, Any]:
    content = _parse_json(path)
    if not isinstance(content, dict):
        raise BadInput(f"{path} does not hold a JSON object: repair it or download it again")
    return content


def read_json_list(path: Path) -> list[Any]:
    content = _parse_json(path)
    if not isinstance(content, list):
        raise BadInput(f"{path} does not hold a JSON list: repair it or download it again")
    return content


def _parse_json(path: Path) -> object:
    """In UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    data = _read(path, _MAX_JSON_BYTES + 1)
    if len(data) > _MAX_JSON_BYTES:
        raise BadInput(f"{path} is larger than the limit of {_MAX_JSON_BYTES >> 20} MiB: download it again")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON ({error}): repair it or download it again") from None


class TensorSpan(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    start: int
    end: int


def tensor_spans(stream: BinaryIO, path: Path) -> list[TensorSpan]:
    """Where each tensor of a safetensors file lies, in order. The library does not tell."""
    try:
        length = int.from_bytes(stream.read(8), "little")
        if length > _MAX_JSON_BYTES:
            raise ValueError("its header is too large")
        spans = [
            TensorSpan(name, each["dtype"], each["shape"], *(8 + length + at for at in each["data_offsets"]))
            for name, each in json.loads(stream.read(length)).items()
            if name != "__metadata__"
        ]
        spans.sort(key=lambda span: (span.start, span.end))
        starts = [*(span.start for span in spans), os.fstat(stream.fileno()).st_size]
        ends = [8 + length, *(span.end for span in spans)]
        if starts != ends or ends != sorted(ends) or any(type(at) is not int for at in starts + ends):
            raise ValueError("its tensors do not fill it")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise safetensors_error(path, error) from None
    return spans


def check_file(path: Path) -> Path:
    """`path`, unless it is missing, empty, a Git LFS pointer or a GGUF file."""
    _read(path, 64)
    return path


def _read(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as stream:
            data = stream.read(min(size, os.fstat(stream.fileno()).st_size or size))
    except FileNotFoundError:
        raise BadInput(f"{path} is missing: copy or download the whole model") from None
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): check the file and its permissions") from None
    if not data:
        raise BadInput(f"{path} is empty: download it again")
    if data.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` there")
    if data.startswith(b"GGUF"):
        raise gguf_error(path)
    return data


def safetensors_error(path: Path, cause: Exception) -> BadInput:
    return BadInput(f"{path} is truncated or is not safetensors ({cause}): download it again")


def gguf_error(place: object) -> Unsupported:
    return Unsupported(f"{place} is in llama.cpp's GGUF format: name the original safetensors model instead")


def pickle_error(place: object) -> Unsupported:
    return Unsupported(
        f"{place} has pickled PyTorch weights, which can run code when loaded: "
        "save the model as safetensors with transformers' save_pretrained"
    )
