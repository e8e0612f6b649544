"""A fused model, and what tells it from every other."""

from dataclasses import dataclass

from edgeattn.program.fused import Fused
from edgeattn_models.loading.digests import KnownFiles


@dataclass(frozen=True)
class Identity:
    """Hashes of a model as it was when loaded. Its original and its prepared folder have the same."""

    content: str | None
    """Of all its tensors, or of what its graph computes: the same in every release. Format 1 lacks it."""
    sampled: str
    """What format 1 has instead: of the configs, and of samples of the weights."""
    computation: str | None
    """Of all that keys and values depend on: the content, the settings that are applied, the type of the
    weights, and the versions of the converter and the fuser. Format 1's conversations lack it."""


@dataclass(frozen=True)
class FusedModel:
    fused: Fused
    identity: Identity
    weights: KnownFiles
    """The files that `fused` points into."""
