"""Where the time of a prefill and of a decode goes, and what limits them."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeattn.bench.run import Workload
from edgeattn.decode.decoder import Decoder
from edgeattn.gpu import GpuBackend
from edgeattn.gpu.bandwidth import bandwidth
from edgeattn.gpu.device import Variant
from edgeattn.gpu.peak import peak
from edgeattn.op.rounding import ceil_div
from edgeattn.plugin.choice import Choice, choose
from edgeattn.plugin.compiling import Profiles
from edgeattn.program.fused import Fused
from edgeattn.program.ops import Attend, Gather, MatMul, operands

_BEYOND_CACHES = 256 * 2**20
_KERNEL = "_kernel_time"


@dataclass(frozen=True)
class Phase:
    """Seconds a token. Timing each kernel slows the whole, so their sum may pass a run's time."""

    host: dict[str, float]
    """By the program's op, or by onnxruntime's. There, a fused attention includes its wait for the device."""
    device: dict[str, float]
    """By the GPU's kernel."""


@dataclass(frozen=True)
class Profile:
    prefill: Phase
    decode: Phase
    weight_nbytes: int
    """What each decoded token reads."""
    cache_nbytes: int
    bandwidth: float
    """Bytes a second: in a plain read, or for a model that is wholly on a GPU in a copy there."""
    multiply_adds: float
    """For each token of the prompt, or 0 if onnxruntime runs the model."""
    peak: dict[str, float] = field(default_factory=dict)
    """The multiply-adds a second that a GPU can do at best, by its arithmetic."""
    spills: dict[str, int] = field(default_factory=dict)
    """For each build of a kernel on a GPU. The unit is the driver's, and it is 0 if the driver is silent."""


class _Timed(NamedTuple):
    """A prefill or a decode."""

    tokens: int
    runs: int
    """Of the model."""
    seconds: Mapping[str, float]
    """As the backend timed them."""


def profile(fused: Fused, workload: Workload, *, backend: str, kv: str, threads: int) -> Profile:
    """The backend times what it runs, and onnxruntime's trace has the rest."""
    with tempfile.TemporaryDirectory(prefix="edgeattn-") as scratch:
        decoder = Decoder(fused, backend=backend, kv=kv, threads=threads, trace=Path(scratch, "trace"))
        with closing(decoder):
            choice = choose(decoder.report.backend, threads, [])
            timed = [each for part in (workload.warm_up, workload) for each in _run(decoder, choice, part)]
            cache_nbytes = decoder.manager.nbytes_for(workload.context)
        traced = _traced_runs(Path(scratch))

    phases = []
    for tokens, runs, seconds in timed:
        own = _per_token([seconds], tokens)
        if decoder.report.whole_model:
            phases.append(Phase({}, own) if decoder.report.on_device else Phase(own, {}))
        else:
            phases.append(Phase(_per_token(islice(traced, runs), tokens), own))
    *_, prefill, decode = phases
    weight_nbytes = decoder.executor.weight_nbytes
    work = multiply_adds(fused, workload.context) if decoder.report.whole_model else 0
    if decoder.report.on_device and isinstance(choice.backend, GpuBackend):
        gpu = choice.backend.gpu(choice.target.device)
        spills = {_spelled(each): gpu.spills(each) for each in gpu.built}
        return Profile(prefill, decode, weight_nbytes, cache_nbytes, bandwidth(gpu), work, peak(gpu), spills)
    return Profile(prefill, decode, weight_nbytes, cache_nbytes, host_bandwidth(choice.target.threads), work)


def multiply_adds(fused: Fused, context: int) -> float:
    """Of matmuls and attention, for the average token of such a prompt. The head's are left out."""
    assert fused.lowered is not None
    total, last_only = 0.0, set()
    for name, op in fused.lowered.program().routines[0].ops.items():
        if operands(op) and (isinstance(op, Gather) or operands(op)[0] in last_only):
            last_only.add(name)
        elif isinstance(op, MatMul):
            total += sum(each.inputs * each.outputs for each in op.matrices)
        elif isinstance(op, Attend):
            own = fused.manifest.attentions[op.index]
            keys = np.minimum(np.arange(1, context + 1), own.window or context).mean()
            total += own.heads * (own.head_dim + own.value_dim) * float(keys)
    return total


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


def _run(decoder: Decoder, choice: Choice, workload: Workload) -> Iterator[_Timed]:
    rng, backend = np.random.default_rng(0), choice.backend
    with decoder.manager.new() as cache:
        for tokens, times in ((workload.context, 1), (1, workload.tokens)):
            timer = backend.profile(choice.target) if isinstance(backend, Profiles) else nullcontext({})
            with timer as seconds:
                for _ in range(times):
                    decoder.forward([(cache, rng.integers(decoder.vocab_size, size=tokens))])
            yield _Timed(tokens * times, times * ceil_div(tokens, decoder.prefill_size), seconds)


def _spelled(variant: Variant) -> str:
    return " ".join([variant.name, *(f"{name}={x}" for name, x in variant.switches + variant.constants)])


def _traced_runs(folder: Path) -> Iterator[dict[str, float]]:
    """For each run of the graph, its seconds by op. onnxruntime writes a run's event after its nodes'."""
    runs: list[dict[str, float]] = [defaultdict(float)]
    for path in folder.iterdir():
        for event in json.loads(path.read_bytes()):
            if event["name"].endswith(_KERNEL):
                runs[-1][event["args"]["op_name"]] += event["dur"] / 1e6
            elif event["name"] == "model_run":
                runs.append(defaultdict(float))
    return iter(runs)


def _per_token(runs: Iterable[Mapping[str, float]], tokens: int) -> dict[str, float]:
    """Summed over the runs, with the longest first."""
    total: dict[str, float] = defaultdict(float)
    for run in runs:
        for name, seconds in run.items():
            total[name] += seconds / tokens
    return dict(sorted(total.items(), key=lambda pair: -pair[1]))
