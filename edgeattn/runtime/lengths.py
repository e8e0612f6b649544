"""Which of a step's tokens are real, for attentions in which padding takes no place in the cache."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.graph.manifest import Attention, Cache
from edgeattn.op import Array


class Lengths(NamedTuple):
    past: list[int]
    """For each row, the real tokens before this step."""
    real: Array
    """bool (batch, tokens)."""
    width: int
    """The past's and the step's tokens, with their padding."""

    @property
    def positions(self) -> Array:
        counts = self.real.cumsum(axis=1, dtype=np.int64)
        return np.maximum(counts + np.array(self.past, np.int64)[:, None] - 1, 0)  # type: ignore[no-any-return]


def require_right_padding(attention: Attention, real: Array | None) -> None:
    """For an attention with a mask, whose rows and columns still count the padding that was left out."""
    if real is not None and (real[:, 1:] > real[:, :-1]).any():
        raise BadInput(f"{attention.name!r} has an attention bias, so it takes padding only on the right")


def read_lengths(cache: Cache, feeds: Mapping[str, Any], past_slots: int | None) -> Lengths:
    """`past_slots` is the length of the past as it was fed, or None if the model takes none."""
    assert cache.lengths is not None and cache.tokens is not None
    given, counted = feeds[cache.lengths], feeds[cache.tokens[0]]
    batch, tokens = len(counted), counted.shape[cache.tokens[1]]
    if not cache.from_mask:
        totals = given.reshape(-1).astype(np.int64) + 1
        if len(totals) != batch or totals.min(initial=0) < 0:
            raise BadInput(f"{cache.lengths} must hold the last position of each of the {batch} rows")
        new = np.minimum(totals, tokens)
        return Lengths((totals - new).tolist(), np.arange(tokens) < new[:, None], int(totals.max(initial=0)))

    mask = given != 0
    width = end = mask.shape[1]
    if width < tokens:
        raise BadInput(f"{cache.lengths} has {width} columns, fewer than the step's {tokens} tokens")
    if past_slots is not None and width != past_slots + tokens:
        # The past is a buffer of a fixed size, and the mask may be too: then it ends in columns of zeros.
        end = max(tokens, int(np.flatnonzero(mask.any(axis=0)).max(initial=-1)) + 1)
    past = [int(np.count_nonzero(row)) for row in mask[:, : end - tokens]]
    return Lengths(past, mask[:, end - tokens : end], width)
