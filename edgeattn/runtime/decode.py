"""The step that decoding repeats: one more token of one sequence, on a page that it has already.

Each step's weights push the interpreter out of the processor's caches, so between steps Python runs several
times slower than usual. The general way then costs a tenth of a small model's step. This one has its feeds
ready, and calls no NumPy.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from edgeattn.graph import manifest as names
from edgeattn.op import Array
from edgeattn.plugin import StepPlan
from edgeattn.plugin.native import NativePool
from edgeattn.runtime.bridge import Bridge
from edgeattn.runtime.engine import Engine
from edgeattn.runtime.feeds import numpy_type


class DecodeStep:
    """For a graph that mixes sequences, with all its nodes bound. `pools` are in the order of the plans."""

    def __init__(self, engine: Engine, bridge: Bridge, pools: Sequence[NativePool], logits: str) -> None:
        shapes = {
            names.INPUT_IDS: (1, 1),
            names.POSITIONS: (1, 1),
            names.POSITION_IDS: (1, 1),
            names.ROWS: (1,),
        }
        feeds = {
            name: np.zeros(shapes[name], numpy_type(each.type))
            for name, each in engine.inputs.items()
            if name in shapes
        }
        self._token = feeds[names.INPUT_IDS][0].data
        self._positions = [
            feeds[name][0].data for name in (names.POSITIONS, names.POSITION_IDS) if name in feeds
        ]
        self._work = partial(engine.run, [logits], {names.TICKET: bridge.ticket, **feeds})
        self._bridge, self._pools = bridge, pools

    def __call__(self, token: int, plans: Sequence[StepPlan]) -> Array:
        """float32 (vocab,)."""
        for pool, plan in zip(self._pools, plans, strict=True):
            pool.enter(plan)
        planned, length = self._bridge.planned[0], plans[0].sequences[0].length
        planned.batch = planned.queries = planned.appended = 1
        planned.keys, planned.native, self._token[0] = length, True, token
        for position in self._positions:
            position[0] = length - 1
        return self._bridge.run(self._work, None, calls_back=False)[0][0, 0]  # type: ignore[no-any-return]
