"""What a forked child needs. It inherits all of its parent's objects, but only the thread that forked."""

import os
import threading
import weakref
from typing import Any

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def lock() -> "threading.RLock":
    """A re-entrant lock that is free in a forked child, unless the thread that forked holds it.

    The child finds what the lock guards as the holder left it, just as after a KeyboardInterrupt.
    """
    made = threading.RLock()
    _locks.add(made)
    return made


def _free_locks() -> None:
    for each in _locks:
        if each.acquire(blocking=False):
            each.release()
        else:
            each._at_fork_reinit()  # as `logging` does; a wrapper in Python could be interrupted half way


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)
