"""A model on this device: each backend and cache type at each context, with plain onnxruntime beside them."""

import logging
import platform
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from edgeattn.bench.contenders import run_edgeattn, run_onnxruntime, run_program
from edgeattn.bench.profile import Profile, profile
from edgeattn.bench.random_model import random_model
from edgeattn.bench.results import Measurements, in_turns
from edgeattn.bench.run import BenchmarkRun, Workload, apart
from edgeattn.bench.shapes import SHAPES
from edgeattn.decode.decoder import Decoder
from edgeattn.errors import BadInput, Error
from edgeattn.files import cache_folder
from edgeattn.gpu.tuning import tuning_setting
from edgeattn.op import checks
from edgeattn.plugin.choice import choose
from edgeattn.plugin.compiling import Compiles
from edgeattn.plugin.registry import backends as installed
from edgeattn.plugin.registry import registry
from edgeattn.program.fused import Fused
from edgeattn.progress import Progress, reporting_to
from edgeattn.text.folder import TextFiles
from edgeattn_models.loading.find import find
from edgeattn_models.loading.source_model import SourceModel

_log = logging.getLogger("edgeattn")

PLAIN = "onnxruntime"
CONTEXTS = (128, 2048)


@dataclass(frozen=True)
class Checks:
    """How a backend did in the quick sample of `edgeattn check`."""

    outcomes: dict[str, int]
    failures: list[str]


@dataclass(frozen=True)
class Survey:
    model: str
    weights: str | None
    machine: dict[str, str]
    threads: int
    results: list[Measurements]
    profiles: dict[str, Profile]
    """By contender, at the longest context."""
    checks: dict[str, Checks]
    """By backend."""

    def share_of_bandwidth(self, contender: str) -> float:
        """How near its decode comes to the limit, at the speed that it had without the profiler."""
        own = self.profiles[contender]
        return self._longest(contender).decode * (own.weight_nbytes + own.cache_nbytes) / own.bandwidth

    def share_of_compute(self, contender: str) -> float | None:
        """The same for a GPU's prefill, against its fastest arithmetic."""
        own = self.profiles[contender]
        return (
            self._longest(contender).prefill * own.multiply_adds / max(own.peak.values())
            if own.peak
            else None
        )

    def _longest(self, contender: str) -> Measurements:
        return [each for each in self.results if each.contender == contender][-1]


class _Subject(NamedTuple):
    fused: Fused
    weights: str | None
    context_length: int | None
    run: Callable[..., BenchmarkRun]
    """Takes a workload, and the backend, cache type and threads by name."""
    graph: Path | None = None
    """For plain onnxruntime."""


