"""A forked child never calls its parent's GPU driver."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import edgeattn
import gpus
from chatmodels import write_chat_model
from edgeattn.plugin import choice
from forking import PATIENCE, in_child

IDS = list(range(10, 30))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("forked"))


def logits(model):
    return model.conversation().feed(IDS)


def test_a_child_is_told_why_and_can_let_go_of_everything(backend, folder):
    held = [
        edgeattn.load(folder, backend=backend.name),
        edgeattn.CacheManager(layers=1, kv_heads=2, head_dim=32, backend=backend.name),
    ]
    x = np.ones((1, 1, 4, 8), np.float32)
    uses = (lambda: logits(held[0]), lambda: gpus.step(held[1], held[1].new(), 5))
    expected = [use() for use in uses]
    news = (
        lambda: edgeattn.load(folder, backend=backend.name),
        lambda: edgeattn.attention(x, x, x, backend=backend.name),
    )

    def child():
        for use in (*uses, *news):
            with pytest.raises(edgeattn.Error, match=r"forked.*spawn"):
                use()
        for each in held:
            each.close()
        return held[1].nbytes

    assert in_child(child) == 0
    in_child(lambda: (held.clear(), gc.collect()))
    for use, before in zip(uses, expected, strict=True):
        np.testing.assert_allclose(use(), before, atol=0.05)


def test_under_auto_a_child_goes_on_on_the_cpu(folder, monkeypatch):
    gpu = gpus.register(monkeypatch, "real_gpu", priority=70)
    monkeypatch.setattr(gpu, "_hardware", "a GPU", raising=False)
    monkeypatch.setattr(choice, "_measure", lambda chosen, race: 1.0 if chosen.backend is gpu else 2.0)
    model = edgeattn.load(folder)

    def child():
        manager = edgeattn.CacheManager(layers=1, kv_heads=1, head_dim=8)
        return logits(model), model.report.backend, manager.backend

    result, *backends = in_child(child)
    assert backends == ["cpu", "cpu"]
    np.testing.assert_array_equal(result, logits(edgeattn.load(folder, backend="cpu")))
    choice._timed.clear()  # the child has left no verdict on disk either
    assert model.report.backend == choice.choose("auto", None, []).name == gpu.name


_EXIT = """
import os, signal, sys, edgeattn

def first_token(model):
    return model.conversation().feed([11, 12, 13]).argmax()

model = edgeattn.load(sys.argv[1], backend=sys.argv[2])
before = first_token(model)
if not os.fork():
    signal.alarm(30)
    own = edgeattn.load(sys.argv[1], backend="cpu", threads=16)  # its threads take over the driver's handles
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]), first_token(model) == before)
"""


def test_a_child_exits_through_the_interpreters_own_shutdown(backend, folder):
    command = [sys.executable, "-c", _EXIT, folder, backend.name]
    assert subprocess.check_output(command, timeout=PATIENCE) == b"7 True\n"
