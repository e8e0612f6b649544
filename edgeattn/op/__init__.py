"""Plain data and its meaning: what one attention computes, and the float64 reference that defines it."""

from edgeattn.op.pages import CallerPages
from edgeattn.op.rope import Rope
from edgeattn.op.spec import MAX_DIM, Array, AttentionSpec, Rotation
from edgeattn.op.storage import ELEMENTS, KV, KV_TYPES, STORAGE

__all__ = [
    "ELEMENTS",
    "KV",
    "KV_TYPES",
    "MAX_DIM",
    "STORAGE",
    "Array",
    "AttentionSpec",
    "CallerPages",
    "Rope",
    "Rotation",
]
