"""A checkpoint's tensors as the graph wants them. No change made here alters what the model computes."""

from functools import cache

import numpy as np

from edgeattn_models.checkpoint import Checkpoint
from edgeattn_models.config import Config
from edgeattn_models.tensor import Floats, Tensor, stack


def read_parameters(config: Config, checkpoint: Checkpoint, *, balance: bool) -> dict[str, Tensor]:
    """By the checkpoint's names, with `qkv_proj` for the three. Checks every shape, and defers the rest."""
    tensors = _read_vocabulary(config, checkpoint)
    tensors["norm.weight"] = _norm(config, checkpoint.tensor("norm.weight", config.hidden))
    for index in range(len(config.layers)):
        layer = _read_layer(config, checkpoint, f"layers.{index}")
        if config.padded_head_dim != config.head_dim:
            _pad_heads(config, layer)
        for kind in ("weight", "bias") if config.qkv_bias else ("weight",):
            parts = [layer.pop(f"self_attn.{part}_proj.{kind}") for part in "qkv"]
            layer[f"self_attn.qkv_proj.{kind}"] = stack(f"layers.{index}.self_attn.qkv_proj.{kind}", parts)
        if balance:
            _balance(layer, ["self_attn.qkv_proj"], "input_layernorm")
            _balance(layer, ["mlp.gate_proj", "mlp.up_proj"], config.mlp_norm)
            _balance(layer, ["mlp.down_proj"], "mlp.up_proj")
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def _read_vocabulary(config: Config, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The embedding, and the head unless they are tied.

    A tied pair may be stored under either name or both. Two that differ were untied by fine-tuning.
    """
    names = ["embed_tokens.weight", "lm_head.weight"]
    stored = [name for name in names if name in checkpoint or not config.tied] or names
    tensors = [checkpoint.tensor(name, config.vocab, config.hidden) for name in stored]
    if config.tied and len(tensors) == 2 and all(map(np.array_equal, *(t.rows() for t in tensors))):
        tensors.pop()
    return dict(zip(names, tensors, strict=False))


def _read_layer(config: Config, checkpoint: Checkpoint, prefix: str) -> dict[str, Tensor]:
    hidden, q, kv = config.hidden, config.heads * config.head_dim, config.kv_heads * config.head_dim
    linears = {
        "self_attn.q_proj": (q, hidden, config.qkv_bias),
        "self_attn.k_proj": (kv, hidden, config.qkv_bias),
        "self_attn.v_proj": (kv, hidden, config.qkv_bias),
        "self_attn.o_proj": (hidden, q, config.output_bias),
        "mlp.gate_proj": (config.intermediate, hidden, config.mlp_bias),
        "mlp.up_proj": (config.intermediate, hidden, config.mlp_bias),
        "mlp.down_proj": (hidden, config.intermediate, config.mlp_bias),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if config.gemma:
        norms |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
    if config.qk_norm:
        norms |= {"self_attn.q_norm": config.head_dim, "self_attn.k_norm": config.head_dim}

    layer = {}
    for name, (outputs, inputs, bias) in linears.items():
        layer[f"{name}.weight"] = checkpoint.tensor(f"{prefix}.{name}.weight", outputs, inputs)
        if bias:
            layer[f"{name}.bias"] = checkpoint.tensor(f"{prefix}.{name}.bias", outputs)
    for name, size in norms.items():
        layer[f"{name}.weight"] = _norm(config, checkpoint.tensor(f"{prefix}.{name}.weight", size))
    return layer


def _norm(config: Config, weight: Tensor) -> Tensor:
    return weight.map(lambda values: values + np.float32(1)) if config.gemma else weight


def _pad_heads(config: Config, layer: dict[str, Tensor]) -> None:
    """Each half of a head gets its own zeros, since RoPE pairs one half with the other."""
    # The zeros lower a head's root mean square by this much.
    shrinkage = np.float32((config.head_dim / config.padded_head_dim) ** 0.5)
    for name, tensor in layer.items():
        if name.startswith("self_attn.") and name != "self_attn.o_proj.bias":
            axis = 1 if name == "self_attn.o_proj.weight" else 0
            layer[name] = tensor.widen(axis, config.head_dim // 2, config.padded_head_dim // 2)
            if name.endswith("_norm.weight"):
                layer[name] = layer[name].map(lambda values: values * shrinkage)


def _balance(layer: dict[str, Tensor], readers: list[str], producer: str) -> None:
    """Even out the columns of `readers`, and undo that in the norm or matrix that produces their input.

    Training leaves small weights on the channels whose activations are large. Quantizing in blocks loses
    the former, and the latter drown their neighbours: moving a factor across helps both.
    """
    matrix = stack("", [layer[f"{name}.weight"] for name in readers])

    @cache
    def factors() -> Floats:
        energy = np.zeros(matrix.shape[1])
        for rows in matrix.rows():
            squares = np.square(rows)
            energy += (1 / (squares.sum(axis=1) + np.float32(1e-20))) @ squares  # each row counts the same
        relative = np.maximum(energy / (energy.mean() or 1), 1e-3)
        return np.asarray(relative**-0.5, np.float32)

    for name in readers:
        layer[f"{name}.weight"] = layer[f"{name}.weight"].scale_columns(factors)
    for name in layer.keys() & {f"{producer}.weight", f"{producer}.bias"}:
        layer[name] = layer[name].divide_rows(factors)
