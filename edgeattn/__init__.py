"""Fused attention, pluggable backends and a managed KV cache for ONNX transformers."""
