"""Every error that edgeattn raises on purpose. Each message is one line: the cause, then what to do."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of edgeattn's errors."""

    def __init__(self, *message: object, about: str | None = None) -> None:
        """`about` is an argument that the message names, for the command line to spell as its flag."""
        super().__init__(*message)
        self._about = about


class BadInput(Error, ValueError):
    """An argument or a file is not what the call needs."""


class ContextFull(BadInput):
    """There are more tokens than the model's context holds."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed or would pass the budget. Every sequence is as it was."""


class OverBudget(OutOfMemory):
    """It was the user's own limit that refused."""


class Unsupported(Error):
    """The request is valid, but this backend, model or machine cannot serve it."""


class DeviceLost(Error):
    """A device stopped working, and what it held is gone."""


@contextmanager
def desktop_packages(doing: str) -> Iterator[None]:
    """Around imports of what Android lacks."""
    try:
        yield
    except ImportError as error:
        raise Unsupported(
            f"{doing} needs the {error.name} package: install it, or run `edgeattn prepare` on a desktop "
            "and copy its folder here"
        ) from error


@contextmanager
def memory_errors() -> Iterator[None]:
    """What Python or NumPy cannot allocate is OutOfMemory too."""
    try:
        yield
    except OutOfMemory:
        raise
    except MemoryError as error:
        raise OutOfMemory(f"the system refused more memory: {error}") from error
