"""Tools: how a caller describes them, and how each family of models writes a call."""
