"""Decoding with and without speculation, on real text. Both give the same answer, which is checked.

python benchmarks/speculation.py [MODEL ...] [--weights int4] [--backend vulkan] [--rounds 3]
"""

import argparse
import inspect
import statistics
import textwrap
from pydoc_data.topics import topics

from timing import print_header, print_row, print_setting

import edgeattn

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
TOKENS = 128

PROSE = " ".join(topics["objects"].split("\n\n", 1)[1].split()[:130])
MISSPELT = PROSE.replace(" the ", " teh ").replace("value", "valeu")
CODE = inspect.getsource(textwrap.indent)


def begun(question, start):
    """Models this small seldom do as they are told, unless their answer has been started for them."""
    return [{"role": "user", "content": question}, {"role": "assistant", "content": start}]


SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 0}
TASKS = {
    "Copy a paragraph": (begun(f"Repeat this text word for word:\n\n{PROSE}", PROSE.split(".")[0]), {}),
    "Mend its typos": (
        begun(
            f"Correct the spelling in this text:\n\n{MISSPELT}",
            PROSE.split(".")[0],
        ),
        {},
    ),
    "Rename a variable": (
        begun(
            f"Rename `text` to `source` in this function:\n\n```python\n{CODE}```",
            "```python\ndef indent(source, prefix,",
        ),
        {},
    ),
    "Summarise": (f"{PROSE}\n\nSummarise this text.", {}),
    "Explain, greedy": ("Explain how a lighthouse works, in detail.", {}),
    "A story, sampled": ("Write a story about a lighthouse keeper.", SAMPLED),
}


def race(model, prompt, options, rounds):
    """The stats of each round without speculation, and with. They take turns at going first."""
    stats, tokens = {False: [], True: []}, set()
    for turn in range(rounds):
        for speculate in (False, True)[:: -1 if turn % 2 else 1]:
            answer = model.generate(prompt, max_tokens=TOKENS, speculate=speculate, **options)
            "".join(answer)
            stats[speculate].append(answer.stats)
            tokens.add(tuple(answer.tokens))
    assert len(tokens) == 1 or model.report.on_device, "speculation changed an answer"
    return stats[False], stats[True]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--weights")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_setting()
    for name in arguments.models:
        with edgeattn.load(name, backend=arguments.backend, weights=arguments.weights) as model:
            columns = ["Tokens", "Accepted of drafted", "Without, tokens/s", "With", "Gain"]
            print_header([name.rpartition("/")[2], *columns])
            for label, (prompt, options) in TASKS.items():
                without, with_ = race(model, prompt, options, arguments.rounds)
                rates = (statistics.median(x.decode_rate for x in each) for each in (without, with_))
                gain = statistics.median(
                    a.decode_rate / b.decode_rate for a, b in zip(with_, without, strict=True)
                )
                last = with_[-1]
                counts = [last.answer_tokens, f"{last.accepted_tokens} of {last.drafted_tokens}"]
                print_row([label, *counts, *(f"{each:.1f}" for each in rates), f"{gain:.2f}x"])


if __name__ == "__main__":
    main()
