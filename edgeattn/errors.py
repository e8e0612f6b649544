"""Every error that edgeattn raises on purpose. Each message is one line: the cause, then what to do."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of edgeattn's errors."""


class BadInput(Error, ValueError):
    """An argument or a file is not what the call needs."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed or would pass the budget. Every sequence is as it was."""


class Unsupported(Error):
    """The request is valid, but this backend, model or machine cannot serve it."""


class DeviceLost(Error):
    """A device stopped working, and what it held is gone."""


@contextmanager
def memory_errors() -> Iterator[None]:
    """What Python or NumPy cannot allocate is OutOfMemory too."""
    try:
        yield
    except OutOfMemory:
        raise
    except MemoryError as error:
        raise OutOfMemory(f"the system refused more memory: {error}") from error
