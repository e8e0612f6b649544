"""What a GPU model costs the host: processor time and submits, for a prompt and for each kind of token.

    python benchmarks/gpu_host.py [--backend vulkan] [--model NAME] [--no-op] [--check]

`--no-op` is for a real driver over a device that runs nothing, as .ci/gpu-compilers sets up. Its results are
zeros, so the self-tests' comparisons are left out. `--check` fails if a token costs more than the limits.
"""

import argparse
import os
import pkgutil
import statistics
import sys
import time
from collections import Counter
from contextlib import closing
from typing import NamedTuple

from timing import print_header, print_row

import edgeattn
from edgeattn.gpu import child
from edgeattn.plugin.choice import choose

PROMPTS = (128, 512, 2048)
TOKENS = 330
MOST_MS, MOST_GROWING_MS, MOST_GROWING_SUBMITS = 0.25, 5, 2


class Cost(NamedTuple):
    ms: float
    counts: Counter


def trust_the_device() -> None:
    """Run the child's jobs here, where no trial checks its result. No verdict is kept."""
    os.environ["EDGEATTN_GPU_TUNE"] = "0"
    for module in pkgutil.walk_packages(edgeattn.gpu.__path__, "edgeattn.gpu."):
        if module.name.endswith("trial"):
            for name, each in vars(pkgutil.resolve_name(module.name)).items():
                if name.endswith("Trial"):
                    each.check = lambda *_, **__: None
    child.call = lambda job, *arguments, **_: pkgutil.resolve_name(job)(*arguments)
    edgeattn.plugin.disk_cache.remembered = lambda kind, key, compute, **_: compute()


def costs(decoder, counts: Counter, prompt: int) -> tuple[Cost, list[Cost]]:
    """Of the prompt, and of each token after it. The time is the calling thread's, driver included."""

    def cost(ids: list[int]) -> Cost:
        before, start = Counter(counts), time.thread_time()
        decoder.forward([(cache, ids)])
        return Cost((time.thread_time() - start) * 1e3, counts - before)

    with closing(decoder.manager.new()) as cache:
        measured = cost([5] * (prompt - 8)), [cost([5]) for _ in range(TOKENS)]
    decoder.manager.trim()
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="vulkan")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--no-op", action="store_true")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    if arguments.no_op:
        trust_the_device()

    print_header(
        ["Prompt", "Its ms", "Its submits", "First token, ms", "Growing, ms", "Its submits", "Any other, ms"]
    )
    within = True
    with edgeattn.load(arguments.model, backend=arguments.backend, weights="int4") as model:
        assert model.report.on_device, model.report.obstacle
        decoder, counts = (
            model._scheduler.failover.decoder,
            choose(arguments.backend, None, []).backend.counts,
        )
        for length in PROMPTS:
            # Other programs only ever add time, so each step counts with the best of its runs.
            prompts, runs = zip(*(costs(decoder, counts, length) for _ in range(3)), strict=True)
            prompt = min(prompts, key=lambda cost: cost.ms)
            first, *tokens = (min(each, key=lambda cost: cost.ms) for each in zip(*runs, strict=True))
            growing = [each for each in tokens if each.counts["allocations"]]
            other = statistics.median(each.ms for each in tokens if not each.counts["allocations"])
            ms, submits = max(x.ms for x in growing), max(x.counts["submits"] for x in growing)
            row = (f"{prompt.ms:.1f}", prompt.counts["submits"], f"{first.ms:.1f}", f"{ms:.1f}", submits)
            print_row([f"{length:,}", *map(str, row), f"{other:.2f}"])
            within &= other <= MOST_MS and ms <= MOST_GROWING_MS and submits <= MOST_GROWING_SUBMITS
    if arguments.check and not within:
        sys.exit(
            f"a token may cost {MOST_MS} ms, or {MOST_GROWING_MS} ms and {MOST_GROWING_SUBMITS} submits "
            "if it grows the cache"
        )


if __name__ == "__main__":
    main()
