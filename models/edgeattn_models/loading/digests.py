"""Hashes of a model's files. Saved conversations and prepared folders hold them, so they never change."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from edgeattn.errors import BadInput
from edgeattn.plugin import disk_cache
from edgeattn.snapshot import Snapshot
from edgeattn_models.formats import tensor_spans

T = TypeVar("T")

_CHUNK = 2**20
_PAGE = 4096
_MOST_REMEMBERED = 128


def of_values(*values: Any) -> str:
    """Of JSON, in which a dataclass stands for its fields."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=vars).encode()).hexdigest()


def of_files(paths: Sequence[Path]) -> list[str]:
    """The SHA-256 of each."""
    return remembered("files", paths, lambda: [of_file(path) for path in paths])


def of_file(path: Path) -> str:
    with opened(path) as stream:
        return of_span(stream, 0, os.fstat(stream.fileno()).st_size)


def of_tensors(shards: Sequence[Path], progress: Callable[[int, int], None] | None) -> str:
    """Of each tensor's name, type, shape and bytes, whichever shard holds it."""
    tensors, done, total = {}, 0, sum(path.stat().st_size for path in shards)
    for path in shards:
        with opened(path) as stream:
            for name, dtype, shape, start, end in tensor_spans(stream, path):
                tensors[name] = (dtype, shape, of_span(stream, start, end))
                done += end - start
                if progress is not None and total > _CHUNK:
                    progress(done, total)
    return of_values(tensors)


def sampled(path: Path, samples: int = 256) -> str:
    """Of a file's size and of evenly spaced pages. Format 1 has only these hashes, of 256 pages."""
    with opened(path) as stream:
        size = os.fstat(stream.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        for start in range(0, size, max(size // samples, _PAGE)):
            stream.seek(start)
            digest.update(stream.read(_PAGE))
    return digest.hexdigest()


def sampled_model(samples: Iterable[str], configs: Iterable[Any]) -> str:
    """What format 1 knows a model by: the sampled hashes of its graph and weights, and its configs."""
    parts = [bytes.fromhex(each) for each in samples]
    parts += [hashlib.sha256(json.dumps(each, sort_keys=True).encode()).digest() for each in configs]
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()


def remembered(question: str, paths: Sequence[Path], answer: Callable[[], T]) -> T:
    """What `answer` gives after reading these files, as JSON. Large files are read only once they change.

    They are known by their stamps, which a move keeps. A few pages tell apart read-only images, whose
    builders fix all dates.
    """
    snapshot = Snapshot(paths)
    with snapshot.unchanged():
        if sum(stamp.size for stamp in snapshot.stamps.values() if stamp) <= _CHUNK:
            return answer()
        key = disk_cache.digest(question, *snapshot.stamps.values(), *(sampled(path, 4) for path in paths))
        if key in (answers := _answers()):
            return answers[key]  # type: ignore[no-any-return]
        for path in paths:
            _flush(path)
        found = answer()
    latest = [*_answers().items(), (key, found)][-_MOST_REMEMBERED:]
    disk_cache.save("files", "hashes", json.dumps(dict(latest)).encode())
    return found


class KnownFiles:
    """Files with their hashes, for opening again later."""

    def __init__(self, snapshot: Snapshot, hashes: dict[Path, str]) -> None:
        """`snapshot` was taken before they were hashed."""
        self._snapshot, self.hashes = snapshot, hashes

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around reading them. A file that was touched, or replaced by its copy, is still the same."""
        now = Snapshot(self.hashes)
        with now.unchanged():
            for path, stamp in now.stamps.items():
                if stamp != self._snapshot.stamps[path] and not (
                    stamp and of_file(path) == self.hashes[path]
                ):
                    raise BadInput(f"{path} has changed or gone since the model was loaded: load it again")
            yield


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        stream = path.open("rb")
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): check the file and its permissions") from None
    with stream:
        yield stream


def of_span(stream: BinaryIO, start: int, end: int) -> str:
    digest = hashlib.sha256()
    try:
        stream.seek(start)
        for place in range(start, end, _CHUNK):
            digest.update(stream.read(min(_CHUNK, end - place)))
    except OSError as error:
        raise BadInput(f"cannot read {stream.name} ({error.strerror}): check its disk") from None
    return digest.hexdigest()


def _answers() -> dict[str, Any]:
    return dict(json.loads(disk_cache.load("files", "hashes") or b"{}"))


def _flush(path: Path) -> None:
    """Otherwise a power cut could lose what was hashed, and keep the hash."""
    with suppress(OSError), path.open("rb") as stream:
        os.fsync(stream.fileno())
