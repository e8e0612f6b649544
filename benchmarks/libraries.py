"""optimum and fastembed on edgeattn's session, beside themselves on onnxruntime's, with real models.

    .venv-libraries/bin/python benchmarks/libraries.py FOLDER [PART ...]

.ci/libraries makes that environment, and docs/benchmarks.md gives the commands that fill FOLDER.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import hf_hub_download
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction, ORTModelForSpeechSeq2Seq
from prose import prose
from timing import interleaved, print_header, print_row, print_setting

import edgeattn

MINILM = "Xenova/all-MiniLM-L6-v2"
GREEDY = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False}


def optimum(kind, folder, threads, **options):
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = threads
    return kind.from_pretrained(folder, session_options=session_options, **options)


def causal(folder, threads):
    folder /= "optimum-smollm2"
    model = optimum(ORTModelForCausalLM, folder, threads)

    def generate(tokens, binding=False, **options):
        ids = torch.tensor([prose(folder, tokens)])
        return partial(answer, ids, binding, options)

    def answer(ids, binding, options):
        model.use_io_binding = binding
        return model.generate(ids, attention_mask=torch.ones_like(ids), **GREEDY, **options)[0, -32:].numpy()

    return {
        "ORTModelForCausalLM, SmolLM2-135M: 32 tokens after 32": generate(32),
        "The same with I/O binding": generate(32, binding=True),
        "The same after 512": generate(512),
    }


def speech(folder, threads):
    model = optimum(ORTModelForSpeechSeq2Seq, folder / "optimum-whisper-tiny", threads)
    features = np.random.default_rng(0).standard_normal((1, 80, 300), np.float32).repeat(10, axis=2) / 2
    transcribe = partial(model.generate, torch.from_numpy(features), language="en", **GREEDY)
    return {"ORTModelForSpeechSeq2Seq, whisper-tiny: 32 tokens": lambda: transcribe()[0].numpy()}


def minilm():
    """Its folder, and 16 texts of 8 to 128 tokens."""
    for name in ("config", "tokenizer_config", "special_tokens_map", "tokenizer"):
        folder = Path(hf_hub_download(MINILM, f"{name}.json")).parent
    hf_hub_download(MINILM, "onnx/model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = prose(folder, 128)
    return folder, tokenizer, [tokenizer.decode(ids[1:count]) for count in range(7, 128, 8)]


def features(_, threads):
    folder, tokenizer, texts = minilm()
    model = optimum(ORTModelForFeatureExtraction, folder, threads, subfolder="onnx", file_name="model.onnx")

    def states(batch):
        return model(**batch).last_hidden_state[batch.attention_mask == 1].numpy()

    one, many = (tokenizer(each, padding=True, return_tensors="pt") for each in (texts[1:2], texts))
    return {
        "ORTModelForFeatureExtraction, all-MiniLM-L6-v2: 1 short text": partial(states, one),
        "The same, 16 texts": partial(states, many),
    }


def fastembed(_, threads):
    folder, _, texts = minilm()
    model = TextEmbedding(MINILM, threads=threads, specific_model_path=str(folder))
    return {
        "fastembed, all-MiniLM-L6-v2: 1 short text": lambda: np.array([*model.embed(texts[1:2])]),
        "The same, 16 texts": lambda: np.array([*model.embed(texts)]),
    }


def agreement(ours, theirs):
    if theirs.dtype.kind == "i":
        return f"{(ours == theirs).sum()} of {len(theirs)} tokens"
    return f"error {np.abs(ours - theirs).max() / np.abs(theirs).max():.0e}"


def main():
    parts = {each.__name__: each for each in (causal, speech, features, fastembed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", default=[*parts], help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)

    def loaded():
        return [parts[part](arguments.folder, arguments.threads) for part in arguments.parts]

    plain = loaded()
    edgeattn.replace_onnxruntime()
    print_setting("onnxruntime", "optimum-onnx", "fastembed")
    print_header(["Library and model", "Agreement", "onnxruntime", "edgeattn", "Ratio"])
    for theirs, ours in zip(plain, loaded(), strict=True):
        for name in ours:
            work = {"onnxruntime": theirs[name], "edgeattn": ours[name]}
            before, after = interleaved(work, rounds=arguments.rounds, turn=0.5).values()
            times = (f"{each.seconds * 1e3:.1f} ms ±{each.spread:.0%}" for each in (before, after))
            print_row([name, agreement(ours[name](), theirs[name]()), *times, f"{before.over(after):.2f}x"])


if __name__ == "__main__":
    main()
