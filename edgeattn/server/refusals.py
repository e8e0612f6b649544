"""Errors in OpenAI's shape."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException

from edgeattn.errors import BadInput, ContextFull, Error, OverBudget, Unsupported

_log = logging.getLogger("edgeattn")

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_PARAMETERS = {"json_schema": "response_format", "on_full": None}
"""Where a request's name for something is not the Python API's."""


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def refusal_of(error: Exception, request: str) -> Refusal:
    """`request` is its method and path."""
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.status_code, f"{request:.200}: {error.detail.lower()}", "unknown_url")
        case ContextFull() | OverBudget():
            return Refusal(400, str(error), "context_length_exceeded")
        case BadInput() | Unsupported():
            about = error._about
            return Refusal(400, str(error), param=about and _PARAMETERS.get(about, about))
        case MemoryError():
            return Refusal(503, str(error) or "the system is out of memory", "out_of_memory")
        case Error():
            return Refusal(500, str(error))
    # A bug. Its message may quote the prompt, so only the client sees that.
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error(f"{type(error).__name__} in {request}:\n{frames.rstrip()}")
    return Refusal(500, f"{type(error).__name__}: {error}")
