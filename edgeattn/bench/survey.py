"""A model on this device: each backend and cache type at each context, with plain onnxruntime beside them."""

import platform
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

from edgeattn.bench.contenders import run_edgeattn, run_onnxruntime
from edgeattn.bench.profile import Profile, profile
from edgeattn.bench.results import Measurements, in_turns
from edgeattn.bench.run import BenchmarkRun, Workload, apart
from edgeattn.errors import BadInput
from edgeattn.op import checks
from edgeattn.plugin.choice import choose
from edgeattn.plugin.registry import backends as installed
from edgeattn.plugin.registry import registry
from edgeattn.progress import Progress
from edgeattn.text.folder import TextFiles
from edgeattn_models.loading.find import find
from edgeattn_models.loading.source_model import SourceModel

PLAIN = "onnxruntime"
CONTEXTS = (128, 2048)


@dataclass(frozen=True)
class Survey:
    machine: dict[str, str]
    threads: int
    results: list[Measurements]
    profiles: dict[str, Profile]
    """By contender, at the longest context."""

    def share_of_bandwidth(self, contender: str) -> float:
        """How near its decode comes to the limit, at the speed that it had without the profiler."""
        own = self.profiles[contender]
        longest = [each for each in self.results if each.contender == contender][-1]
        return longest.decode * (own.weight_nbytes + own.cache_nbytes) / own.bandwidth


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
    progress: Progress,
) -> Survey:
    """With no `backends`, all that `auto` may pick. With no `contexts`, CONTEXTS as far as the model goes."""
    tokens, rounds = checks.count("tokens", tokens), checks.count("rounds", rounds)
    contexts = [checks.count("context", each) for each in contexts]
    model_files = find(model, weights, progress=True)  # before any GPU is made to test itself
    choices = [choose(each, threads, []) for each in backends or _real_backends()]
    threads = choices[0].target.threads
    fused = model_files.read(progress).fused
    manifest = fused.manifest
    assert manifest.generation is not None
    limits = (manifest.context_length, TextFiles(model_files.folder).context_length)
    workloads = _workloads(contexts, tokens, min(filter(None, limits), default=None))

    settings = {
        f"{each.name} {kv}": {"backend": each.name, "kv": kv, "threads": threads}
        for each in choices
        for kv in kvs
    }
    ours = partial(apart, run_edgeattn, model, manifest.generation.vocab_size, weights=weights)
    contenders: dict[str, Callable[[Workload], BenchmarkRun]] = {
        name: partial(ours, **options) for name, options in settings.items()
    }
    if isinstance(model_files, SourceModel):  # a prepared folder has only the fused graph
        graph, _ = model_files.onnx(progress)
        contenders[PLAIN] = partial(apart, run_onnxruntime, graph, manifest, threads=threads)
    results = in_turns(contenders, workloads, rounds, partial(progress, "Measuring"))

    longest = [each for each in results if each.context == workloads[-1].context and not each.failure]
    profiles = {
        each.contender: apart(profile, fused, workloads[-1], **settings[each.contender])
        for each in longest
        if profiled and each.contender in settings
    }
    return Survey(machine(*["onnxruntime"] * (PLAIN in contenders)), threads, results, profiles)


def machine(*packages: str) -> dict[str, str]:
    """The processor, and the versions of Python, edgeattn and these."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"^(?:model name|Hardware)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            processor = found[1]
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
