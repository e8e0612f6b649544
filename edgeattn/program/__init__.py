"""A whole model as data: its ops, weights, feeds and manifest, and a NumPy interpreter."""
