"""An onnxruntime session over a fused graph, with onnxruntime's errors put in edgeattn's terms."""

import ctypes
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn import forks
from edgeattn.errors import BadInput, Error, OutOfMemory, Unsupported
from edgeattn.op import Array
from edgeattn.ort.loading import FATAL, open_session
from edgeattn.program.fused import Fused
from edgeattn.snapshot import Snapshot

_NO_MEMORY = re.compile("bad_alloc|bad allocation|failed to allocate|cannot allocate|out of memory", re.I)
_BFLOAT16 = 16  # as ONNX numbers types


class GraphSession:
    """Takes the arguments of `open_session`."""

    def __init__(self, fused: Fused, options: Any, threads: int, **arguments: Any) -> None:
        import onnxruntime

        self._open_session = partial(open_session, fused, options, threads, **arguments)
        self._weights = Snapshot(Path(fused.manifest.weights_folder, name) for name in fused.manifest.weights)
        self._process, self._threads, self._running = os.getpid(), threads, False
        try:
            self._hold(self._open_session())
        except Error:
            raise
        except Exception as error:
            raise translated(error, "onnxruntime cannot load this model") from error
        self.inputs = {each.name: each for each in self.session.get_inputs()}
        self.outputs = {each.name for each in self.session.get_outputs()}
        ports = (*self.session.get_inputs(), *self.session.get_outputs())
        self._has_bfloat16 = any(each.type == "tensor(bfloat16)" for each in ports)
        self._quiet = onnxruntime.RunOptions()
        self._quiet.log_severity_level = FATAL

    def run(self, names: Sequence[str], feeds: Mapping[str, Any], options: Any = None) -> list[Any]:
        """One at a time."""
        if self._process != os.getpid():
            self._after_fork()
        try:
            self._running = True
            if self._has_bfloat16:
                return self._run_bfloat16(names, feeds, options or self._quiet)
            return self.session.run(names, feeds, options or self._quiet)  # type: ignore[no-any-return]
        except Exception as error:
            raise translated(error, "onnxruntime cannot run this model on these inputs") from error
        finally:
            self._running = False

    def _hold(self, session: Any) -> None:
        self.session = session
        forks.leak_in_children(self, self.session)  # its destructor joins its threads

    def _after_fork(self) -> None:
        """Open a new session, if the parent's has lost threads here, and with them any locks that they held.

        Where the weights' files are no longer those that were loaded, the parent's must do, on one thread.
        """
        if self._threads > 1 or self._running:
            with suppress(Exception):
                self._weights.require_unchanged()
                with self._weights.unchanged():
                    session = self._open_session()
                self._hold(session)
        self._process = os.getpid()

    def _run_bfloat16(self, names: Sequence[str], feeds: Mapping[str, Any], options: Any) -> list[Any]:
        """onnxruntime's `run` neither takes nor gives such arrays, so they cross as their bits."""
        import ml_dtypes
        from onnxruntime import OrtValue

        def wrap(x: Array) -> Any:
            if x.dtype != ml_dtypes.bfloat16:
                return OrtValue.ortvalue_from_numpy(x)
            return OrtValue.ortvalue_from_numpy_with_onnx_type(x.view(np.uint16), _BFLOAT16)

        def unwrap(value: Any) -> Any:
            if value.element_type() != _BFLOAT16:
                return value.numpy().copy()
            bits = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
            return np.frombuffer(bits, ml_dtypes.bfloat16).reshape(value.shape()).copy()

        arrays = {name: np.asarray(each, order="C") for name, each in feeds.items()}
        values = {name: wrap(each) for name, each in arrays.items()}
        return [unwrap(each) for each in self.session.run_with_ort_values(names, values, options)]


def translated(error: Exception, what: str) -> Error:
    message = " ".join(str(error).split())
    if isinstance(error, MemoryError) or _NO_MEMORY.search(message):
        return OutOfMemory(
            "the system refused onnxruntime more memory: free some, or feed fewer tokens at once"
        )
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message)
    return (Unsupported if type(error).__name__ == "NotImplemented" else BadInput)(f"{what}: {message}")
