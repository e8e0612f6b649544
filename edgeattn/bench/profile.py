"""Where the time of a prefill and of a decode goes, and how near the decode comes to memory's limit."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn import gpu
from edgeattn.bench.lap import Course
from edgeattn.cache import KVCache
from edgeattn.gpu.bandwidth import bandwidth
from edgeattn.graph.fused import Fused
from edgeattn.op.rounding import ceil_div
from edgeattn.plugin.choice import choose
from edgeattn.runtime.bridge import library
from edgeattn.runtime.decoder import Decoder

_BEYOND_CACHES = 256 * 2**20
_KERNEL = "_kernel_time"


@dataclass(frozen=True)
class Phase:
    """Seconds a token. Timing each kernel slows the whole, so their sum may pass a lap's time."""

    host: dict[str, float]
    """By op. A fused attention includes its wait for the device."""
    device: dict[str, float]
    """By the GPU's kernel."""


@dataclass(frozen=True)
class Profile:
    prefill: Phase
    decode: Phase
    weight_nbytes: int
    """What each decoded token reads: less than is stored, where scales are kept in float16."""
    cache_nbytes: int
    bandwidth: float
    """Bytes a second: in a plain read, or for a model that is wholly on a GPU in a copy there."""


def profile(fused: Fused, course: Course, *, backend: str, kv: str, threads: int) -> Profile:
    with tempfile.TemporaryDirectory(prefix="edgeattn-") as scratch:
        saved_before = library().ea_saved_bytes()
        decoder = Decoder(fused, backend=backend, kv=kv, threads=threads, trace=Path(scratch, "trace"))
        weight_nbytes = decoder.weight_nbytes - (library().ea_saved_bytes() - saved_before)
        with closing(decoder):
            rng, runs = np.random.default_rng(0), [0]

            def feed(cache: KVCache, tokens: int, times: int) -> dict[str, float]:
                with _device_times(backend) as seconds:
                    for _ in range(times):
                        decoder.forward([(cache, rng.integers(decoder.vocab_size, size=tokens))])
                runs.append(runs[-1] + times * ceil_div(tokens, decoder.prefill_size))
                return seconds

            for context, tokens in (course.warm_up, course):
                with decoder.manager.new() as cache:
                    on_device = feed(cache, context, 1), feed(cache, 1, tokens)
            cache_nbytes = decoder.manager.nbytes_for(course.context)
        traced = _traced_runs(Path(scratch))
    prefill, decode = (
        Phase(_per_token(sum(traced[first:end], Counter()), tokens), _per_token(seconds, tokens))
        for first, end, seconds, tokens in zip(runs[2:], runs[3:], on_device, course, strict=False)
    )
    return Profile(prefill, decode, weight_nbytes, cache_nbytes, _bandwidth(decoder, threads))


def host_bandwidth(threads: int) -> float:
    """Bytes a second that so many threads read, at best."""
    parts = np.array_split(np.ones(_BEYOND_CACHES // 4, np.int32), threads)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(15):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - start)
    return _BEYOND_CACHES / min(seconds)


def _bandwidth(decoder: Decoder, threads: int) -> float:
    choice = choose(decoder.report.backend, None, [])
    if decoder.report.on_device and isinstance(choice.backend, gpu.GpuBackend):
        return bandwidth(choice.backend.gpu(choice.target.device))
    return host_bandwidth(threads)


def _device_times(backend: str) -> AbstractContextManager[dict[str, float]]:
    on_gpu = isinstance(choose(backend, None, []).backend, gpu.GpuBackend)
    return gpu.profile(backend) if on_gpu else nullcontext({})


def _traced_runs(folder: Path) -> list[Any]:
    """For each run of the graph, its seconds by op. onnxruntime writes a run's event after its nodes'."""
    runs: list[Any] = [Counter()]
    for path in folder.iterdir():
        for event in json.loads(path.read_bytes()):
            if event["name"].endswith(_KERNEL):
                runs[-1][event["args"]["op_name"]] += event["dur"] / 1e6
            elif event["name"] == "model_run":
                runs.append(Counter())
    return runs


def _per_token(seconds: Mapping[str, float], tokens: int) -> dict[str, float]:
    return {name: each / tokens for name, each in sorted(seconds.items(), key=lambda pair: -pair[1])}
