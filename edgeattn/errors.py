"""Every error that edgeattn raises on purpose. Each message is one line: the cause, then what to do."""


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
