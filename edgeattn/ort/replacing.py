"""Put the stand-in session under libraries that make their own sessions."""

import inspect
import os
import sys
from collections.abc import Sequence
from typing import Any

from edgeattn.errors import BadInput, desktop_packages
from edgeattn.ort.loading import onnxruntime_session
from edgeattn.ort.session import InferenceSession

_SETTINGS = ("backend", "kv", "threads", "strict", "presents")
_settings: dict[str, Any] = {}


def replace_onnxruntime(**settings: Any) -> None:
    """From now on, `onnxruntime.InferenceSession` gives ours, with these settings and arrays as presents.

    So it does in modules that have already imported the name.
    """
    for name in settings.keys() - set(_SETTINGS):
        raise BadInput(f"a session has no setting {name!r}: it has {', '.join(_SETTINGS)}")
    with desktop_packages("replacing onnxruntime's session"):
        from onnxruntime.capi import onnxruntime_inference_collection as home

    _settings.clear()
    _settings.update({"presents": "arrays"} | settings)
    for module in list(sys.modules.values()):
        names = vars(module) if inspect.ismodule(module) and module is not home else {}
        for name, ours in (("InferenceSession", LibrarySession), ("IOBinding", LibraryBinding)):
            if names.get(name) is getattr(home, name):
                names[name] = ours


class LibrarySession(InferenceSession):
    """What takes the name of onnxruntime's session."""

    def __new__(
        cls, path_or_bytes: Any, sess_options: Any = None, providers: Any = None, *others: Any, **named: Any
    ) -> Any:
        if _is_for_onnxruntime(path_or_bytes, sess_options, providers or ()):
            return onnxruntime_session(path_or_bytes, sess_options, providers, *others, **named)
        return super().__new__(cls)

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **(_settings | named))


class LibraryBinding:
    """What takes the name of onnxruntime's IOBinding: the binding of whichever kind of session it gets."""

    def __new__(cls, session: Any) -> Any:
        return session.io_binding()


def _is_for_onnxruntime(model: Any, options: Any, providers: Sequence[Any]) -> bool:
    """An accelerator of onnxruntime's, a file in its own format, or a session that is to write a model."""
    first = next((each if isinstance(each, str) else each[0] for each in providers), "CPUExecutionProvider")
    own_format = isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".ort")
    writes = bool(getattr(options, "optimized_model_filepath", ""))
    return first != "CPUExecutionProvider" or own_format or writes
