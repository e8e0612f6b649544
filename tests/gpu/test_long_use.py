"""The host keeps nothing for a turn that is over."""

import gc
import linecache
from collections import Counter
from contextlib import closing

import pytest

import edgeattn
from chatmodels import write_chat_model


def census():
    """Live objects by type, and generated modules, which the collector does not see."""
    for _ in range(3):  # each pass stops tracking one more level of nested tuples
        gc.collect()
    return Counter(type(each).__name__ for each in gc.get_objects()) + Counter(sources=len(linecache.cache))


@pytest.mark.parametrize("offload", ["model", "attention"])
def test_turns_leave_no_objects_behind(backend, offload, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEATTN_GPU_OFFLOAD", offload)
    turns = 8

    def talk():
        with closing(model.conversation()) as chat:
            for _ in range(turns):
                chat.feed([11, 12, 13])
                chat.feed([14])

    with edgeattn.load(write_chat_model(tmp_path), backend=backend.name) as model:
        assert model.report.on_device == (offload == "model")
        talk()
        census()  # the first fills caches of Python's own
        before, recordings = census(), backend.counts["recordings"]
        talk()
        grown = census() - before
    assert backend.counts["recordings"] >= recordings + turns
    assert not {name: count for name, count in grown.items() if count >= turns}
