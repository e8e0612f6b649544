"""An answer as its reader sees it: with `for` or `async for`, as text or as deltas."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

from edgeattn.decode.scheduler import Scheduler
from edgeattn.errors import BadInput
from edgeattn.op import checks
from edgeattn.text.answer import Answer, Stats
from edgeattn.text.background import Background
from edgeattn.text.generating import Job, Steps
from edgeattn.text.logprobs import Logprob
from edgeattn.text.parsing import Delta
from edgeattn.text.tools.described import ToolCall

if TYPE_CHECKING:
    import asyncio


def _alone(scheduler: Scheduler, steps: Steps) -> Generator[Delta, None, None]:
    """A token is asked for only when the reader wants more."""
    with closing(steps):
        for item in steps:
            if isinstance(item, Delta):
                yield item
                continue
            try:
                scheduler.wait((item,))
            except Exception as error:
                steps.throw(error)


class _Mailbox:
    """From the background thread to an event loop."""

    def __init__(self, interval: float) -> None:
        import asyncio

        self._interval, self._sent_at = interval, -math.inf
        self._held: list[Delta] = []
        self._loop = asyncio.get_running_loop()
        self.queue: asyncio.Queue[Delta | Exception | None] = asyncio.Queue()
        self.ended = threading.Event()
        self.is_read = False

    def post(self, item: Delta | Exception | None) -> None:
        if isinstance(item, Delta):
            self._held.append(item)
            if time.monotonic() - self._sent_at < self._interval:
                return
        if self._held:
            text, reasoning, calls, logprobs = zip(*self._held, strict=True)
            self._send(
                Delta("".join(text), "".join(reasoning), tuple(chain(*calls)), tuple(chain(*logprobs)))
            )
            self._held, self._sent_at = [], time.monotonic()
        if not isinstance(item, Delta):
            self.ended.set()
            self._send(item)

    def _send(self, item: Delta | Exception | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.queue.put_nowait, item)

    async def take(self) -> Delta | None:
        if self.is_read:
            return None
        item = await self.queue.get()
        self.is_read = not isinstance(item, Delta)
        if isinstance(item, Exception):
            raise item
        return item


class Deltas(Iterator[Delta]):
    """With `for`, the model works only while it is read. With `async for`, it works ahead on a thread."""

    def __init__(self, background: Background, job: Job) -> None:
        self._background, self._job = background, job
        self._alone: Generator[Delta, None, None] | None = None
        self._mailbox: _Mailbox | None = None
        self.interval = 0.0

    def __next__(self) -> Delta:
        if self._alone is None:
            if self._mailbox is not None:
                raise BadInput("this answer is being read with `async for`: read it in one way")
            self._alone = _alone(self._background.scheduler, self._job.steps)
        return next(self._alone)

    def __aiter__(self) -> Deltas:
        return self

    async def __anext__(self) -> Delta:
        if self._mailbox is None:
            if self._alone is not None:
                raise BadInput("this answer is being read with `for`: read it in one way")
            self._mailbox = _Mailbox(self.interval)
            self._background.start(self._job, self._mailbox.post)
            weakref.finalize(self, self._stop, self._background, self._job, self._mailbox).atexit = False
        try:
            delta = await self._mailbox.take()
        except BaseException:  # as when the task is cancelled
            self._stop(self._background, self._job, self._mailbox)
            raise
        if delta is None:
            raise StopAsyncIteration
        return delta

    def close(self) -> None:
        if self._mailbox is None:
            (self._alone or self._job.steps).close()
            return
        self._stop(self._background, self._job, self._mailbox)
        self._mailbox.ended.wait()
        self._mailbox.is_read = True

    async def aclose(self) -> None:
        if self._mailbox is None:
            return self.close()
        self._stop(self._background, self._job, self._mailbox)
        if not self._mailbox.ended.is_set():
            import asyncio

            await asyncio.to_thread(self._mailbox.ended.wait)
        self._mailbox.is_read = True
        return None

    @staticmethod
    def _stop(background: Background, job: Job, mailbox: _Mailbox) -> None:
        if not mailbox.ended.is_set():
            background.stop(job)


class Stream(Iterator[str]):
    """An answer's text, piece by piece. Its reasoning and its calls to tools are kept apart."""

    def __init__(self, deltas: Deltas, answer: Answer) -> None:
        self._deltas, self._answer = deltas, answer

    def __next__(self) -> str:
        while not (text := next(self._deltas).text):
            pass
        return text

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> str:
        while not (text := (await anext(self._deltas)).text):
            pass
        return text

    def deltas(self, *, interval: float = 0.0) -> Deltas:
        """The same answer, with the reasoning, calls and logprobs as they come.

        With `async for`, those that come within `interval` seconds of the last are joined to the next.
        """
        self._deltas.interval = checks.number("interval", interval)
        return self._deltas

    def close(self) -> None:
        self._deltas.close()

    async def aclose(self) -> None:
        await self._deltas.aclose()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Stream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @property
    def text(self) -> str:
        """All of the pieces so far."""
        return self._answer.so_far.text

    @property
    def reasoning(self) -> str:
        return self._answer.so_far.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return list(self._answer.so_far.tool_calls)

    @property
    def message(self) -> dict[str, Any]:
        """All three, as the next prompt's messages take them."""
        return self._answer.so_far.message

    @property
    def logprobs(self) -> list[Logprob]:
        """One for each of `tokens`, if they were asked for."""
        return list(self._answer.logprobs)

    @property
    def tokens(self) -> list[int]:
        """Those drawn so far, without a stop token."""
        tokens: list[int] = self._answer.tokens[self.stats.prompt_tokens :].tolist()
        return tokens

    @property
    def stats(self) -> Stats:
        return self._answer.stats
