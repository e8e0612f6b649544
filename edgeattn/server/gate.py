"""What every request passes: access, limits, an answer to any error, and an end when its client goes."""

import asyncio
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgeattn.server.access import Access
from edgeattn.server.refusals import Refusal, refusal_of
from edgeattn.server.responses import JsonResponse, event

MAX_BODY_BYTES = 8 * 2**20
MAX_BODY_SECONDS = 30.0
MAX_REQUESTS = 256
"""Running and waiting."""

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Gate:
    """ASGI middleware. The app finds the whole body in `request.state.body`."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._running: set[asyncio.Task[None]] = set()

    def cancel_all(self) -> None:
        for task in self._running:
            task.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, has_begun = Request(scope, receive), False

        async def watched_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await self._admit(request, watched_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = refusal_of(error, f"{request.method} {scope['path']}")
            if has_begun:  # only a stream of events can fail after its start
                await send({"type": "http.response.body", "body": event(refusal.as_json())})
            else:
                response = JsonResponse(refusal.as_json(), refusal.status, _HEADERS.get(refusal.status))
                await response(scope, receive, send)

    async def _admit(self, request: Request, send: Send) -> None:
        self._access.check_origin(request.headers)
        if request.scope["path"] == "/health":
            return await self._app(request.scope, request.receive, send)
        self._access.check_key(request.headers)
        if len(self._running) >= MAX_REQUESTS:
            raise Refusal(429, f"the limit of {MAX_REQUESTS} open requests is reached: retry", "queue_full")
        task = asyncio.create_task(self._serve(request, send))
        self._running.add(task)
        task.add_done_callback(self._running.remove)
        await asyncio.wait([task])
        if task.cancelled():
            raise Refusal(503, "the server is shutting down", "shutting_down")
        return task.result()

    async def _serve(self, request: Request, send: Send) -> None:
        try:
            request.state.body = await asyncio.wait_for(_body(request), MAX_BODY_SECONDS)
        except asyncio.TimeoutError:
            raise Refusal(408, f"the body took longer than the limit of {MAX_BODY_SECONDS:g} s") from None
        work = asyncio.ensure_future(self._app(request.scope, request.receive, send))
        # After the body, all that can be received is the end of the response or of the connection.
        gone = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
            with suppress(asyncio.CancelledError):
                await work


async def _body(request: Request) -> bytearray:
    body = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    async for part in request.stream():
        body += part
        _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"the body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB", "too_large")
