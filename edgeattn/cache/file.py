"""A sequence as a file: an uncompressed .npz, which docs/memory.md describes."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from edgeattn.cache.repack import repack
from edgeattn.cache.shelf import Shelf, Table
from edgeattn.cache.store import Store, Tables
from edgeattn.errors import BadInput, Error
from edgeattn.files import writing_file
from edgeattn.op import KV_TYPES, Array
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin import PageLayout
from edgeattn.plugin.plan import PAGE_SIZES

FORMAT, VERSION = "edgeattn cache", 1
_HEADER = "header"


def save(store: Store, tables: Tables, path: Any, notes: Mapping[str, Any] | None) -> None:
    """One layer in memory at a time. `notes` is JSON of the caller's, kept beside the pages."""
    path = _path(path)
    layers = []
    try:
        with writing_file(path) as stream, zipfile.ZipFile(stream, "w") as archive:
            for number, layer in enumerate(store.layers):
                table = tables[layer.shelf]
                pages = store.shelves[layer.shelf].pool.read(layer.number, table.pages)
                _clear_unused(pages, table.length % store.layout.page_size)
                _write(archive, f"layer{number}", pages)
                layers.append({"start": table.start, "first": table.first, "crc32": _checksum(pages)})
            header = {
                "format": FORMAT,
                "version": VERSION,
                "model": _model(store),
                "kv": store.layout.kv,
                "page_size": store.layout.page_size,
                "tokens": tables[0].length,
                "layers": layers,
                "notes": dict(notes or {}),
            }
            header["crc32"] = _header_checksum(header)
            _write(archive, _HEADER, np.frombuffer(json.dumps(header).encode(), np.uint8))
    except OSError as error:
        raise Error(
            f"cannot save {path}: {error.strerror or error}. Any earlier file there is as it was"
        ) from error


def read_notes(path: Any) -> dict[str, Any]:
    with _opened(path) as saved:
        return dict(saved.header["notes"])


def load(store: Store, path: Any) -> Tables:
    """Pages of another type or size are converted. Call it within a change."""
    with _opened(path) as saved:
        header = saved.header
        for name, ours in _model(store).items():
            if (theirs := header["model"][name]) != ours:
                detail = "differs" if name == "rope" else f"is {theirs}, and here it is {ours}"
                raise BadInput(f"{saved.path} is from another model: its {name} {detail}")
        if header["kv"] not in KV_TYPES or header["page_size"] not in PAGE_SIZES:
            raise ValueError("its type of page is unknown")
        if type(header["tokens"]) is not int or not 0 <= header["tokens"] <= MAX_TOKENS:
            raise ValueError(f"it declares {header['tokens']} tokens")
        if header["tokens"] > store.max_tokens:
            raise BadInput(f"{saved.path} has {header['tokens']} tokens, above max_tokens={store.max_tokens}")
        return tuple(_load_shelf(store, index, saved) for index in range(len(store.shelves)))


class _Saved:
    """An open file. What is wrong with it is raised as ValueError, for `_opened` to explain."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self._archive, self.size = path, archive, path.stat().st_size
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
def _opened(path: Any) -> Iterator[_Saved]:
    path = _path(path)
    try:
        stream = path.open("rb")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            yield _Saved(path, archive)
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


def _load_shelf(store: Store, index: int, saved: _Saved) -> Table:
    shelf, header = store.shelves[index], saved.header
    theirs = replace(shelf.layout, kv=header["kv"], page_size=header["page_size"])
    layers = [(number, layer) for number, layer in enumerate(store.layers) if layer.shelf == index]
    length, start, first = (
        header["tokens"],
        *(header["layers"][layers[0][0]][key] for key in ("start", "first")),
    )
    shape = _saved_shape(shelf, theirs, length, start, first, saved.size // len(layers))

    # Our first page may start before theirs. The slots between are filler that nothing reads.
    our_start = start // shelf.layout.page_size * shelf.layout.page_size
    pages = shelf.take(-(-(length - our_start) // shelf.layout.page_size))
    for number, layer in layers:
        records = saved.array(f"layer{number}", theirs.record, shape)
        if _checksum(records) != header["layers"][number]["crc32"]:
            raise ValueError(f"layer {number} fails its checksum")
        if theirs != shelf.layout:
            records = repack(records, np.arange(our_start - start, length - start).clip(0), shelf.layout)
        shelf.pool.write(layer.number, pages, records)
    table = Table(length, our_start, pages, first)
    shelf.mark_written(table, our_start)
    return table


def _saved_shape(
    shelf: Shelf, layout: PageLayout, length: int, start: Any, first: Any, room: int
) -> tuple[int, int]:
    whole = type(start) is type(first) is int
    if not whole or start % layout.page_size or not 0 <= start <= first <= shelf.first_needed(length):
        raise ValueError(f"a layer of {length} tokens cannot start at {start} and {first}")
    pages = -(-(length - start) // layout.page_size)
    if pages * layout.kv_heads * layout.record.itemsize > room:
        raise ValueError(f"it declares {length} tokens, and is too small to hold them")
    return pages, layout.kv_heads


def _model(store: Store) -> dict[str, Any]:
    """What a manager must share with the one that saved."""
    layout = store.layout
    ropes = [layer.rope for layer in store.layers]
    return {
        "layers": layout.layers,
        "kv_heads": layout.kv_heads,
        "head_dim": layout.head_dim,
        "value_dim": layout.value_dim,
        "windows": [layer.window for layer in store.layers],
        # In float32, so that the last bit of another machine's pow() does not matter.
        "rope": [rope and [rope.interleaved, _checksum(np.array(rope.frequencies, "<f4"))] for rope in ropes],
    }


def _clear_unused(pages: Array, slot: int) -> None:
    """Unused slots may hold what is left of another conversation."""
    for field in pages.dtype.names or ():
        if slot and field != "key_offset":
            pages[field][-1, :, slot:] = 0


def _write(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
        np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def _checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _header_checksum(header: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(header, sort_keys=True).encode())


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadInput(f"a cache is saved to and loaded from a path, not {path!r}")
    return Path(path).expanduser()
