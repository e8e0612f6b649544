"""Fuse any model, keeping its inputs and outputs as they are."""

from dataclasses import replace
from pathlib import Path

from edgeattn.graph import source
from edgeattn.graph.rewrite import Rewrite
from edgeattn.program.fused import Fused


def fuse(model: Path | bytes, *, lowers: bool) -> Fused:
    rewrite = Rewrite(source.load(model), generating=False)
    rewrite.analyse()
    rewrite.fuse()
    fused = rewrite.finish(lowers=lowers)
    if fused.manifest.attentions or rewrite.notes.repaired:
        return fused
    # With nothing to gain, onnxruntime gets the graph as it was, and none of our assumptions bind the feeds.
    return Fused(
        source.load(model).serialize(),
        replace(fused.manifest, agreements=(), binary_inputs=()),
    )
