"""A cache file's container: an uncompressed .npz with a JSON header. docs/formats.md describes it."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from edgeattn.errors import BadInput, Error
from edgeattn.files import as_path, writing_file
from edgeattn.op import Array

FORMAT, VERSION = "edgeattn cache", 2
_HEADER = "header"


class Saved:
    """An open file. What is wrong with it is raised as ValueError, for `opened` to explain."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, size: int) -> None:
        self.path, self._archive, self.size = path, archive, size
        if f"{_HEADER}.npy" not in archive.namelist():
            raise BadInput(f"{path} is not a saved cache or conversation")
        self.header = json.loads(self.array(_HEADER, np.dtype(np.uint8), None).tobytes())
        if self.header["format"] != FORMAT:
            raise BadInput(f"{path} is not a saved cache or conversation")
        if self.header["version"] > VERSION:
            raise BadInput(
                f"{path} has format version {self.header['version']}, and this edgeattn reads up to "
                f"{VERSION}: update edgeattn"
            )
        if self.header.pop("crc32") != _header_checksum(self.header):
            raise ValueError("its header fails its checksum")

    def array(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> Array:
        """Nothing is allocated on the file's word alone."""
        member = self._archive.getinfo(f"{name}.npy")
        if member.compress_type != zipfile.ZIP_STORED or member.file_size > self.size:
            raise ValueError(f"{name} is compressed or larger than the file")
        with self._archive.open(member) as stream:
            if np.lib.format.read_magic(stream) != (1, 0):
                raise ValueError(f"{name} is not in .npy format 1.0")
            found, transposed, found_type = np.lib.format.read_array_header_1_0(stream)
            if found_type != dtype or transposed or found != (shape or found):
                raise ValueError(f"{name} does not have the type and shape that the header implies")
            return np.frombuffer(stream.read(), dtype).reshape(found)


@contextmanager
def opened(path: Any) -> Iterator[Saved]:
    """All is read through one handle, so it is one version of a file that others may replace."""
    path = as_path(path)
    try:
        stream = path.open("rb")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            yield Saved(path, archive, os.fstat(stream.fileno()).st_size)
    except Error:
        raise
    except zipfile.BadZipFile as error:
        raise BadInput(
            f"{path} is cut short, damaged, or not a saved cache or conversation: {error}"
        ) from error
    except (
        ValueError,
        LookupError,
        TypeError,
        EOFError,
        OSError,
        RuntimeError,
        SyntaxError,
        TokenError,
    ) as error:
        raise BadInput(f"{path} is damaged: {' '.join(str(error).split())}") from error


@contextmanager
def writing(path: Any) -> Iterator[zipfile.ZipFile]:
    """It replaces `path` once it is whole."""
    path = as_path(path)
    try:
        with writing_file(path) as stream, zipfile.ZipFile(stream, "w") as archive:
            yield archive
    except OSError as error:
        raise Error(
            f"cannot save {path}: {error.strerror or error}. Any earlier file there is as it was"
        ) from error


def write_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
        np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def write_header(archive: zipfile.ZipFile, fields: Mapping[str, Any]) -> None:
    header = {"format": FORMAT, "version": VERSION, **fields}
    header["crc32"] = _header_checksum(header)
    write_array(archive, _HEADER, np.frombuffer(json.dumps(header).encode(), np.uint8))


def checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _header_checksum(header: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(header, sort_keys=True).encode())
