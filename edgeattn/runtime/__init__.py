"""What runs: the op on its own, and fused graphs in onnxruntime."""
