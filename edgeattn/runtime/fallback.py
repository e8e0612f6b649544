"""The model as it was, in onnxruntime, for a run whose feeds break what fusing took for granted."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.errors import BadInput, Error
from edgeattn.graph.fused import Fused
from edgeattn.graph.manifest import Manifest
from edgeattn.runtime.engine import Engine
from edgeattn.runtime.present import Present

_log = logging.getLogger("edgeattn")


class Fallback:
    """It holds the weights a second time, so it is opened by the first run that it can serve."""

    def __init__(self, model: Path | bytes, manifest: Manifest, opener: Callable[[Fused], Engine]) -> None:
        self._model = model if isinstance(model, bytes) else model.absolute()
        self._manifest, self._opener = manifest, opener
        self._files = [Path(manifest.weights_folder, name) for name in manifest.weights]
        self._files += [self._model] if isinstance(self._model, Path) else []
        self._stamps = self._stamped()
        self._engine: Engine | None = None

    def run(self, names: Sequence[str], feeds: Mapping[str, Any], options: Any, why: BadInput) -> list[Any]:
        """Raises `why` if onnxruntime cannot run these feeds either."""
        arrays = {name: np.asarray(x) if type(x) is Present else x for name, x in feeds.items()}
        with suppress(Error, OSError):
            engine = self._engine or self._opened()
            results = engine.run(names, arrays, options)
            if self._engine is None:
                _log.warning(f"feeds like these run in onnxruntime, with no attention fused: {why}")
            self._engine = engine
            return results
        raise why

    def _opened(self) -> Engine:
        from edgeattn.graph import source

        with source.refusing(self._model):
            graph = source.load(self._model).serialize()
        if self._stamped() != self._stamps:
            raise BadInput(f"{self._model!s} has changed since the session was made")
        return self._opener(Fused(graph, replace(self._manifest, attentions=(), caches=())))

    def _stamped(self) -> list[tuple[int, ...]]:
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, self._files)]
