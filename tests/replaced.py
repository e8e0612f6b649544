"""For tests of our session in onnxruntime's place."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

from onnxruntime.capi import onnxruntime_inference_collection as home

import edgeattn
from edgeattn.ort.caches import Kept
from edgeattn.ort.replacing import LibraryBinding, LibrarySession


@contextmanager
def replaced_onnxruntime(**settings):
    edgeattn.replace_onnxruntime(**settings)
    try:
        yield
    finally:
        for names in [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]:
            for name, ours in (("InferenceSession", LibrarySession), ("IOBinding", LibraryBinding)):
                if names.get(name) is ours:
                    names[name] = getattr(home, name)


@contextmanager
def copied_rows():
    """The tokens of each row that is copied from an array into a cache."""
    counts, copy = [], Kept._copied

    def counted(kept, given, tokens):
        counts.extend(filter(None, tokens))
        return copy(kept, given, tokens)

    with patch.object(Kept, "_copied", counted):
        yield counts
