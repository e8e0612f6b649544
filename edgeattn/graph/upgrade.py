"""Give a fused decoder of format 1 all that today's fuser writes, so that nothing else knows that format."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeAlias

from edgeattn import graph
from edgeattn.graph import format1
from edgeattn.plugin import disk_cache
from edgeattn.program.fused import Fused, Lowered
from edgeattn.program.manifest import Generation
from edgeattn.program.typed import parse

_log = logging.getLogger("edgeattn")

Calibrate: TypeAlias = Callable[[Fused], tuple[str, ...] | None]
"""Finds `Manifest.smoothing`. Raises disk_cache.NotNow if this machine cannot run the graph."""


def upgraded(fused: Fused, content: str, calibrate: Calibrate) -> Fused:
    """What is found is remembered under `content`, a digest of all the model's files."""
    if (generation := fused.manifest.generation) is None:
        return fused
    key = disk_cache.digest(content, graph.VERSION)
    found = disk_cache.remembered("upgrades", key, lambda: _from_graph(fused, generation))
    manifest = replace(fused.manifest, generation=parse(Generation, found["generation"]))
    if manifest.smoothing is None:
        try:
            smoothing = disk_cache.remembered("smoothing", content, lambda: calibrate(fused))
            manifest = replace(manifest, smoothing=tuple(smoothing))
        except disk_cache.NotNow as reason:
            _log.warning("an int8 cache is less exact with this folder, because %s", reason)
    lowered = fused.lowered and Lowered(found["program"].encode(), fused.lowered.constants)
    return Fused(fused.graph, manifest, lowered)


def _from_graph(fused: Fused, generation: Generation) -> dict[str, Any]:
    from edgeattn.graph.feeds import derive_feeds

    generation = replace(generation, rope_switch=format1.rope_switch(fused))
    if fused.lowered is None:
        return {"generation": asdict(generation)}
    program = format1.with_quantization(format1.read_program(fused.lowered), fused.graph)
    lowered = Lowered.of(program, fused.lowered.constants)
    feeds = derive_feeds(lowered, replace(fused.manifest, generation=generation))
    return {"generation": asdict(replace(generation, feeds=feeds)), "program": lowered.json.decode()}
