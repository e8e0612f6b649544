"""edgeattn, onnxruntime-genai, llama.cpp and ik_llama.cpp in turn, end to end, on one model.

    python benchmarks/race.py FOLDER --llama-bench PATH --ik-llama-bench PATH [--plot race.svg]

FOLDER comes from genai's builder, and the other two get a GGUF of its shape. edgeattn is fed a token at a
time, so it does not speculate. docs/benchmarks.md has the method.
"""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path

from peers import run_genai, run_ik_llama, run_llama
from shapes import SMOLLM2, write_gguf
from timing import print_header, print_row, print_setting

import edgeattn
from edgeattn.bench.contenders import run_edgeattn
from edgeattn.bench.plot import plot
from edgeattn.bench.results import Measurements, with_spread
from edgeattn.bench.run import Workload, apart
from edgeattn_models import locate, read_json

OURS, GENAI, LLAMA, IK_LLAMA = "edgeattn", "genai", "llama.cpp", "ik_llama.cpp"
GENAI_SETTINGS = {"whole prompt": {}, "chunks of 256": {"chunk_size": 256}}
LLAMA_SETTINGS = ("-fa 1", "-fa 0", "-fa 1 -ctk q8_0 -ctv q8_0")
FIGURES = ("prefill", "decode")


def contenders(arguments, gguf: Path) -> dict:
    """A peer is named "runtime: setting". Each type of our cache counts as a runtime."""
    folder, threads, on_gpu = arguments.folder, arguments.threads, arguments.backend != "cpu"
    vocab_size = read_json(folder / "genai_config.json")["model"]["vocab_size"]
    ours = partial(apart, run_edgeattn, folder, vocab_size, backend=arguments.backend, threads=threads)
    found = {f"{OURS}, {kv} cache": partial(ours, kv=kv) for kv in arguments.kv}
    for name, search in {} if on_gpu else GENAI_SETTINGS.items():
        found[f"{GENAI}: {name}"] = partial(apart, run_genai, folder, vocab_size, threads=threads, **search)
    for setting in LLAMA_SETTINGS:
        # On the CPU it repacks the weights, and a mapped file would count beside that copy.
        flags = f"{setting} {'-ngl 99' if on_gpu else '-ngl 0 -lm none'} {arguments.llama_flags}".split()
        found[f"{LLAMA}: {setting}"] = partial(
            run_llama, arguments.llama_bench, gguf, threads=threads, flags=flags
        )
    for setting in LLAMA_SETTINGS if arguments.ik_llama_bench and not on_gpu else ():
        flags = f"{setting} -rtr 1".split()  # which repacks the weights, and maps no file
        found[f"{IK_LLAMA}: {setting}"] = partial(
            run_ik_llama, arguments.ik_llama_bench, gguf, threads=threads, flags=flags
        )
    return {name: run for name, run in found.items() if not any(each in name for each in arguments.skip)}


def runtime(name: str) -> str:
    return name.partition(":")[0]


def best(results: list[Measurements], of: str, context: int, figure: str) -> Measurements | None:
    own = [each for each in results if runtime(each.contender) == of and each.context == context]
    return max(own, key=lambda each: getattr(each, figure), default=None)


def is_worth_a_run(results: list[Measurements], name: str, context: int, probe: int) -> bool:
    """Every setting runs once at contexts up to `probe`. Then only the fastest at prefill and at decode."""
    tried = [each.context for each in results if each.contender == name and each.context <= context]
    if not tried or (context <= probe and context not in tried):
        return True
    return any(best(results, runtime(name), max(tried), figure).contender == name for figure in FIGURES)


def race(arguments, results: list[Measurements], gguf: Path) -> None:
    entrants = contenders(arguments, gguf)
    apart(_load_once, arguments.folder, arguments.backend)
    for _ in range(arguments.rounds):
        for context in sorted(arguments.contexts):
            for name in [
                each for each in entrants if is_worth_a_run(results, each, context, arguments.probe)
            ]:
                run = entrants[name](Workload(context, arguments.tokens))
                print(f"{context:6} {name:40} {run.prefill:7.1f} {run.decode:6.1f}", file=sys.stderr)
                result = next((e for e in results if (e.contender, e.context) == (name, context)), None)
                if result is None:
                    results.append(result := Measurements(name, context))
                result.add(run)
                if arguments.results:
                    arguments.results.write_text(json.dumps([asdict(each) for each in results]))


