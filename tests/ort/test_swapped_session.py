"""Our session under onnxruntime's name, which is how it gets under another library."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import edgeattn
import exports
from chatmodels import write_chat_model
from exports import Loop

NAME = "optimum-gpt2"
IDS = np.random.default_rng(0).integers(10, 250, (1, 12))


@pytest.mark.parametrize("options", [None, onnxruntime.SessionOptions()], ids=["no options", "options"])
def test_the_swapped_class_gives_a_fused_session(options, monkeypatch):
    expected = Loop(exports.plain(NAME), NAME).step(IDS)
    monkeypatch.setattr(onnxruntime, "InferenceSession", edgeattn.InferenceSession)
    session = onnxruntime.InferenceSession(exports.path(NAME), options, providers=["CPUExecutionProvider"])
    assert session.report.fused
    exports.assert_close(NAME, Loop(session, NAME).step(IDS), expected)


_FIRST = """
import sys, onnxruntime

onnxruntime.InferenceSession = lambda *given, **named: edgeattn.InferenceSession(*given, **named)
import edgeattn

print(edgeattn.load(sys.argv[1], backend="cpu").conversation().feed([11, 12, 13]).argmax())
"""


def test_a_model_loads_if_the_swap_came_before_our_imports(tmp_path):
    expected = edgeattn.load(write_chat_model(tmp_path), backend="cpu").conversation().feed([11, 12, 13])
    printed = subprocess.check_output([sys.executable, "-c", _FIRST, tmp_path], timeout=60)
    assert int(printed) == expected.argmax()
