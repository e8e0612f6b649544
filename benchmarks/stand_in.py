"""edgeattn.InferenceSession beside onnxruntime's, in the same NumPy code, on real models.

    python benchmarks/stand_in.py FOLDER [PART ...]

docs/benchmarks.md gives the commands that fill FOLDER.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from prose import encode
from timing import interleaved, print_header, print_row, print_setting

import edgeattn

PROMPT = "The lighthouse keeper had not spoken to anyone for three weeks, and when the boat came in he"
SENTENCES = ["A man is playing a guitar.", PROMPT, "Rain is expected in the north.", "Where is the station?"]
NEW_TOKENS = 32


def sessions(path, threads, **fusing):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    plain = onnxruntime.InferenceSession(str(path), options)
    return {
        "onnxruntime": plain,
        "edgeattn": edgeattn.InferenceSession(path, threads=threads, strict=True, **fusing),
    }


class GreedyLoop:
    """Greedy generation, as it is usually written."""

    def __init__(self, session, **constant):
        self.session, self.constant = session, constant
        self.inputs = [each.name for each in session.get_inputs()]
        self.outputs = [each.name.replace("present", "past_key_values") for each in session.get_outputs()]
        self.empty = {
            each.name: np.zeros((1, each.shape[1], 0, 64), np.float32)
            for each in session.get_inputs()
            if each.name.startswith("past")
        }

    def step(self, ids, past, seen):
        known = {
            "input_ids": ids,
            "attention_mask": np.ones((1, seen + ids.shape[1]), np.int64),
            "position_ids": np.arange(seen, seen + ids.shape[1])[None],
            "cache_position": np.arange(seen, seen + ids.shape[1]),
            "use_cache_branch": np.array([seen > 0]),
            **self.constant,
            **past,
        }
        logits, *presents = self.session.run(None, {name: known[name] for name in self.inputs})
        kept = {name: each for name, each in zip(self.outputs[1:], presents, strict=True) if len(each)}
        return logits[:, -1], {**past, **kept}

    def generate(self, ids, count, past=None, seen=0):
        """The logits before each new token."""
        past, rows = past or self.empty, []
        for _ in range(count):
            logits, past = self.step(ids, past, seen)
            seen, ids = seen + ids.shape[1], logits.argmax(axis=-1)[None]
            rows.append(logits[0])
        return np.array(rows)


def compare(name, work, agreement, rounds=5):
    """`work` has a function for each runtime."""
    theirs, ours = (each() for each in work.values())
    plain, fused = interleaved(work, rounds=rounds, turn=0.2).values()
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    times = (f"{each.seconds * 1e3:.1f} ms ±{each.spread:.0%}" for each in (plain, fused))
    print_row(
        [name, agreement(ours, theirs), f"{error:.0e}", *times, f"{plain.seconds / fused.seconds:.2f}x"]
    )


def same_tokens(ours, theirs):
    return f"{(ours.argmax(axis=-1) == theirs.argmax(axis=-1)).sum()} of {len(ours)} tokens"


def decoder(folder, threads):
    ids = np.array([encode(folder, PROMPT)])
    loops = {name: GreedyLoop(each) for name, each in sessions(folder / "model.onnx", threads).items()}
    work = {name: lambda loop=loop: loop.generate(ids, NEW_TOKENS) for name, loop in loops.items()}
    compare(folder.name, work, same_tokens)


def encoder_decoder(folder, threads):
    if "whisper" in folder.name:
        features = np.random.default_rng(0).standard_normal((1, 80, 300), np.float32).repeat(10, axis=2) / 2
        source, start = {"input_features": features}, [50258, 50259, 50359, 50363]  # English, no timestamps
    else:
        ids = np.array([encode(folder, f"translate English to German: {PROMPT}")])
        source, start = {"input_ids": ids, "attention_mask": np.ones_like(ids)}, [0]
    encoders = sessions(folder / "encoder_model.onnx", threads)
    decoders = sessions(folder / "decoder_model_merged.onnx", threads)

    def run(name):
        hidden = encoders[name].run(None, source)[0]
        loop = GreedyLoop(
            decoders[name], encoder_hidden_states=hidden, encoder_attention_mask=source.get("attention_mask")
        )
        return loop.generate(np.array([start]), NEW_TOKENS)

    compare(folder.name, {name: lambda name=name: run(name) for name in encoders}, same_tokens)


def embeddings(threads):
    path, tokenizer = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json")
    )
    both = sessions(path, threads)
    texts = [[token for token in encode(Path(tokenizer).parent, text) if token] for text in SENTENCES]
    batches = {"1 short text": texts[:1], "16 padded texts": texts * 4, "256 tokens": [(texts[1] * 20)[:256]]}

    def least_cosine(ours, theirs):
        cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        return f"cosine {cosines.min():.6f}"

    for label, rows in batches.items():
        ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows], np.int64)
        feeds = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": 0 * ids}

        def pooled(session, feeds=feeds):
            return (session.run(None, feeds)[0] * feeds["attention_mask"][..., None]).sum(axis=1)

        work = {name: lambda each=each: pooled(each) for name, each in both.items()}
        compare(f"all-MiniLM-L6-v2, {label}", work, least_cosine, rounds=9)


def long_decode(folder, threads, context=2048):
    path, ids = folder / "model.onnx", np.random.default_rng(0).integers(100, 40000, (1, context))
    loops = {name: GreedyLoop(each) for name, each in sessions(path, threads).items()}
    loops['edgeattn, kv="int8"'] = GreedyLoop(edgeattn.InferenceSession(path, threads=threads, kv="int8"))
    work = {}
    for name, loop in loops.items():
        past = loop.empty
        for seen in range(0, context, 256):
            past = loop.step(ids[:, seen : seen + 256], past, seen)[1]
        work[name] = lambda loop=loop, past=past: loop.generate(ids[:, :1], 16, past, context)
    times = interleaved(work, rounds=7, turn=0.2)
    print_header([f"{folder.name} at {context} tokens", "Tokens/s", "Ratio"])
    for name, each in times.items():
        ratio = times["onnxruntime"].seconds / each.seconds
        print_row([name, f"{16 / each.seconds:.1f} ±{each.spread:.0%}", f"{ratio:.2f}x"])


_FUSE = """
import json, pathlib, sys, time
start = time.perf_counter()
import edgeattn.graph.model
imported = time.perf_counter()
edgeattn.graph.fuse_model(pathlib.Path(sys.argv[1]))
peak = int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
print(json.dumps([imported - start, time.perf_counter() - imported, peak / 1024]))
"""


def fusing(*paths):
    import onnx

    print_header(["Fusing", "Nodes", "File", "Imports", "Seconds", "A node", "Peak memory"])
    for path in paths:
        runs = [json.loads(subprocess.check_output([sys.executable, "-c", _FUSE, path])) for _ in range(3)]
        imports, seconds, peak = np.median(runs, axis=0)
        nodes, size = len(onnx.load(path).graph.node), path.stat().st_size / 2**20
        cells = (f"{size:.0f} MiB", f"{imports:.2f}", f"{seconds:.2f}", f"{seconds / nodes * 1e6:.0f} µs")
        print_row([path.parent.name, nodes, *cells, f"{peak:.0f} MiB"])


def main():
    parts = ["smollm2", "distilgpt2", "whisper-tiny", "t5-small", "minilm", "long", "fusing"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", default=parts, help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    folder, threads = arguments.folder, arguments.threads
    print_setting("onnxruntime")
    if {*arguments.parts} & {*parts[:5]}:
        print_header(["Model", "Agreement", "Error", "onnxruntime", "edgeattn", "Ratio"])
    for part in sorted(arguments.parts, key=lambda part: part not in parts[:5]):
        if part in parts[:4]:
            (decoder if part in parts[:2] else encoder_decoder)(folder / f"optimum-{part}", threads)
        elif part == "minilm":
            embeddings(threads)
        elif part == "long":
            long_decode(folder / "genai-int4", threads)
        elif part == "fusing":
            fusing(*(folder / f"optimum-{name}" / "model.onnx" for name in ("distilgpt2", "smollm2")))
        else:
            parser.error(f"there is no part {part!r}")


if __name__ == "__main__":
    main()
