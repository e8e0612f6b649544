"""One thread writes all of a model's answers that are read with `async for`, so that they share steps."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from edgeattn import forks
from edgeattn.decode.scheduler import Scheduler
from edgeattn.text.generating import Job, JobBatch
from edgeattn.text.parsing import Delta

Listener: TypeAlias = Callable[[Delta | Exception | None], None]
"""Called on that thread. None, or an error, comes last, once the job has let go of everything."""


class Background:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._lock = forks.lock()
        self._orders: deque[tuple[Job, Listener | None]] = deque()
        self._news = threading.Event()
        self._thread: threading.Thread | None = None
        """It lives only while there is work."""

    def start(self, job: Job, listener: Listener) -> None:
        self._order(job, listener)

    def stop(self, job: Job) -> None:
        """After the step that is running."""
        self._order(job, None)

    def _order(self, job: Job, listener: Listener | None) -> None:
        with self._lock:
            self._orders.append((job, listener))
            self._news.set()
            if self._thread is None or not self._thread.is_alive():  # as in a forked child
                self._thread = threading.Thread(target=self._work, name="edgeattn answers")
                self._thread.start()

    def _work(self) -> None:
        batch, listeners = JobBatch(self.scheduler), dict[Job, Listener]()

        def end(job: Job, error: Exception | None) -> None:
            try:
                batch.abandon(job)
            finally:
                listeners.pop(job)(error)

        while True:
            self._news.clear()
            while self._orders:
                job, listener = self._orders.popleft()
                if listener is not None:
                    batch.jobs[job], listeners[job] = None, listener
                elif job in listeners:
                    end(job, None)
            try:
                for job, item in batch.advance():
                    (listeners[job] if isinstance(item, Delta) else listeners.pop(job))(item)
                batch.wait(self._news)
            except Exception as error:
                for job in list(listeners):
                    end(job, error)
            if not threading.main_thread().is_alive():
                for job in list(listeners):
                    end(job, None)
            with self._lock:
                if not listeners and not self._orders:
                    self._thread = None
                    return
