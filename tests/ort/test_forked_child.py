"""What a forked child can do with its parent's models, sessions and caches on the CPU."""

import gc
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import edgeattn
import exports
import gpus
import support
from chatmodels import write_chat_model
from edgeattn.plugin.simple import HostPool
from exports import Loop
from forking import PATIENCE, in_child, paused_thread
from planted import planted

IDS = np.random.default_rng(0).integers(10, 250, (1, 30))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("forked"), hidden_size=256, intermediate_size=512)


def logits(model):
    return model.conversation().feed(IDS[0].tolist())


@contextmanager
def stopped_in_attention(make, use):
    """Gives what `make(backend)` made, while another thread is half way through `use` of it."""
    pauses = []

    class Pausing(HostPool):
        def attend(self, *arguments):
            out = super().attend(*arguments)
            for pause in pauses:
                pause()
            return out

    with planted(Pausing):
        made, expected = make("planted"), use(make("planted"))
        with paused_thread(lambda pause: pauses.append(pause) or use(made)) as parents:
            yield made, expected
    np.testing.assert_array_equal(parents.result(), expected)


def test_children_and_grandchildren_use_close_and_reload_a_model(folder):
    model = edgeattn.load(folder, backend="cpu", threads=3)
    expected = logits(edgeattn.load(folder, backend="cpu", threads=3))

    def use_then_close():
        with model:
            return logits(model)

    def child():
        own = edgeattn.load(folder, backend="cpu", threads=3)
        return logits(model), logits(own), in_child(use_then_close), in_child(model.close) or use_then_close()

    for each in (*in_child(child), logits(model)):
        np.testing.assert_array_equal(each, expected)


def test_a_child_has_as_many_threads_as_it_was_given(folder):
    model = edgeattn.load(folder, backend="cpu", threads=3)
    assert in_child(lambda: (logits(model), len(os.listdir("/proc/self/task")))[1]) >= 3  # noqa: PTH208


@pytest.mark.parametrize("fate", ["removed", "replaced"])
def test_a_child_runs_the_weights_that_its_parent_loaded(fate, tmp_path):
    name = "genai-llama-fp32"
    copy = shutil.copytree(support.export(name), tmp_path / name, copy_function=shutil.copyfile)
    copy.chmod(0o700)
    session = edgeattn.InferenceSession(copy / "model.onnx", backend="cpu", threads=2)
    expected, weights = Loop(session, name).step(IDS), copy / "model.onnx.data"
    size = weights.stat().st_size
    weights.unlink()
    if fate == "replaced":
        weights.write_bytes(bytes(size))
    np.testing.assert_array_equal(in_child(lambda: Loop(session, name).step(IDS)), expected)


def test_a_child_collects_a_session_whose_threads_it_lacks():
    held = [edgeattn.InferenceSession(exports.path("optimum-gpt2"), backend="cpu", threads=4)]
    Loop(held[0], "optimum-gpt2").step(IDS)
    assert in_child(lambda: (held.clear(), gc.collect(), held)[2]) == []


def test_a_child_uses_a_manager_in_which_another_thread_had_a_step_open():
    def make(backend):
        return edgeattn.CacheManager(layers=2, kv_heads=2, head_dim=32, backend=backend)

    def use(manager):
        return gpus.step(manager, manager.new(), 70, layers=2)

    with stopped_in_attention(make, use) as (manager, expected):
        np.testing.assert_array_equal(in_child(lambda: use(manager)), expected)
        assert in_child(lambda: (manager.close(), manager.nbytes)[1]) == 0


def test_a_child_uses_a_model_that_another_thread_was_running(folder):
    with stopped_in_attention(lambda name: edgeattn.load(folder, backend=name), logits) as (model, expected):
        np.testing.assert_array_equal(in_child(lambda: logits(model)), expected)
        in_child(model.close)


def test_a_child_uses_a_session_that_another_thread_was_running():
    name = "optimum-gpt2"

    def make(backend):
        return edgeattn.InferenceSession(exports.path(name), backend=backend, threads=2)

    with stopped_in_attention(make, lambda session: Loop(session, name).step(IDS)) as (session, _):
        other = IDS[:, 5:16]
        result = in_child(lambda: Loop(session, name).step(other))
    exports.assert_close(name, result, Loop(exports.plain(name), name).step(other))


_EXIT = """
import os, sys, edgeattn

model = edgeattn.load(sys.argv[1], backend="cpu", threads=4)
model.conversation().feed([11, 12, 13])
if not os.fork():
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_child_exits_through_the_interpreters_own_shutdown(folder):
    assert subprocess.check_output([sys.executable, "-c", _EXIT, folder], timeout=PATIENCE) == b"7\n"
