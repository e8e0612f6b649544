"""A whole model on a GPU backend: what a token costs the host, and how near its logits are to the CPU's.

    python benchmarks/on_device.py [--backend vulkan] [--model NAME] [--tokens N] [--only token|accuracy]

For its speed beside llama.cpp's on the same device, see race.py.
"""

import argparse
import statistics
import time
from collections import Counter

import numpy as np
from prose import divergence, prose
from timing import print_header, print_row, print_setting

import edgeattn
from edgeattn.plugin.choice import choose
from edgeattn_models import locate

_DECODED = 24


def token(arguments, ids: list[int]) -> None:
    """The host's time is the calling thread's on a processor, from a token to its logits, driver included."""
    counts, seconds = choose(arguments.backend, None, []).backend.counts, []
    with edgeattn.load(arguments.model, backend=arguments.backend, weights="int4") as model:
        assert model.report.on_device, model.report.obstacle
        decoder = model._scheduler.failover.decoder
        decoder.forward([(cache := decoder.manager.new(), ids[:_DECODED])])
        for each in ids[_DECODED : 2 * _DECODED]:
            before, start = Counter(counts), time.thread_time()
            decoder.forward([(cache, [each])])
            seconds.append(time.thread_time() - start)
        last = counts - before
    names = ("submits", "reads", "dispatches", "bytes sent", "bytes read")
    print_header(["Host, ms a token", *map(str.capitalize, names)])
    print_row([f"{statistics.median(seconds) * 1e3:.2f}", *(f"{last[name]:,}" for name in names)])


def accuracy(arguments, ids: list[int]) -> None:
    def logits(backend: str, precision: str, count: int) -> np.ndarray:
        with edgeattn.load(arguments.model, backend=backend, weights=precision, kv=precision) as model:
            assert backend == "cpu" or model.report.on_device, model.report.obstacle
            return model.conversation().feed(ids[:count], all_logits=True)

    exact, few = logits("cpu", "float32", len(ids)), min(len(ids), 128)
    error = np.abs(logits(arguments.backend, "float32", few) - exact[:few]).max()
    print(f"\nWith float32 weights and cache, {few} tokens' logits are within {error:.1e} of the CPU's.")
    print_header(["int8 weights and cache", f"Mean KL from float32, {len(ids):,} tokens", "Same top token"])
    for backend in ("cpu", arguments.backend):
        kl, agreement = divergence(exact, logits(backend, "int8", len(ids)))
        print_row([backend, f"{kl:.2g}", f"{agreement:.1%}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="vulkan")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=512, help="for the divergence")
    parser.add_argument("--only", choices=("token", "accuracy"))
    arguments = parser.parse_args()
    ids = prose(locate(arguments.model, progress=True).folder, max(arguments.tokens, 2 * _DECODED))
    print_setting("onnxruntime")
    for part in (token, accuracy):
        if arguments.only in (None, part.__name__):
            part(arguments, ids)


if __name__ == "__main__":
    main()
