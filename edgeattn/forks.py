"""What a forked child needs. It inherits all of its parent's objects, but only the thread that forked."""

import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def lock() -> "threading.RLock":
    """A re-entrant lock that is free in a forked child, unless the thread that forked holds it.

    The child finds what the lock guards as the holder left it, at whichever line it had reached.
    """
    made = threading.RLock()
    _locks.add(made)
    return made


def in_every_child(function: Callable[[], object]) -> None:
    """Call it right after each fork, on systems that have one."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def leak_in_children(owner: object, resource: object) -> None:
    """`resource` lives as long as `owner`, and in a forked child forever. It must not refer to `owner`.

    This is for native objects whose destructors wait for the parent's threads, or call its GPU driver.
    """
    weakref.finalize(owner, _leak_if_inherited, resource, os.getpid())


def leak(resource: object) -> None:
    """Its destructor never runs, not even at exit, when Python clears every global."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))


def skip_inherited_exit_handlers() -> None:
    """In a child: at exit, after Python's own shutdown, leave out the C handlers that are registered so far.

    Mesa's joins its threads, whose handles may by then name the child's. multiprocessing skips them too.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # only glibc tells a handler the exit status
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)  # the last to be registered runs first


def _leak_if_inherited(resource: object, process: int) -> None:
    if os.getpid() != process:
        leak(resource)


def _cached_property_locks() -> Iterator[Any]:
    """Before Python 3.12, all instances of a class compute a cached property under one lock."""
    if sys.version_info < (3, 12):
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("edgeattn")]
        values = (value for module in modules if module for value in vars(module).values())
        members = (member for value in values if isinstance(value, type) for member in vars(value).values())
        yield from (vars(each)["lock"] for each in members if isinstance(each, functools.cached_property))


def _free_locks() -> None:
    for each in (*_locks, *_cached_property_locks()):
        if each.acquire(blocking=False):
            each.release()
        else:
            each._at_fork_reinit()  # as `logging` does; a wrapper in Python could be interrupted half way


in_every_child(_free_locks)
