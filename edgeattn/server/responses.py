"""JSON on the wire: in one piece, or as server-sent events."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send


def _encoded(content: Any) -> bytes:
    """In ASCII, since an error may quote half of a surrogate pair, and clients split events at U+2028."""
    return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


def event(content: Any) -> bytes:
    return b"data: " + _encoded(content) + b"\n\n"


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _encoded(content)


class EventStream(StreamingResponse):
    """It sends nothing before the first event, so that an early error still has its HTTP status."""

    def __init__(self, events: AsyncGenerator[Any, None]) -> None:
        self._events = events
        super().__init__((), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            self.body_iterator = self._lines(await anext(self._events))
            await self.stream_response(send)

    async def _lines(self, first: Any) -> AsyncGenerator[bytes, None]:
        yield event(first)
        async for each in self._events:
            yield event(each)
        yield b"data: [DONE]\n\n"
