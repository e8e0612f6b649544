"""Our session under onnxruntime's name, which is how it gets under another library."""

import subprocess
import sys
from types import ModuleType

import numpy as np
import onnxruntime
import pytest

import edgeattn
import exports
from chatmodels import write_chat_model
from exports import Loop
from replaced import replaced_onnxruntime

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


def test_replacing_reaches_a_module_that_has_already_imported_the_names(monkeypatch):
    library = ModuleType("library")
    exec("from onnxruntime import InferenceSession, IOBinding", vars(library))
    monkeypatch.setitem(sys.modules, "library", library)
    earlier = exports.plain(NAME)
    with replaced_onnxruntime(backend="reference"):
        session = library.InferenceSession(exports.path(NAME), providers=["CPUExecutionProvider"])
        assert isinstance(session, onnxruntime.InferenceSession) and session.report.backend == "reference"
        for each in (session, earlier):
            assert type(library.IOBinding(each)) is type(each.io_binding())
    (loop := Loop(session, NAME)).step(IDS)
    assert {type(each) for each in loop.past.values()} == {np.ndarray}


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
def test_a_model_that_a_library_optimizes_is_written_and_read_by_onnxruntime(suffix, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / f"model.{suffix}"), 4
    with replaced_onnxruntime():
        onnxruntime.InferenceSession(exports.path(NAME), options)
        written = onnxruntime.InferenceSession(options.optimized_model_filepath)
    assert b"FusedAttention" not in (tmp_path / f"model.{suffix}").read_bytes()
    exports.assert_close(NAME, *(Loop(each, NAME).step(IDS) for each in (written, exports.plain(NAME))))


def test_a_setting_that_a_session_lacks_is_refused_at_once():
    with pytest.raises(edgeattn.BadInput, match="no setting 'budget'"):
        edgeattn.replace_onnxruntime(budget=1)
    assert not issubclass(onnxruntime.InferenceSession, edgeattn.InferenceSession)
