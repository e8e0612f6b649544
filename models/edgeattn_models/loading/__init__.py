"""From a name to a fused model: known by its content, converted once, and prepared for a phone."""
