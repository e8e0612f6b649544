"""The sizes of some well-known models, as their config.json gives them."""

from typing import Any, TypeAlias

Config: TypeAlias = dict[str, Any]

_SMOLLM2: Config = {
    "model_type": "llama",
    "head_dim": 64,
    "vocab_size": 49_152,
    "max_position_embeddings": 8192,
}


def _sizes(hidden: int, inner: int, layers: int, heads: int, kv_heads: int) -> Config:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": True,
    }


SHAPES: dict[str, Config] = {
    "smollm2-135m": _SMOLLM2 | _sizes(576, 1536, 30, 9, 3),
    "smollm2-360m": _SMOLLM2 | _sizes(960, 2560, 32, 15, 5),
    "llama-3.2-1b": {
        "model_type": "llama",
        **_sizes(2048, 8192, 16, 32, 8),
        "head_dim": 64,
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
    },
    "lfm2.5-350m": {
        "model_type": "lfm2",
        **_sizes(1024, 4608, 16, 16, 8),
        "head_dim": 64,
        "vocab_size": 65_536,
        "max_position_embeddings": 128_000,
        "layer_types": ["full_attention" if at in (2, 5, 8, 10, 12, 14) else "conv" for at in range(16)],
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": False,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        **_sizes(1024, 3584, 24, 8, 2),
        "head_dim": 256,
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "partial_rotary_factor": 0.25,
        "rope_parameters": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        **_sizes(1536, 6144, 35, 8, 1),
        "head_dim": 256,
        "vocab_size": 262_144,
        "max_position_embeddings": 131_072,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "sliding_window": 512,
        "global_head_dim": 512,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 256,
    },
}
