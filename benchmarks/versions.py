"""This edgeattn beside another, such as the last release, in turns.

    python benchmarks/versions.py OTHER_PYTHON MODEL[:WEIGHTS] ... [--contexts N ...] [--rounds N]

OTHER_PYTHON has the other edgeattn installed. Both get the same calls of the public API, in new processes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from timing import print_header, print_row, print_setting

RUN = """
import json, re, statistics, sys, time
import numpy as np, edgeattn

name, weights, context, tokens, threads = json.loads(sys.argv[1])
model = edgeattn.load(name, backend="cpu", weights=weights, threads=threads)
rng, rates = np.random.default_rng(0), []
for size in (min(context, 64), *[context] * min(max(1024 // context, 1), 5)):
    chat, prompt = model.conversation(), rng.integers(1000, size=size)
    start = time.perf_counter()
    logits = chat.feed(prompt)
    first = time.perf_counter()
    for _ in range(tokens):
        logits = chat.feed([int(logits.argmax())])
    rates.append((size / (first - start), tokens / (time.perf_counter() - first)))
    chat.close()
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
print(json.dumps([*map(statistics.median, zip(*rates[1:])), peak]))
"""


class Version:
    def __init__(self, python: str, threads: int) -> None:
        self._python, self._threads, self._cache = python, threads, tempfile.TemporaryDirectory()

    def run(self, name: str, weights: str | None, context: int, tokens: int = 64) -> list[float]:
        """Tokens a second in prefill and in decode, and the peak of memory in MiB."""
        return json.loads(
            self._output("-c", RUN, json.dumps([name, weights, context, tokens, self._threads]))
        )

    def start(self, name: str, weights: str | None) -> float:
        """The seconds of a whole `edgeattn run` for one token."""
        begun = time.perf_counter()
        self._output(
            "-m", "edgeattn", "run", name, "Hi", "--max-tokens=1", *[f"--weights={weights}"] * bool(weights)
        )
        return time.perf_counter() - begun

    def _output(self, *arguments: str) -> str:
        where = {"cwd": self._cache.name, "env": os.environ | {"EDGEATTN_CACHE": self._cache.name}}
        return subprocess.run([self._python, *arguments], check=True, capture_output=True, **where).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048, 7900])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    versions = [Version(each, arguments.threads) for each in (sys.executable, arguments.other)]

    def in_turns(measure, rounds):
        """This version's figures, and the other's. Who goes first alternates."""
        turns = [[measure(each) for each in versions[:: (-1) ** at]][:: (-1) ** at] for at in range(rounds)]
        return zip(*turns, strict=True)

    def cell(ours, theirs, digits=0):
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        return (
            f"{statistics.median(ours):,.{digits}f} / {statistics.median(theirs):,.{digits}f} ({ratio:.2f}x)"
        )

    print_setting()
    print_header(["Model", "Context", "Prefill, tokens/s", "Decode, tokens/s", "Peak memory, MiB"])
    starts = []
    for model in arguments.models:
        name, _, weights = model.partition(":")
        source = (os.path.abspath(name) if os.path.exists(name) else name, weights or None)  # noqa: PTH100, PTH110
        for version in versions:
            version.start(*source)  # converts and fuses
        starts.append((model, cell(*in_turns(lambda each, source=source: each.start(*source), 9), digits=2)))
        for context in arguments.contexts:
            ours, theirs = in_turns(lambda each, what=(*source, context): each.run(*what), arguments.rounds)
            figures = zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)
            print_row([model, f"{context:,}", *(cell(*pair) for pair in figures)])
    print_header(["Model", "A second start, s"])
    for row in starts:
        print_row(row)


if __name__ == "__main__":
    main()
