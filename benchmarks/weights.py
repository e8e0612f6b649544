"""What each weight type costs and keeps: size, speed and divergence from float32, on plain onnxruntime.

python benchmarks/weights.py [--model NAME] [--peer FOLDER_FROM_GENAIS_BUILDER]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from prose import divergence, prose

from edgeattn_models import WEIGHTS, convert, locate, read_json

TOKENS, PREFILL, ROUNDS = 1024, 128, 5


def runner(graph, config, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Several sessions are alive at once, and an idle one must not spin on the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    past = {v.name: np.zeros((1, v.shape[1], 0, head_dim), np.float32) for v in session.get_inputs()[2:]}
    return lambda ids: session.run(
        ["logits"], {"input_ids": ids, "attention_mask": np.ones_like(ids), **past}
    )[0][0]


def tokens_per_second(run, ids, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        run(ids)
    return ids.size * repeats / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", help="the same model as ONNX, from another converter")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    folder = locate(arguments.model, progress=True).folder
    ids, config = np.array([prose(folder, TOKENS)]), read_json(folder / "config.json")

    with tempfile.TemporaryDirectory() as scratch:
        graphs = {
            kind: convert(folder, Path(tempfile.mkdtemp(dir=scratch)), weights=kind) for kind in WEIGHTS
        }
        if arguments.peer:
            graphs["peer"] = locate(arguments.peer, progress=True).onnx
        runs = {name: runner(graph, config, arguments.threads) for name, graph in graphs.items()}
        speeds = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name, run in runs.items():
                speeds[name].append(
                    [tokens_per_second(run, ids[:, :n], k) for n, k in ((PREFILL, 1), (1, 8))]
                )

        exact = runs["float32"](ids)
        print("| Weights | File, MiB | Mean KL | Same top token | Prefill, tokens/s | Decode, tokens/s |")
        for name, run in runs.items():
            size = sum(path.stat().st_size for path in locate(graphs[name], progress=False).files) / 2**20
            kl, same = divergence(exact, run(ids))
            prefill, decode = (statistics.median(column) for column in zip(*speeds[name], strict=True))
            print(f"| {name} | {size:.0f} | {kl:.4f} | {same:.1%} | {prefill:.0f} | {decode:.0f} |")


if __name__ == "__main__":
    main()
