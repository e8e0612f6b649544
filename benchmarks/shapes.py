"""A Llama with random weights in Q4_0, for llama.cpp to read. `edgeattn bench SHAPE` needs no file.

python benchmarks/shapes.py SHAPE OUT.gguf    # or a config.json
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from edgeattn.bench.shapes import SHAPES
from edgeattn_models import read_json

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEVIATION = 0.02


def tensors(config: dict) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each weight: its name in GGUF, and its shape."""
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[f"num_{kind}_heads"] * _head_dim(config) for kind in ("attention", "key_value"))
    yield "token_embd", (vocab, hidden)
    yield "output_norm", (hidden,)
    if not config.get("tie_word_embeddings"):
        yield "output", (vocab, hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in (
            ("attn_norm", (hidden,)),
            ("attn_q", (queries, hidden)),
            ("attn_k", (keys, hidden)),
            ("attn_v", (keys, hidden)),
            ("attn_output", (hidden, queries)),
            ("ffn_norm", (hidden,)),
            ("ffn_gate", (inner, hidden)),
            ("ffn_up", (inner, hidden)),
            ("ffn_down", (hidden, inner)),
        ):
            yield f"blk.{layer}.{name}", shape


def write_gguf(config: dict, path: Path) -> Path:
    """Every matrix is Q4_0, the vocabulary too, as in the file that genai's builder writes."""
    import gguf

    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_rope_dimension_count(_head_dim(config))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-5))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    for name, shape in tensors(config):
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        # A block is a float16 scale and 32 codes. Either sign keeps the weights' mean at 0.
        blocks = rng.integers(256, size=(shape[0], shape[1] // 32, 18), dtype=np.uint8)
        scales = rng.choice(np.array([-1, 1], np.float16) * _DEVIATION / 4.6, (*blocks.shape[:2], 1))
        blocks[..., :2] = scales.view(np.uint8)
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(f"{name}.weight", blocks.reshape(shape[0], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _head_dim(config: dict) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    llamas = {name: config for name, config in SHAPES.items() if config["model_type"] == "llama"}
    parser.add_argument("shape", help=", ".join(llamas))
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    write_gguf(llamas.get(arguments.shape) or read_json(Path(arguments.shape)), arguments.out)


if __name__ == "__main__":
    main()
