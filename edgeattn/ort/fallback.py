"""The model as it was, in onnxruntime, for a run whose feeds break what fusing took for granted."""

import logging
import mmap
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.errors import BadInput, Error
from edgeattn.ort.graph_session import GraphSession
from edgeattn.ort.present import Present
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Manifest
from edgeattn.snapshot import Snapshot

_log = logging.getLogger("edgeattn")


class Fallback:
    """It holds the weights a second time, so it is opened by the first run that it can serve."""

    def __init__(
        self,
        model: Path | bytes,
        manifest: Manifest,
        files: Sequence[Snapshot],
        opener: Callable[[Fused], GraphSession],
    ) -> None:
        """`files` are the model's, as the session found them."""
        self._model = model if isinstance(model, Path) else _set_aside(model)
        self._manifest, self._files, self._opener = manifest, files, opener
        self._graph_session: GraphSession | None = None

    @property
    def has_run(self) -> bool:
        return self._graph_session is not None

    def run(self, names: Sequence[str], feeds: Mapping[str, Any], options: Any, why: BadInput) -> list[Any]:
        """Raises `why` if onnxruntime cannot run these feeds either."""
        arrays = {name: np.asarray(x) if type(x) is Present else x for name, x in feeds.items()}
        with suppress(Error, OSError):
            graph_session = self._graph_session or self._opened()
            results = graph_session.run(names, arrays, options)
            if self._graph_session is None:
                _log.warning(f"feeds like these run in onnxruntime, with no attention fused: {why}")
            self._graph_session = graph_session
            return results
        raise why

    def _opened(self) -> GraphSession:
        from edgeattn.graph import source

        model = self._model if isinstance(self._model, Path) else self._model[:]
        with source.refusing(model):
            graph = source.load(model).serialize()
        graph_session = self._opener(Fused(graph, replace(self._manifest, attentions=(), caches=())))
        for each in self._files:
            each.require_unchanged()
        return graph_session


def _set_aside(model: bytes) -> mmap.mmap | bytes:
    """In a file with no name, where it takes no memory until it is wanted."""
    with suppress(OSError), tempfile.TemporaryFile() as file:
        file.write(model)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return model
