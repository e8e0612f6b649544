"""Which kernels a device gets: the best that fit it and have passed its self-test, tuned if that will pay."""

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from edgeattn.errors import Unsupported
from edgeattn.gpu import child, tiling
from edgeattn.gpu.attention import AttentionKernels, first_that_builds
from edgeattn.gpu.device import Description, Feature, Variant, load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model import recurrent_tiling
from edgeattn.gpu.model import tiling as model_tiling
from edgeattn.gpu.tiling import ROLES, Shape, Tiling, tilings, useful
from edgeattn.op import KV, checks
from edgeattn.plugin import disk_cache

_log = logging.getLogger("edgeattn")

_TUNE_FROM_LAYERS = 8  # a model repays the search, and one call of the op does not


class Way(NamedTuple):
    name: str
    features: tuple[Feature, ...] | None
    """None for the staged pipeline."""


class Selector:
    def __init__(self, driver: str, index: int, description: Description) -> None:
        self._where = (driver, index)
        self._description = description
        self._problems: dict[tuple[KV, Way], str | None] = {}
        self._warned: set[str] = set()
        self._tuned = functools.cache(self._tune)

    def verdict(self) -> str:
        """For the default cache type; the others are tested on first use. Raises Unsupported if all fails."""
        failures: list[str] = []
        for way in self._ways(_sample("int8")):
            if (problem := self._problem("int8", way)) is None:
                return "; ".join([f"passed ({way.name})", *failures])
            failures.append(f"{way.name} failed: {problem}")
        raise Unsupported(f"it failed the self-test: {'; '.join(failures)}")

    def kernels(self, gpu: Gpu, layers: int, shape: Shape) -> AttentionKernels:
        failures = []
        for way in self._ways(shape):
            try:
                if problem := self._problem(shape.kv, way):
                    raise Unsupported(problem)
                tuned = way.features is not None and tunes(layers) and self._tuned(shape, way)
                kernels = (
                    AttentionKernels(gpu, shape, tuned)
                    if tuned
                    else first_that_builds(gpu, shape, way.features)
                )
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
        for features in dict.fromkeys([useful(self._description.features, shape.kv), ()]):
            if all(any(tilings(shape, role, self._description, features)) for role in ROLES):
                yield Way(f"fused with {' and '.join(features)}" if features else "fused", features)

    def _problem(self, kv: KV, way: Way) -> str | None:
        if (kv, way) not in self._problems:
            try:
                self._problems[kv, way] = self.in_child(
                    "verdicts", "jobs:self_test", kv, _sample(kv), way.features
                )
            except disk_cache.NotNow as error:
                return str(error)
            except Unsupported as error:
                self._problems[kv, way] = str(error)
        return self._problems[kv, way]

    def _tune(self, shape: Shape, way: Way) -> dict[Any, Tiling] | None:
        """Raises Unsupported if this way fails on this shape, though it passed on the sample."""
        try:
            found = self.in_child("tunings", "jobs:tune", shape.kv, shape, way.features)
        except Unsupported as error:
            # The search starts from the untuned kernels, which may be what crashed or was wrong.
            with suppress(disk_cache.NotNow):
                self.in_child("verdicts", "jobs:self_test", shape.kv, shape, way.features)
            _log.info("%s stays untuned: %s", self._description.name, error)
            return None
        return {role: Tiling._make([*sizes, tuple(features)]) for role, (*sizes, features) in found.items()}

    def in_child(self, kind: str, job: str, what: str, *arguments: object) -> Any:
        """The remembered result of a job, which is "module:function" within this package."""

        def run() -> Any:
            _log.info(
                "%s of %s on %s, once",
                "self-test" if kind == "verdicts" else "tuning",
                what,
                self._description.name,
            )
            return child.call(f"edgeattn.gpu.{job}", *self._where, *arguments)

        driver = self._where[0]
        return disk_cache.remembered(
            kind, disk_cache.digest(driver, self._description, _sources(driver), job, arguments), run
        )


def every_variant() -> list[Variant]:
    """Each kernel with each combination of switches, for an API that compiles them ahead of time."""
    return list(dict.fromkeys([*tiling.variants(), *model_tiling.variants(), *recurrent_tiling.variants()]))


def _sample(kv: KV) -> Shape:
    """Grouped heads and uneven sizes, which yet get the same builds as the commonest heads."""
    return Shape(kv, 64, 3, 42, 22)


def tunes(layers: int) -> bool:
    wanted = _setting("EDGEATTN_GPU_TUNE", "0", "1")
    return layers >= _TUNE_FROM_LAYERS if wanted == "auto" else wanted == "1"


def wanted_kernels() -> str:
    return _setting("EDGEATTN_GPU_KERNELS", "fused", "baseline", "staged")


def _setting(name: str, *choices: str) -> str:
    return checks.one_of(name, os.environ.get(name) or "auto", ("auto", *choices))


@functools.cache
def _sources(driver: str) -> str:
    return disk_cache.digest(*map(load_driver(driver).source, every_variant()))
