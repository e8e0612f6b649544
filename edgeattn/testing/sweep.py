"""The stress sweep: a short life of a cache, lived again for each allocation in it, with that one failing."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from edgeattn.errors import BadInput, OutOfMemory, Unsupported
from edgeattn.op import STORAGE, Array, checks
from edgeattn.plugin.choice import choose
from edgeattn.plugin.compiling import Compiles
from edgeattn.plugin.states import KeepsStates
from edgeattn.program.fused import Fused
from edgeattn.testing.compare import Failure, require
from edgeattn.testing.life import (
    AGEING_OPERATIONS,
    OPERATIONS,
    PROGRAM_OPERATIONS,
    RECURRENT_OPERATIONS,
    Life,
    LongLife,
    Operation,
    ProgramLife,
    RecurrentLife,
)


@dataclass(frozen=True)
class Fault:
    operation: str
    allocation: int
    """Which of the operation's allocations failed, from 0."""
    problem: str | None
    """None if it was survived."""
    leaked: int
    """Bytes still held once the manager was closed."""


@dataclass(frozen=True)
class _Record:
    """What an operation did with no fault."""

    operation: Operation
    before: dict[str, bytes]
    result: bytes
    after: dict[str, bytes]


def stress(
    backend: str = "auto", *, kv: str = "int8", threads: int | None = None, model: Path | Fused | None = None
) -> Iterator[Fault]:
    """Each fault, as it is injected. `model` is a prepared folder, in place of made-up layers.

    Without one, a backend that compiles programs also runs a made-up decoder, and a recurrent one if it can.

    To survive one, the error is OutOfMemory, every sequence is bit for bit what it was, a retry and the next
    operation give what they give with no fault, and closing the manager frees everything.
    """
    with TemporaryDirectory(prefix="edgeattn-") as folder:
        fused = Fused.read(model) if isinstance(model, Path) else model
        arguments = (backend, kv, threads, fused, Path(folder) / "cache")
        yield from _sweep(partial(Life, *arguments), OPERATIONS)
        if STORAGE[checks.kv_type(kv)].ages:
            yield from _sweep(partial(LongLife, *arguments), AGEING_OPERATIONS)
        if fused is None and isinstance(chosen := choose(backend, threads, []).backend, Compiles):
            with suppress(Unsupported):  # such a backend would get only the attention
                yield from _sweep(partial(ProgramLife, *arguments), PROGRAM_OPERATIONS)
                if isinstance(chosen, KeepsStates):
                    yield from _sweep(partial(RecurrentLife, *arguments), RECURRENT_OPERATIONS)


def _sweep(begin: Callable[[], Life], operations: Sequence[Operation]) -> Iterator[Fault]:
    _record(begin, operations)  # a backend may tune itself on first use, and round differently from then on
    records = _record(begin, operations)
    for index in range(len(records)):
        for allocation in itertools.count():
            if (fault := _inject(begin, records, index, allocation)) is None:
                break
            yield fault


def _record(begin: Callable[[], Life], operations: Sequence[Operation]) -> list[_Record]:
    records: list[_Record] = []
    with closing(begin()) as life:
        for operation in operations:
            before = records[-1].after if records else {}
            try:
                result = operation.run(life)
            except BadInput:
                if operation.optional and life.has_a_model:
                    continue
                raise
            records.append(_Record(operation, before, _digest(result), _contents(life)))
    require(life.allocator.allocations, "the backend took no memory through the allocator")
    return records


def _inject(begin: Callable[[], Life], records: list[_Record], index: int, allocation: int) -> Fault | None:
    """None if the operation has no such allocation."""
    life, problem = begin(), None
    try:
        with closing(life):
            for earlier in records[:index]:
                earlier.operation.run(life)
            _survive(life, records[index : index + 2], allocation)
        life.allocator.verify(leaks=bool(life.allocator.faults))
    except Exception as error:
        problem = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
        if not life.allocator.faults:
            raise Failure(f"{records[index].operation.name} fails with no fault: {problem}") from error
    if not life.allocator.faults:
        return None
    return Fault(records[index].operation.name, allocation, problem, life.allocator.held)


def _survive(life: Life, records: list[_Record], allocation: int) -> None:
    # From the fault on, memory stays exhausted: undoing the operation must not need any.
    results = []
    with suppress(OutOfMemory), life.allocator.failing(after=allocation):
        results.append(records[0].operation.run(life))
    if not life.allocator.faults:
        return
    if not results:
        _require_contents(life, records[0].before, "is not what it was before the fault")
    for record in records:
        result = results.pop() if results else record.operation.run(life)
        what = f"after the fault, {record.operation.name!r}"
        require(_digest(result) == record.result, f"{what} gave another result than it does with none")
        _require_contents(life, record.after, f"differs, {what}, from a run with none")


def _require_contents(life: Life, right: dict[str, bytes], otherwise: str) -> None:
    contents = _contents(life)
    for name in sorted({*contents, *right}):
        require(contents.get(name) == right.get(name), f"sequence {name} {otherwise}")


def _contents(life: Life) -> dict[str, bytes]:
    return {name: b"%d " % len(cache) + _digest(life.read(name)) for name, cache in life.caches.items()}


def _digest(arrays: list[Array] | None) -> bytes:
    digest = hashlib.sha256()
    for x in arrays or ():
        digest.update(x.tobytes())
    return digest.digest()
