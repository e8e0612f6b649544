"""A whole model on a GPU: its weights and activations on the device, and a step as one recording."""
