"""The fields that apply in each family, with what transformers assumes where config.json is silent."""

from typing import Any

_COMMON = {
    "head_dim": None,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "original_max_position_embeddings": None,
    "partial_rotary_factor": None,
    "rms_norm_eps": 1e-6,
    "rope_parameters": None,
    "rope_scaling": None,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "vocab_size": 32_000,
}
_MISTRAL = _COMMON | {
    "hidden_act": "silu",
    "intermediate_size": 14_336,
    "layer_types": None,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
_QWEN = _MISTRAL | {
    "intermediate_size": 22_016,
    "max_position_embeddings": 32_768,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "vocab_size": 151_936,
}
_GEMMA = _COMMON | {
    "attention_bias": False,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "layer_types": None,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA3 = _GEMMA | {
    "max_position_embeddings": 131_072,
    "rope_local_base_freq": 10_000.0,
    "rope_theta": 1_000_000.0,
    "sliding_window_pattern": 6,
    "vocab_size": 262_208,
}

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _COMMON
    | {
        "attention_bias": False,
        "hidden_act": "silu",
        "intermediate_size": 11_008,
        "max_position_embeddings": 2048,
        "mlp_bias": False,
        "num_key_value_heads": None,
    },
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"attention_bias": False, "head_dim": 128},
    "gemma2": _GEMMA
    | {
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 8192,
        "vocab_size": 256_000,
    },
    "gemma3_text": _GEMMA3 | {"final_logit_softcapping": None},
    "gemma3": _GEMMA3,  # of its text_config; the multimodal model does not cap its logits
}

NULLABLE = {"attn_logit_softcapping", "final_logit_softcapping", "num_key_value_heads", "sliding_window"}
"""Where null does not stand for the default. It turns the feature off, or gives each head its own keys."""
