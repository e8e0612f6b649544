"""Files with random weights for the peers to read. For edgeattn alone, `edgeattn bench SHAPE` needs none.

python benchmarks/shapes.py gguf CONFIG.json OUT.gguf    # for llama.cpp, in Q4_0
python benchmarks/shapes.py llama-3.2-1b FOLDER          # a checkpoint, with SmolLM2's tokenizer
python benchmarks/shapes.py qwen3-135m FOLDER            # or gemma3-135m: that family at SmolLM2's size
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from edgeattn.bench import shapes
from edgeattn_models import locate, read_json

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SMOLLM2_SIZES = _LLAMA | shapes.SHAPES["smollm2-135m"]
SHAPES = {name: _LLAMA | sizes for name, sizes in shapes.SHAPES.items() if sizes["model_type"] == "llama"} | {
    "qwen3-135m": _SMOLLM2_SIZES | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"},
    "gemma3-135m": {key: value for key, value in _SMOLLM2_SIZES.items() if key != "hidden_act"}
    | {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "sliding_window": 512},
}
_NORMS = {
    "qwen3": ("self_attn.q_norm", "self_attn.k_norm"),
    "gemma3_text": (
        "self_attn.q_norm",
        "self_attn.k_norm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
}
_DEVIATION = 0.02


def tensors(config: dict) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each weight: its name in a checkpoint, a Llama's name in GGUF, and its shape."""
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[f"num_{kind}_heads"] * _head_dim(config) for kind in ("attention", "key_value"))
    yield "model.embed_tokens", "token_embd", (vocab, hidden)
    yield "model.norm", "output_norm", (hidden,)
    if not config.get("tie_word_embeddings"):
        yield "lm_head", "output", (vocab, hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, short, shape in (
            ("input_layernorm", "attn_norm", (hidden,)),
            ("self_attn.q_proj", "attn_q", (queries, hidden)),
            ("self_attn.k_proj", "attn_k", (keys, hidden)),
            ("self_attn.v_proj", "attn_v", (keys, hidden)),
            ("self_attn.o_proj", "attn_output", (hidden, queries)),
            ("post_attention_layernorm", "ffn_norm", (hidden,)),
            ("mlp.gate_proj", "ffn_gate", (inner, hidden)),
            ("mlp.up_proj", "ffn_up", (inner, hidden)),
            ("mlp.down_proj", "ffn_down", (hidden, inner)),
        ):
            yield f"model.layers.{layer}.{name}", f"blk.{layer}.{short}", shape
        for name in _NORMS.get(config["model_type"], ()):
            yield f"model.layers.{layer}.{name}", "", (_head_dim(config) if "attn" in name else hidden,)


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
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    for _, name, shape in tensors(config):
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


def write_checkpoint(config: dict, folder: Path) -> None:
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)

    def weights(shape):
        values = np.ones(shape) if len(shape) == 1 else rng.standard_normal(shape, np.float32) * _DEVIATION
        return values.astype(np.float16)

    folder.mkdir(parents=True, exist_ok=True)
    named = {f"{name}.weight": weights(shape) for name, _, shape in tensors(config)}
    save_file(named, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for path in locate(SMOLLM2, progress=True).folder.glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)


def _head_dim(config: dict) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    kinds = parser.add_subparsers(dest="kind", required=True)
    as_gguf = kinds.add_parser("gguf")
    as_gguf.add_argument("config", type=Path)
    for each in (as_gguf, *map(kinds.add_parser, SHAPES)):
        each.add_argument("out", type=Path)
    arguments = parser.parse_args()
    if arguments.kind == "gguf":
        write_gguf(read_json(arguments.config), arguments.out)
    else:
        write_checkpoint(SHAPES[arguments.kind], arguments.out)


if __name__ == "__main__":
    main()
