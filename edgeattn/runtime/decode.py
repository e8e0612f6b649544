"""The step that decoding repeats: one more token of one sequence, on a page that it has already.

Each step's weights push the interpreter out of the processor's caches, so between steps Python runs several
times slower than usual. The general way then costs a tenth of a small model's step. This one has its feeds
ready, and calls no NumPy.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from edgeattn.cache import RuntimeManager
from edgeattn.graph import manifest as names
from edgeattn.op import Array
from edgeattn.plugin import Pool, StepPlan
from edgeattn.plugin.native import NativePool
from edgeattn.runtime.bridge import Bridge
from edgeattn.runtime.engine import Engine
from edgeattn.runtime.feeds import numpy_type
from edgeattn.runtime.offload import Offloaded, Stepping

Run: TypeAlias = Callable[[dict[str, Array], Sequence[StepPlan]], Array]
"""From the feeds and each pool's plan to the logits, (vocab,)."""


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
        self._token[0] = token
        for position in self._positions:
            position[0] = plans[0].sequences[0].length - 1
        return self._run(self._feeds, plans)


def natively(engine: Engine, bridge: Bridge, pools: Sequence[NativePool], logits: str) -> DecodeStep:
    """With all nodes bound. `pools` are in the order of the plans."""

    def run(feeds: dict[str, Array], plans: Sequence[StepPlan]) -> Array:
        for pool, plan in zip(pools, plans, strict=True):
            pool.enter(plan)
        planned = bridge.planned[0]
        planned.batch = planned.queries = planned.appended = 1
        planned.keys, planned.native = plans[0].sequences[0].length, True
        feeds[names.TICKET] = bridge.ticket
        return bridge.run(partial(engine.run, [logits], feeds), None, calls_back=False)[0][0, 0]  # type: ignore[no-any-return]

    return DecodeStep(engine.inputs, run)


def on_device(offloaded: Offloaded, manager: RuntimeManager, layers: int, logits: str) -> DecodeStep:
    places = [manager.pool(layer) for layer in range(layers)]
    pools = list(dict.fromkeys(pool for pool, _ in places))

    def run(feeds: dict[str, Array], plans: Sequence[StepPlan]) -> Array:
        def place(layer: int) -> tuple[Pool, int, StepPlan]:
            return *places[layer], plans[pools.index(places[layer][0])]

        stepping = Stepping(place, (1, 1, plans[0].sequences[0].length))
        return offloaded.run(feeds, lambda *_: stepping)[logits][0]  # type: ignore[no-any-return]

    return DecodeStep(offloaded.inputs, run)
