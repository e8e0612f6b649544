"""Fused attention, pluggable backends and a managed KV cache for ONNX transformers."""

import importlib
from typing import TYPE_CHECKING, Any

from edgeattn.errors import BadInput, ContextFull, DeviceLost, Error, OutOfMemory, Unsupported

if TYPE_CHECKING:
    from edgeattn.cache import CacheManager, KVCache
    from edgeattn.functional import attention, paged_attention
    from edgeattn.op import Rope
    from edgeattn.ort.replacing import replace_onnxruntime
    from edgeattn.ort.session import InferenceSession
    from edgeattn.plugin.registry import backends, register
    from edgeattn.text.conversation import Conversation
    from edgeattn.text.embedder import Embedder, load_embedder
    from edgeattn.text.model import Model, load
    from edgeattn.text.stream import Stream

__all__ = [
    "BadInput",
    "CacheManager",
    "ContextFull",
    "Conversation",
    "DeviceLost",
    "Embedder",
    "Error",
    "InferenceSession",
    "KVCache",
    "Model",
    "OutOfMemory",
    "Rope",
    "Stream",
    "Unsupported",
    "attention",
    "backends",
    "load",
    "load_embedder",
    "paged_attention",
    "register",
    "replace_onnxruntime",
]

# Each is imported on first use, so that `edgeattn --help` does not wait for NumPy.
_HOMES = {
    "CacheManager": "edgeattn.cache",
    "Conversation": "edgeattn.text.conversation",
    "Embedder": "edgeattn.text.embedder",
    "InferenceSession": "edgeattn.ort.session",
    "KVCache": "edgeattn.cache",
    "Model": "edgeattn.text.model",
    "Rope": "edgeattn.op",
    "Stream": "edgeattn.text.stream",
    "attention": "edgeattn.functional",
    "backends": "edgeattn.plugin.registry",
    "load": "edgeattn.text.model",
    "load_embedder": "edgeattn.text.embedder",
    "paged_attention": "edgeattn.functional",
    "register": "edgeattn.plugin.registry",
    "replace_onnxruntime": "edgeattn.ort.replacing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'edgeattn' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
