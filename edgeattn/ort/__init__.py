"""All that touches onnxruntime: the stand-in session, the bridge to the backends, and `verify`."""
