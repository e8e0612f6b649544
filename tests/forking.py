"""Run a function in a forked child."""

import multiprocessing
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

PATIENCE = 60  # seconds, after which the child counts as hung


def in_child(work):
    """What `work` returns or raises there. The test fails if the child hangs or dies."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def report():
        try:
            sender.send((work(), None))
        except BaseException as error:
            sender.send((None, error))

    child = context.Process(target=report)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, for any fork with threads
        child.start()
    sender.close()
    try:
        if not receiver.poll(PATIENCE):
            pytest.fail("the child hangs")
        result, error = receiver.recv()
        child.join(PATIENCE)
        assert child.exitcode == 0
    finally:
        child.kill()
        child.join()
        receiver.close()
    if error is not None:
        raise error
    return result


@contextmanager
def paused_thread(work):
    """Another thread runs `work(pause)`, and stays in its first `pause()` for the block. Gives its Future."""
    reached, released = threading.Event(), threading.Event()

    def pause():
        if not reached.is_set():
            reached.set()
            released.wait()

    with ThreadPoolExecutor(1) as threads:
        future = threads.submit(work, pause)
        try:
            assert reached.wait(PATIENCE)
            yield future
        finally:
            released.set()
    future.result()