def _load_once(folder: Path, backend: str) -> None:
    """So that no run includes the memory for fusing, which happens once."""
    edgeattn.load(folder, backend=backend).close()


def bests(results: list[Measurements]) -> list[Measurements]:
    """A result for each runtime and context, with each figure from the setting that is best at it."""
    merged = []
    for of, context in dict.fromkeys((runtime(each.contender), each.context) for each in results):
        prefill, decode = (best(results, of, context, figure) for figure in FIGURES)
        peak = min(prefill.peak_nbytes, decode.peak_nbytes)
        merged.append(Measurements(of, context, prefill.prefill_rates, decode.decode_rates, peak))
    return merged


def print_tables(results: list[Measurements]) -> None:
    merged = bests(results)
    names = list(dict.fromkeys(each.contender for each in merged))
    ours, peers = [x for x in names if x.startswith(OURS)], [x for x in names if not x.startswith(OURS)]
    print_header(["", "Context", "Cache", OURS, *peers, "To the best peer"])
    contexts = sorted({each.context for each in merged})
    for figure, context, own in product((*FIGURES, "peak_nbytes"), contexts, ours):
        row = [best(merged, name, context, "prefill") for name in (own, *peers)]
        if None in row:
            continue
        value, *others = values = [getattr(each, figure) for each in row]
        if figure in FIGURES:
            cells = [with_spread(getattr(each, f"{figure}_rates")) for each in row]
            label, ratio = f"{figure.capitalize()}, tokens/s", value / max(others, default=math.nan)
        else:
            cells = [f"{each / 2**20:,.0f}" for each in values]
            label, ratio = "Peak memory, MiB", value / min(others, default=math.nan)
        print_row([label, f"{context:,}", own.split()[1], *cells, f"**{ratio:.2f}x**"])

    print_header(["Setting", "Context", "Rounds", "Prefill", "Decode", "Peak memory"])
    for each in sorted(results, key=lambda each: each.context):
        figures = (f"{each.prefill:.1f}", f"{each.decode:.1f}", each.peak_nbytes >> 20)
        print_row([each.contender, each.context, len(each.prefill_rates), *figures])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-bench", type=Path, required=True, help="built for this processor or GPU")
    parser.add_argument("--ik-llama-bench", type=Path, help="ik_llama.cpp's, which races only on the CPU")
    parser.add_argument("--llama-flags", default="", help="more of them, as --llama-flags='-dev Vulkan1'")
    parser.add_argument("--checkpoint", default=SMOLLM2, help="what FOLDER was built from")
    parser.add_argument("--backend", default="cpu", help="with a GPU, llama.cpp offloads and genai sits out")
    parser.add_argument("--kv", nargs="+", default=["int8"], help="our cache's types, which get a row each")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048, 7900])
    parser.add_argument("--probe", type=int, default=2048, help="the longest context that all settings run")
    parser.add_argument("--skip", nargs="+", default=[], help="the settings whose names hold any of these")
    parser.add_argument("--tokens", type=int, default=64, help="to decode")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--results", type=Path, help="JSON that keeps the rounds; another run adds to them")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    saved = arguments.results and arguments.results.exists() and json.loads(arguments.results.read_text())
    results = [Measurements(**each) for each in saved or ()]
    if arguments.rounds:
        config = read_json(locate(arguments.checkpoint, progress=True).folder / "config.json")
        built = read_json(arguments.folder / "genai_config.json")["model"]["decoder"]
        if any(built[size] != config[size] for size in ("hidden_size", "num_hidden_layers")):
            parser.error(
                f"{arguments.folder} was not built from {arguments.checkpoint}: name its --checkpoint"
            )
        with tempfile.TemporaryDirectory() as scratch:
            # Apart, since llama-bench's peak of memory starts from ours.
            race(arguments, results, apart(write_gguf, config, Path(scratch, "model.gguf")))
    print_setting("onnxruntime", *["onnxruntime-genai"] * (arguments.backend == "cpu"))
    print_tables(results)
    if arguments.plot:
        plot(bests(results), "", arguments.plot)


if __name__ == "__main__":
    main()
