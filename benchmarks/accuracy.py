"""What a smaller cache costs a real model: its predictions and its recall, beside a float32 cache's.

python benchmarks/accuracy.py [divergence] [recall] [--model NAME] [--tokens N] [--text FILE] [--backend NAME]
                              [--outliers] [--offsets]
"""

import argparse
import tempfile
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
from outliers import write_with_outliers
from prose import divergence as compared
from prose import encode, log_softmax, long_prose, prose
from timing import print_header, print_row, print_setting

import edgeattn
from edgeattn_models import locate

STRETCH = 1000  # positions in a row of the table
SLICE = 64  # int4 ages at multiples of this, so each token sees as many 4-bit pages as it would in a decode
# Facts that differ only in a name are too hard: SmolLM2-135M recalls one in twenty, with any cache.
CUES = (
    "The lighthouse keeper's dog is called",
    "Grandmother's favourite soup is made of",
    "The password for the wine cellar is",
    "Captain Hargreaves named his submarine",
    "The winning racehorse at Ascot was",
    "Our volcano expedition's code word is",
    "The violinist's secret nickname is",
    "The bakery on Elm Street is known as",
    "Queen Matilda hid her crown under the",
    "The astronaut's lucky charm is a",
)
WORDS = ("walrus", "pepper", "marble", "tulip", "falcon", "copper", "lemon", "anchor", "velvet", "cactus")
FACTS_APART = 60  # tokens


def divergence(models, folder, arguments):
    ids = prose(folder, arguments.tokens, arguments.text)
    conversations = {kv: model.conversation() for kv, model in models.items()}
    smaller = list(models)[1:]
    print_header(["Positions", *(f"{kv}: mean KL, same top token" for kv in smaller)])
    for start in range(0, len(ids), STRETCH):
        end, parts, weights = min(start + STRETCH, len(ids)), [], []
        for at, stop in pairwise([start, *range(start // SLICE * SLICE + SLICE, end, SLICE), end]):
            exact, *others = (each.feed(ids[at:stop], all_logits=True) for each in conversations.values())
            parts.append([compared(exact, other) for other in others])
            weights.append(len(exact))
        means = np.average(parts, axis=0, weights=weights)
        print_row([f"{start:,} to {end:,}", *(f"{kl:.2g}, {same:.1%}" for kl, same in means)])
    shares = (models[kv].cache_nbytes / models["float32"].cache_nbytes for kv in smaller)
    print_row(["Bytes, of float32's", *(f"{each:.1%}" for each in shares)])


def recall(models, folder, arguments):
    """Facts are planted early in a long text. Each is asked for after each quarter of it."""
    lengths = [arguments.tokens * quarters // 4 for quarters in range(1, 5)]
    answers = {(length, kv): [] for length in lengths for kv in models}
    for seed in range(arguments.prompts):
        rng = np.random.default_rng(seed)
        facts = list(zip(rng.permutation(CUES), rng.permutation(WORDS), strict=True))
        ids = long_prose(folder, arguments.tokens)
        for index, (cue, word) in reversed(list(enumerate(facts, 1))):
            ids[index * FACTS_APART : index * FACTS_APART] = encode(folder, f"\n\n{cue} {word}.\n\n")
        for kv, model in models.items():
            conversation = model.conversation()
            for length in lengths:
                conversation.feed(ids[len(conversation) : length])
                answers[length, kv] += [ask(conversation, folder, *fact) for fact in facts]
            conversation.close()
    print_header(
        ["Asked at", "Cache", "Recalled", "Of those, by float32 too", "Mean chance of the right word"]
    )
    for (length, kv), found in answers.items():
        right, chance = np.transpose(found)
        both = right @ np.transpose(answers[length, "float32"])[0]
        print_row(
            [f"{length:,}", kv, f"{right.sum():.0f} of {len(right)}", int(both), f"{chance.mean():.3f}"]
        )


def ask(conversation, folder, cue, word):
    """Whether greedy decoding gives the word, and its chance."""
    answer = encode(folder, f" {word}")
    logits = conversation.feed(encode(folder, f"\n\n{cue}") + answer[:-1], all_logits=True)[-len(answer) :]
    conversation.undo()
    return logits.argmax(axis=1).tolist() == answer, np.exp(
        log_softmax(logits)[range(len(answer)), answer].sum()
    )


def main() -> None:
    parts = {part.__name__: part for part in (divergence, recall)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; both by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=7900)
    parser.add_argument("--text", type=Path, help="UTF-8 prose; by default, the Python language reference")
    parser.add_argument("--prompts", type=int, default=2, help=f"for recall, each with {len(CUES)} facts")
    parser.add_argument("--kv", nargs="+", default=["int8", "float16"])
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--outliers", action="store_true", help="scale three rotary pairs of every key")
    parser.add_argument("--offsets", action="store_true", help="add 200 to a slow channel of every key")
    arguments = parser.parse_args()
    folder, scratch = locate(arguments.model, progress=True).folder, tempfile.TemporaryDirectory()
    if arguments.outliers or arguments.offsets:
        folder = write_with_outliers(folder, Path(scratch.name), arguments.outliers, arguments.offsets)
    # float32 weights, because matmuls that quantize their activations add divergence of their own.
    options = {"backend": arguments.backend, "threads": arguments.threads, "weights": "float32"}

    print_setting("onnxruntime")
    for part in arguments.parts or parts:
        with ExitStack() as stack:
            models = {
                kv: stack.enter_context(edgeattn.load(folder, kv=kv, **options))
                for kv in ("float32", *arguments.kv)
            }
            parts[part](models, folder, arguments)


if __name__ == "__main__":
    main()
