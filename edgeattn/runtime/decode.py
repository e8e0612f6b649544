"""The step that decoding repeats: one more token of one sequence, on a page that it has already.

Each step's weights push the interpreter out of the processor's caches, so between steps Python runs several
times slower than usual. The general way then costs a tenth of a small model's step. This one has its feeds
ready, and calls no NumPy.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from edgeattn.graph import manifest as names
from edgeattn.op import Array
from edgeattn.plugin import StepPlan
from edgeattn.runtime.feeds import numpy_type

Run: TypeAlias = Callable[[dict[str, Array], Sequence[StepPlan], tuple[int, int, int]], Sequence[Array]]
"""From the feeds, each pool's plan and (1, tokens, keys) to the outputs, of which the first is the logits."""


class DecodeStep:
    """For a graph that mixes sequences, and has these inputs."""

    def __init__(self, inputs: Mapping[str, Any], run: Run) -> None:
        shapes = {
            names.INPUT_IDS: (1, 1),
            names.POSITIONS: (1, 1),
            names.POSITION_IDS: (1, 1),
            names.ROWS: (1,),
        }
        self._feeds = feeds = {
            name: np.zeros(shapes[name], numpy_type(each.type))
            for name, each in inputs.items()
            if name in shapes
        }
        self._token = feeds[names.INPUT_IDS][0].data
        self._positions = [
            feeds[name][0].data for name in (names.POSITIONS, names.POSITION_IDS) if name in feeds
        ]
        self._run = run

    def __call__(self, token: int, plans: Sequence[StepPlan]) -> Array:
        """Returns the logits, (vocab,)."""
        self._token[0], length = token, plans[0].sequences[0].length
        for position in self._positions:
            position[0] = length - 1
        return self._run(self._feeds, plans, (1, 1, length))[0][0, 0]  # type: ignore[no-any-return]
