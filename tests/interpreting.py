"""A decoder's logits for one sequence, from its program on the interpreter."""

from pathlib import Path

import numpy as np

from edgeattn.program.feeds import Feeder
from edgeattn.program.interpreter import interpret
from edgeattn.program.weights import Files


def ops_of(fused):
    assert fused.manifest.obstacle is None
    (routine,) = fused.lowered.program().routines
    return routine.ops


def interpreted(fused, ids):
    manifest, ops = fused.manifest, ops_of(fused)
    files = Files(Path(manifest.weights_folder), fused.lowered.constants, manifest.weights)
    switch = manifest.generation.rope_switch
    span = (0, len(ids), switch is not None and len(ids) > switch)
    fed = Feeder(manifest.generation.feeds, files)(ids, [span], np.arange(len(ids)))
    (output,) = fused.lowered.program().routines[0].outputs.values()
    return interpret(ops, files, fed, manifest.attentions)[output.source]
