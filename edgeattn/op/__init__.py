"""Plain data and its meaning: what one attention computes, and the float64 reference that defines it."""

from edgeattn.op.pages import CallerPages
from edgeattn.op.rope import Rope
from edgeattn.op.spec import KV, KV_TYPES, MAX_DIM, Array, AttentionSpec, Rotation

__all__ = ["KV", "KV_TYPES", "MAX_DIM", "Array", "AttentionSpec", "CallerPages", "Rope", "Rotation"]
