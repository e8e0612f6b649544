"""An int4 cache beside an int8 one, in turns, on the CPU: prefill, decode and bytes at a long context.

python benchmarks/int4.py [MODEL ...] [--weights TYPE ...] [--context N] [--rounds N]
"""

import argparse
import itertools
from contextlib import ExitStack
from functools import partial

import numpy as np
from timing import interleaved, print_header, print_row, print_setting

import edgeattn

DECODED = 64  # in each turn, so that each ages one page


def compare(name: str, weights: str, arguments: argparse.Namespace) -> list[str]:
    rng, chats = np.random.default_rng(0), {}

    def prefill(kv):
        if kv in chats:
            chats[kv].close()
        models[kv].trim()
        chats[kv] = models[kv].conversation()
        chats[kv].feed(rng.integers(1000, size=arguments.context))

    def decode(kv):
        for token in rng.integers(1000, size=DECODED).tolist():
            chats[kv].feed([token])

    with ExitStack() as stack:
        options = {"backend": "cpu", "weights": weights, "threads": arguments.threads}
        models = {kv: stack.enter_context(edgeattn.load(name, kv=kv, **options)) for kv in ("int4", "int8")}
        cells = []
        for work, tokens in ((prefill, arguments.context), (decode, DECODED)):
            ours, theirs = interleaved(
                {kv: partial(work, kv) for kv in models}, rounds=arguments.rounds, turn=0
            ).values()
            cells.append(
                f"{tokens / ours.seconds:,.0f} / {tokens / theirs.seconds:,.0f} ({theirs.over(ours):.2f}x)"
            )
            if work is prefill:
                small, large = (model.cache_nbytes / 2**20 for model in models.values())
    return [*cells, f"{small:.1f} / {large:.1f} ({small / large:.1%})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--weights", nargs="+", default=["int4", "int8"])
    parser.add_argument("--context", type=int, default=7900)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    print_setting()
    print_header(["Model", "Weights", "Prefill, tokens/s", "Decode, tokens/s", "Cache, MiB"])
    for name, weights in itertools.product(arguments.models, arguments.weights):
        print_row([name.rpartition("/")[2], weights, *compare(name, weights, arguments)])


if __name__ == "__main__":
    main()
