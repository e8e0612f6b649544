"""Locks in a forked child."""

import threading
import weakref

from edgeattn import forks
from edgeattn.plugin import HostAllocator, memory
from forking import in_child, paused_thread


def test_a_lock_that_another_thread_held_is_free_in_the_child():
    lock = forks.lock()

    def hold(pause):
        with lock:
            pause()

    with paused_thread(hold):
        assert in_child(lambda: lock.acquire(blocking=False))
        assert not lock.acquire(blocking=False)


def test_a_child_computes_a_cached_property_that_another_thread_was_computing(monkeypatch):
    def compute(pause):
        monkeypatch.setattr(memory, "Mapper", pause)
        HostAllocator()._mapper  # noqa: B018

    with paused_thread(compute):
        monkeypatch.undo()
        assert in_child(lambda: HostAllocator().allocate(2**20, "host").nbytes) == 2**20


def test_only_the_parent_destroys_what_children_leak():
    owners, resource = [threading.Event()], threading.Event()
    forks.leak_in_children(owners[0], resource)
    alive = weakref.ref(resource)
    del resource

    def outlives_its_owner():
        owners.clear()
        return alive() is not None

    assert in_child(outlives_its_owner)
    assert not outlives_its_owner()


def test_the_thread_that_forked_keeps_its_lock():
    lock = forks.lock()

    def taken_by_another_thread():
        taken = []
        other = threading.Thread(target=lambda: taken.append(lock.acquire(blocking=False)))
        other.start()
        other.join()
        lock.release()
        return taken

    with lock:
        assert in_child(taken_by_another_thread) == [False]
