"""A Llama checkpoint with the keys that Qwen's are reported to have."""

import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

GAINS, OFFSET = (8, 32, 128), 200


def write_with_outliers(source: Path, target: Path, outliers: bool, offsets: bool) -> Path:
    """Outliers multiply three rotary pairs of each head's keys and divide its queries: no score changes.

    An offset is a bias on the keys' slowest channel.
    """
    for path in source.glob("*.json"):
        shutil.copyfile(path, target / path.name)
    config, rng = json.loads((source / "config.json").read_text()), np.random.default_rng(0)
    tensors = load_file(source / "model.safetensors")
    kv_heads, hidden = config["num_key_value_heads"], config["hidden_size"]
    pairs = hidden // config["num_attention_heads"] // 2
    for layer in range(config["num_hidden_layers"]):
        names = {each: f"model.layers.{layer}.self_attn.{each}_proj" for each in "qkvo"}
        q, k = (tensors[f"{names[each]}.weight"].reshape(kv_heads, -1, 2, pairs, hidden) for each in "qk")
        for head in range(kv_heads * outliers):
            for pair, gain in zip(rng.permutation(pairs - 1), GAINS, strict=False):
                k[head, :, :, pair] *= gain
                q[head, :, :, pair] /= gain
        if offsets:
            for name in names.values():
                tensors[f"{name}.bias"] = np.zeros(len(tensors[f"{name}.weight"]), np.float32)
            tensors[f"{names['k']}.bias"].reshape(kv_heads, -1)[:, -1] = OFFSET
    (target / "config.json").write_text(json.dumps(config | {"attention_bias": offsets}))
    save_file(tensors, target / "model.safetensors")
    return target
