"""Which kernels a device gets: the best that fit it and have passed its self-test, or those tuned for it."""

import functools
import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from edgeattn.errors import Unsupported
from edgeattn.gpu import child, peak, tiling
from edgeattn.gpu.attention import AttentionKernels, first_that_builds
from edgeattn.gpu.device import Description, Feature, Variant, load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model import recurrent_tiling
from edgeattn.gpu.model import tiling as model_tiling
from edgeattn.gpu.tiling import ROLES, Role, Shape, Tiling, arithmetics, tilings
from edgeattn.gpu.tuning import Search, Tuner, tuning_setting
from edgeattn.op import KV, checks
from edgeattn.plugin import disk_cache

_log = logging.getLogger("edgeattn")

_MODEL_LAYERS = 8  # a model repays a self-test on its own shape, and one call of the op does not


class Way(NamedTuple):
    name: str
    features: tuple[Feature, ...] | None
    """None for the staged pipeline."""


class Selector:
    def __init__(self, driver: str, index: int, description: Description) -> None:
        self._where = (driver, index)
        self._description = description
        self._problems: dict[tuple[Shape, Way], str | None] = {}
        self._warned: set[str] = set()
        self.tuner = Tuner(self._where, description.name, lambda: (driver, description, _sources(driver)))

    def verdict(self) -> str:
        """For the default cache type; the others are tested on first use. Raises Unsupported if all fails."""
        failures: list[str] = []
        for way in self._ways(_sample("int8")):
            if (problem := self._problem(_sample("int8"), way)) is None:
                return "; ".join([f"passed ({way.name})", *failures])
            failures.append(f"{way.name} failed: {problem}")
        raise Unsupported(f"it failed the self-test: {'; '.join(failures)}")

    def kernels(self, gpu: Gpu, layers: int, shape: Shape) -> AttentionKernels:
        failures = []
        for way in self._ways(shape):
            try:
                if problem := self._problem_of(layers, shape, way):
                    raise Unsupported(problem)
                kernels = self._built(gpu, shape, way)
            except Unsupported as error:
                failures.append(f"{way.name} failed: {error}")
                continue
            if failures and (why := "; ".join(failures)) not in self._warned:
                self._warned.add(why)
                _log.warning("%s runs %s kernels, because %s", self._description.name, way.name, why)
            return kernels
        raise Unsupported(
            f"{self._description.name} has no {shape.kv} kernels that work: {'; '.join(failures)}"
        )

    def searches(self, layers: int, shape: Shape) -> list[Search[Tiling]]:
        """The one that `kernels` will go by, so that a model can have it made along with its matmuls'."""
        way = next((each for each in self._ways(shape) if not self._problem_of(layers, shape, each)), None)
        return [] if way is None or way.features is None else [self._search(shape, way.features)]

    def _built(self, gpu: Gpu, shape: Shape, way: Way) -> AttentionKernels:
        if way.features is not None:
            self.tuner.tune([search := self._search(shape, way.features)])
            if search.best != search.defaults:
                return AttentionKernels(gpu, shape, search.best)
        return first_that_builds(gpu, shape, way.features)

    def _search(self, shape: Shape, features: tuple[Feature, ...]) -> Search[Tiling]:
        """A driver may only emulate a feature, so those that rank below `features` are tried too."""
        ranked = arithmetics(self._description.features, shape.kv)
        rivals = ranked[ranked.index(features) :]

        def families(role: Role) -> list[tuple[Tiling, ...]]:
            found = (tuple(tilings(shape, role, self._description, each)) for each in rivals)
            return list(filter(None, found))

        every = {role: families(role) for role in ROLES}
        return Search("jobs:tiling_wins", shape, {role: every[role][0][0] for role in ROLES}, every)

    def _ways(self, shape: Shape) -> list[Way]:
        """The best first."""
        wanted = wanted_kernels()
        fused, staged = list(self._fused(shape)), [Way("staged", None)]
        ways = {"auto": fused + staged, "fused": fused, "baseline": fused[-1:], "staged": staged}[wanted]
        if not ways:
            raise Unsupported(
                f"the fused kernels do not fit {self._description.name}: unset EDGEATTN_GPU_KERNELS"
            )
        return ways

    def _fused(self, shape: Shape) -> Iterator[Way]:
        for features in arithmetics(self._description.features, shape.kv):
            if all(any(tilings(shape, role, self._description, features)) for role in ROLES):
                yield Way(f"fused with {' and '.join(features)}" if features else "fused", features)

    def _problem_of(self, layers: int, shape: Shape, way: Way) -> str | None:
        problem = self._problem(_sample(shape.kv), way)
        if problem is None and (layers >= _MODEL_LAYERS or tuning_setting() == "1"):
            return self._problem(shape, way)
        return problem

    def _problem(self, shape: Shape, way: Way) -> str | None:
        if (shape, way) not in self._problems:
            try:
                self._problems[shape, way] = self.in_child("jobs:self_test", shape.kv, shape, way.features)
            except disk_cache.NotNow as error:
                return str(error)
            except Unsupported as error:
                self._problems[shape, way] = str(error)
        return self._problems[shape, way]

    def in_child(self, job: str, what: str, *arguments: object) -> Any:
        """The remembered result of a self-test, which is "module:function" within this package."""

        def run() -> Any:
            _log.info("self-test of %s on %s, once", what, self._description.name)
            return child.call(f"edgeattn.gpu.{job}", *self._where, *arguments)

        driver = self._where[0]
        return disk_cache.remembered(
            "verdicts", disk_cache.digest(driver, self._description, _sources(driver), job, arguments), run
        )


def every_variant() -> list[Variant]:
    """Each kernel with each combination of switches, for an API that compiles them ahead of time."""
    modules = (tiling, model_tiling, recurrent_tiling, peak)
    return list(dict.fromkeys(variant for each in modules for variant in each.variants()))


def _sample(kv: KV) -> Shape:
    """Grouped heads and uneven sizes, which yet get the same builds as the commonest heads."""
    return Shape(kv, 64, 3, 42, 22)


def wanted_kernels() -> str:
    given = os.environ.get("EDGEATTN_GPU_KERNELS") or "auto"
    return checks.one_of("EDGEATTN_GPU_KERNELS", given, ("auto", "fused", "baseline", "staged"))


@functools.cache
def _sources(driver: str) -> str:
    return disk_cache.digest(*map(load_driver(driver).source, every_variant()))
