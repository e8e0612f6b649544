"""A checkpoint of any family with random weights, which takes as long to run as the real one of its shape.

    python benchmarks/random_checkpoint.py SHAPE FOLDER

SHAPE is a name that `edgeattn bench` knows, such as qwen3.5-0.8b, or a config.json. transformers tells the
tensors. The tokenizer is SmolLM2's, grown by random merges to the model's vocabulary, so that it takes about
as much memory as the real one.
"""

import argparse
import json
import math
import random
import struct
from itertools import accumulate
from pathlib import Path

import numpy as np
from shapes import SMOLLM2

from edgeattn.bench.shapes import SHAPES
from edgeattn_models import locate, read_json

_DEVIATION = 0.02
_DRAWN = 4_000_000  # weights, which then repeat
_SMALLEST_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def write_checkpoint(values: dict, folder: Path) -> None:
    import torch
    import transformers

    values = values | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    kind, builder = values.pop("model_type"), transformers.AutoModelForCausalLM
    if kind == "qwen3_5_text":  # it is published with a vision tower, and genai's builder takes it only so
        kind, builder = "qwen3_5", transformers.AutoModelForImageTextToText
        tied = values.get("tie_word_embeddings", False)
        values = {"text_config": values, "vision_config": _SMALLEST_TOWER, "tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(kind, **values)
    with torch.device("meta"):
        model = builder.from_config(config, dtype=torch.bfloat16)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    shapes = {name: tuple(x.shape) for name, x in model.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    write_weights(shapes, folder / "model.safetensors")
    write_tokenizer(folder, config.get_text_config().vocab_size)


def write_weights(shapes: dict[str, tuple[int, ...]], path: Path) -> None:
    """In bfloat16, a piece at a time: Gemma 4 E2B has 9 GB of them."""
    ends = accumulate(2 * math.prod(shape) for shape in shapes.values())
    entries = {
        name: {"dtype": "BF16", "shape": shape, "data_offsets": [end - 2 * math.prod(shape), end]}
        for (name, shape), end in zip(shapes.items(), ends, strict=True)
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    drawn = np.random.default_rng(0).standard_normal(_DRAWN, np.float32) * np.float32(_DEVIATION)
    of_matrices, of_vectors = (x.view(np.uint16)[1::2].copy() for x in (drawn, 1 + drawn))
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for at, shape in enumerate(shapes.values()):
            # Each starts elsewhere, since equal tensors would be stored once.
            values, count = (of_matrices if len(shape) > 1 else of_vectors)[at:], math.prod(shape)
            for first in range(0, count, len(values)):
                file.write(values[: count - first])


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    source, rng = locate(SMOLLM2, progress=True).folder, random.Random(0)
    tokenizer = read_json(source / "tokenizer.json")
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    pieces = [each for each in vocab if each.isalpha() and len(each) <= 4]
    while len(vocab) < vocab_size:
        left, right = rng.choices(pieces, k=2)
        if left + right not in vocab:
            vocab[left + right] = len(vocab)
            merges.append(f"{left} {right}")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_bytes((source / "tokenizer_config.json").read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_checkpoint(SHAPES.get(arguments.shape) or read_json(Path(arguments.shape)), arguments.folder)


if __name__ == "__main__":
    main()
