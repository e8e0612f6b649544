"""How long a stand-in session takes on made-up feeds, for `auto` to compare backends."""

import gc
from collections.abc import Callable
from typing import Any

import numpy as np

from edgeattn.errors import BadInput, Unsupported
from edgeattn.ort.probes import Probe
from edgeattn.plugin.race import chat_seconds, typical_seconds
from edgeattn.program.manifest import INPUT_IDS, Manifest

_TOKENS, _RUNS = 128, 5


def session_seconds(open_session: Callable[[], Any], manifest: Manifest) -> float:
    """A turn of a chat for a decoder, and one run for any other model."""
    try:
        return _seconds(open_session(), manifest)
    except BadInput as error:  # the made-up feeds are at fault, or the real session will say what is
        raise Unsupported(str(error)) from None
    finally:
        gc.collect()  # a session has no `close`, and must be gone before the next one opens


def _seconds(session: Any, manifest: Manifest) -> float:
    probe = Probe(session, manifest, {}, min(_TOKENS, manifest.context_length or _TOKENS))
    if probe.has_past and any(port.name == INPUT_IDS for port in manifest.inputs):
        return chat_seconds(lambda count: probe.step(np.ones(count, np.int64)), manifest.context_length)
    probe.step(None)
    return typical_seconds(lambda: probe.step(None), _RUNS)
