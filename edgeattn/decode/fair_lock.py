"""A re-entrant lock that threads get in the order in which they asked for it.

A plain one goes back to a thread that releases it and asks again, before any that waits has woken.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from edgeattn import forks

_fair_locks: "weakref.WeakSet[FairLock]" = weakref.WeakSet()


class FairLock:
    """For `with` only. Its two methods are properties that give the inner lock's own wherever they can.

    Those are in C, so Ctrl-C cannot strike between them and the block, and leave the lock held.
    """

    def __init__(self) -> None:
        self._lock: Any = forks.lock()
        self.queue: dict[int, threading.Lock] = {}
        """By thread: a lock that it holds for as long as it waits."""
        _fair_locks.add(self)

    @property
    def __enter__(self) -> Callable[[], object]:
        # A finalizer or a signal handler may ask while its thread is in the queue.
        again = self._lock._is_owned() or threading.get_ident() in self.queue
        enter: Callable[[], object] = self._lock.__enter__ if again else self._acquire_in_turn
        return enter

    @property
    def __exit__(self) -> Callable[..., None]:
        leave: Callable[..., None] = self._lock.__exit__
        return leave

    def _acquire_in_turn(self) -> None:
        try:
            if self.queue or not self._lock.acquire(blocking=False):
                with (waiting := threading.Lock()):
                    ahead = self.queue.copy()
                    self.queue[threading.get_ident()] = waiting
                    for each in ahead.values():
                        with each:
                            pass
                    self._lock.acquire()
                    del self.queue[threading.get_ident()]
        except BaseException:
            if self._lock._is_owned():
                self._lock.release()
            self.queue.pop(threading.get_ident(), None)
            raise


def _empty_queues() -> None:
    for each in _fair_locks:
        each.queue.clear()


forks.in_every_child(_empty_queues)
