"""Locks in a forked child."""

import threading

from edgeattn import forks
from forking import in_child


def test_a_lock_that_another_thread_held_is_free_in_the_child():
    lock, held, done = forks.lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait()

    holder = threading.Thread(target=hold)
    holder.start()
    held.wait()
    try:
        assert in_child(lambda: lock.acquire(blocking=False))
        assert not lock.acquire(blocking=False)
    finally:
        done.set()
        holder.join()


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