def survey(
    model: str,
    *,
    backends: Sequence[str],
    kvs: Sequence[str],
    contexts: Sequence[int],
    tokens: int,
    rounds: int,
    weights: str | None,
    threads: int | None,
    profiled: bool,
    checked: bool,
    progress: Progress,
) -> Survey:
    """With no `backends`, all that `auto` may pick. With no `contexts`, CONTEXTS as far as the model goes."""
    tokens, rounds = checks.count("tokens", tokens), checks.count("rounds", rounds)
    contexts = [checks.count("context", each) for each in contexts]
    is_shape = model.lower() in SHAPES and not Path(model).exists()
    opened = (
        _random(model.lower(), weights or "int4")
        if is_shape
        else nullcontext(_real(model, weights, progress))
    )
    with opened as subject:  # before any GPU is made to test itself
        workloads = _workloads(contexts, tokens, subject.context_length)
        choices = [choose(each, threads, []) for each in backends or _real_backends()]
        threads = choices[0].target.threads
        for choice in choices:
            if is_shape and not isinstance(choice.backend, Compiles):
                raise BadInput(f"backend {choice.name} provides only attention: give it a real model")
        settings: dict[str, dict[str, Any]] = {
            f"{each.name} {kv}": {"backend": each.name, "kv": kv, "threads": threads}
            for each in choices
            for kv in kvs
        }
        if tuning_setting() == "1":  # here, where it can show its progress
            with reporting_to(progress):
                for options in settings.values():
                    Decoder(subject.fused, **options).close()
        contenders: dict[str, Callable[[Workload], BenchmarkRun]] = {
            name: partial(apart, subject.run, **options) for name, options in settings.items()
        }
        if subject.graph:
            plain = partial(run_onnxruntime, subject.graph, subject.fused.manifest, threads=threads)
            contenders[PLAIN] = partial(apart, plain)
        results = in_turns(contenders, workloads, rounds, partial(progress, "Measuring"))

        profiles = {}
        for result in results[-len(contenders) :]:
            if profiled and not result.failure and result.contender in settings:
                options = settings[result.contender]
                try:
                    profiles[result.contender] = apart(profile, subject.fused, workloads[-1], **options)
                except (Error, MemoryError) as error:
                    _log.warning("%s could not be profiled: %s", result.contender, error)
    found = {}
    for done, choice in enumerate(choices if checked else ()):
        progress("Checking", done, len(choices))
        try:
            found[choice.name] = apart(_check, choice.name, threads)
        except (Error, MemoryError) as error:
            found[choice.name] = Checks({"failed": 1}, [str(error) or "out of memory"])
    versions = machine(*["onnxruntime"] * (PLAIN in contenders))
    return Survey(model, subject.weights, versions, threads, results, profiles, found)


def _real(model: str, weights: str | None, progress: Progress) -> _Subject:
    model_files = find(model, weights, progress=True)
    fused = model_files.read(progress).fused
    assert fused.manifest.generation is not None
    limits = (fused.manifest.context_length, TextFiles(model_files.folder).context_length)
    run = partial(run_edgeattn, model, fused.manifest.generation.vocab_size, weights=weights)
    graph = model_files.onnx(progress)[0] if isinstance(model_files, SourceModel) else None
    return _Subject(fused, model_files.weights, min(filter(None, limits), default=None), run, graph)


@contextmanager
def _random(shape: str, weights: str) -> Iterator[_Subject]:
    """Its file lies in the cache folder, since the usual one for temporary files may be in memory."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=cache_folder()) as folder:
        fused = random_model(SHAPES[shape], weights, Path(folder))
        yield _Subject(fused, weights, fused.manifest.context_length, partial(run_program, fused))


def _check(backend: str, threads: int) -> Checks:
    from edgeattn import testing

    results = list(testing.check(backend, testing.cases(quick=True), threads=threads))
    failures = [f"{each.case}: {each.reason}" for each in results if each.outcome == "failed"]
    return Checks(dict(Counter(each.outcome for each in results)), failures)


def machine(*packages: str) -> dict[str, str]:
    """The processor, and the versions of Python, edgeattn and these."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"^(?:model name|Hardware)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            processor = found[1]
    if sys.platform == "android":  # whose kernels no longer name the chip
        phone = platform.android_ver()
        processor = f"{processor}, in a {phone.manufacturer} {phone.model} with Android {phone.release}"
    versions = {each: metadata.version(each) for each in ("edgeattn", *packages)}
    return {"processor": processor, "Python": platform.python_version(), **versions}


def _real_backends() -> list[str]:
    wanted = {name for name, each in registry().backends.items() if each.priority}
    return [
        f"{backend.name}:{number}"
        for backend in installed()
        for number, device in enumerate(backend.devices)
        if backend.name in wanted and not (device.software or device.problem)
    ]


def _workloads(contexts: Sequence[int], tokens: int, limit: int | None) -> list[Workload]:
    if limit is not None:
        contexts = contexts or [max(min(each, limit - tokens), 1) for each in CONTEXTS]
        if max(contexts) + tokens > limit:
            raise BadInput(
                f"a context of {max(contexts)} and {tokens} more tokens pass the model's limit of {limit}: "
                "lower one of them"
            )
    return [Workload(each, tokens) for each in sorted({*(contexts or CONTEXTS)})]
