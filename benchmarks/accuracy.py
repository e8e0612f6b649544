"""What a smaller cache costs a real model: its next-token distributions against those with a float32 cache.

python benchmarks/accuracy.py [--model NAME] [--tokens N] [--text FILE] [--backend NAME]
"""

import argparse
from pathlib import Path

from prose import divergence, prose
from timing import print_header, print_row, print_setting

import edgeattn
from edgeattn_models import locate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument(
        "--text", type=Path, help="UTF-8 prose; by default, from the Python language reference"
    )
    parser.add_argument("--backend", default="cpu")
    arguments = parser.parse_args()
    ids = prose(locate(arguments.model, progress=True).folder, arguments.tokens, arguments.text)

    def run(kv: str):
        # float32 weights, because matrix products that round their activations add divergence of their own.
        model = edgeattn.load(arguments.model, backend=arguments.backend, kv=kv, weights="float32")
        conversation = model.conversation()
        return conversation.feed(ids, all_logits=True), model.cache_nbytes

    print_setting("onnxruntime")
    print_header(["Cache", f"Mean KL over {len(ids):,} tokens", "Same top token", "Bytes, of float32's"])
    exact, exact_nbytes = run("float32")
    for kv in ("int8", "float16"):
        logits, nbytes = run(kv)
        kl, agreement = divergence(exact, logits)
        print_row([kv, f"{kl:.2g}", f"{agreement:.1%}", f"{nbytes / exact_nbytes:.1%}"])


if __name__ == "__main__":
    main()
