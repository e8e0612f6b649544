"""Text as people save it: UTF-8, or UTF-16 or UTF-32 with a byte order mark, with any line ends."""

import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from edgeattn.errors import BadInput

MAX_TEXT_BYTES = 16 * 2**20
MAX_JSON_BYTES, MAX_JSON_DEPTH = 2**20, 64


def read_text(path: Path) -> str:
    return decoded(read_bytes(path, MAX_TEXT_BYTES), str(path))


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as stream:
            return _up_to(limit, stream, str(path))
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): check its name and permissions") from None


def read_stream(stream: BinaryIO, name: str) -> str:
    return decoded(_up_to(MAX_TEXT_BYTES, stream, name), name)


def decoded(data: bytes, name: str) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise BadInput(
            f"{name} is not UTF-8 or UTF-16 (byte {data[error.start]:#x} on line {line}): save it as UTF-8"
        ) from None
    if "\0" in text:
        raise BadInput(f"{name} holds binary data, not text: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(stream: io.BufferedReader) -> Iterator[str]:
    """Each as soon as it is whole. Bytes that are not text come through, for `checked_text` to refuse."""
    encoding = json.detect_encoding(stream.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    return (line.removesuffix("\n") for line in io.TextIOWrapper(stream, encoding, errors))


def checked_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise BadInput(f"{name} must be a string, not {type(value).__name__}")
    try:
        size = len(value.encode())
    except UnicodeEncodeError as error:
        raise BadInput(f"{name} is not valid Unicode at character {error.start}: pass it as UTF-8") from None
    if size > MAX_TEXT_BYTES:
        raise BadInput(f"{name} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB: shorten it")
    return value


def checked_json(name: str, value: Any) -> Any:
    """A copy, as JSON would give it back."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_dict).encode()
    except RecursionError:
        text = None
    except (TypeError, ValueError) as error:
        raise BadInput(f"{name} is not JSON: {error}", about=name) from None
    if text is not None and len(text) > MAX_JSON_BYTES:
        raise BadInput(f"{name} is larger than the limit of {MAX_JSON_BYTES // 2**20} MiB", about=name)
    level = [value]
    for _ in range(MAX_JSON_DEPTH if text else 0):
        holders = (each.values() if isinstance(each, Mapping) else each for each in level if _nests(each))
        level = [inner for holder in holders for inner in holder]
    if text is None or any(map(_nests, level)):
        raise BadInput(f"{name} is nested deeper than the limit of {MAX_JSON_DEPTH} levels", about=name)
    return json.loads(text)


def _nests(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _up_to(limit: int, stream: BinaryIO, name: str) -> bytes:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise BadInput(f"{name} is larger than the limit of {limit // 2**20} MiB: shorten it")
    return data
