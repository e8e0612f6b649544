"""How near each model comes to the limits of memory's speed and size, and to onnxruntime-genai.

    python benchmarks/families.py FOLDER [FOLDER ...]

genai also runs the folders that its builder wrote. docs/benchmarks.md has the method.
"""

import argparse
import statistics
import sys
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from peers import run_genai
from timing import print_header, print_row, print_setting

from edgeattn.bench.contenders import run_edgeattn
from edgeattn.bench.profile import host_bandwidth
from edgeattn.bench.results import Measurements, with_spread
from edgeattn.bench.run import Workload, apart
from edgeattn.decode.decoder import Decoder
from edgeattn_models.loading.find import find


class ModelSizes(NamedTuple):
    vocab: int
    weight_nbytes: int
    """What a token reads."""
    state_nbytes: int
    """The cache's pages, and the recurrent state twice: a step reads one copy and writes another."""


@dataclass
class Entrant:
    folder: Path
    sizes: ModelSizes
    ours: Measurements
    genai: Measurements
    bandwidths: list[float] = field(default_factory=list)


def sizes_of(folder: Path, tokens: int) -> ModelSizes:
    """This also converts and fuses, so that no run includes the memory for that."""
    with closing(Decoder(find(folder, None, progress=False).read(None).fused, backend="cpu")) as decoder:
        return ModelSizes(
            decoder.vocab_size, decoder.executor.weight_nbytes, decoder.manager.nbytes_for(tokens)
        )


def run_round(entry: Entrant, workload: Workload, threads: int) -> None:
    folder, vocab = entry.folder, entry.sizes.vocab
    before = host_bandwidth(threads)
    entry.ours.add(apart(run_edgeattn, folder, vocab, workload, backend="cpu", threads=threads))
    entry.bandwidths.append(max(before, host_bandwidth(threads)))  # on a shared host it changes in seconds
    if (folder / "genai_config.json").exists():
        entry.genai.add(apart(run_genai, folder, vocab, workload, threads=threads))


def print_tables(entries: list[Entrant]) -> None:
    speeds = ["Prefill, tokens/s", "Decode, tokens/s"]
    print_header(["Model", *speeds, "Of the bandwidth", "Peak memory, MiB", "Weights", "State", "The rest"])
    for each in entries:
        ours, (_, weights, state) = each.ours, each.sizes
        memory = (ours.peak_nbytes, weights, state, ours.peak_nbytes - weights - state)
        rounds = zip(ours.decode_rates, each.bandwidths, strict=True)
        shares = sorted((rate * (weights + state) / bandwidth, bandwidth) for rate, bandwidth in rounds)
        print(each.folder.name, *(f"{x:.0%} of {of / 1e9:.0f} GB/s," for x, of in shares), file=sys.stderr)
        share = f"{statistics.median(x for x, _ in shares):.0%}"
        rates = map(with_spread, (ours.prefill_rates, ours.decode_rates))
        print_row([each.folder.name, *rates, share, *(f"{x / 2**20:,.0f}" for x in memory)])

    print_header(["genai", speeds[0], "edgeattn to it", speeds[1], "edgeattn to it", "Peak memory, MiB"])
    for each in entries:
        if (genai := each.genai).prefill_rates:
            prefill = with_spread(genai.prefill_rates), f"**{each.ours.prefill / genai.prefill:.2f}x**"
            decode = with_spread(genai.decode_rates), f"**{each.ours.decode / genai.decode:.2f}x**"
            print_row([each.folder.name, *prefill, *decode, f"{genai.peak_nbytes / 2**20:,.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=16, help="to decode")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    workload = Workload(arguments.context, arguments.tokens)
    entries = [
        Entrant(
            folder,
            apart(sizes_of, folder, sum(workload)),
            *(Measurements(name, workload.context) for name in ("edgeattn", "genai")),
        )
        for folder in arguments.folders
    ]
    for turn in range(arguments.rounds):
        for entry in entries:
            print(f"Round {turn + 1}: {entry.folder}", file=sys.stderr)
            run_round(entry, workload, arguments.threads)
    print_setting("onnxruntime-genai")
    print_tables(entries)


if __name__ == "__main__":
    main()
