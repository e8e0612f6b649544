"""Which of a step's tokens are real, for attentions in which padding takes no place in the cache.

GroupQueryAttention is told each row's length and a total length. If the total is the step's own number of
tokens, the step is a first prompt: it has no past, and shorter rows are padded on the right. In any other
step all tokens are real, and they end each row. A mask can also show padding that the op cannot describe.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import Array
from edgeattn.ort.feeds import WrongFeed
from edgeattn.program.manifest import FIRST_PROMPT, POSITIONS, REAL_KEYS, Cache, Total
from edgeattn.program.padding import has_left_padding

GRAPH_INPUTS = (POSITIONS, FIRST_PROMPT, REAL_KEYS)


class Lengths(NamedTuple):
    past: list[int]
    """For each row, the real tokens before this step."""
    real: Array
    """bool (batch, tokens): those that the step takes."""
    width: int
    """The past's and the step's tokens, with their padding."""
    first_prompt: bool = False
    real_keys: Array | None = None
    """bool (batch, tokens), where a first prompt's padding is taken too, and has to be masked."""

    def graph_input(self, name: str) -> Array:
        """One of GRAPH_INPUTS."""
        if name == POSITIONS:
            counts = self.real.cumsum(axis=1, dtype=np.int64)
            return np.maximum(counts + np.array(self.past, np.int64)[:, None] - 1, 0)  # type: ignore[no-any-return]
        if name == FIRST_PROMPT:
            return np.array(self.first_prompt, np.int64)
        keys = np.ones((len(self.past), 1)) if self.real_keys is None else self.real_keys
        return keys[:, None, None].astype(np.int64)


def read_lengths(cache: Cache, feeds: Mapping[str, Any], past_slots: int | None, *, evicts: bool) -> Lengths:
    """`past_slots` is the length of the past as it was fed, or None if the model takes none."""
    assert cache.lengths is not None and cache.tokens is not None and cache.total is not None
    given, tokens = feeds[cache.lengths], feeds[cache.tokens[0]].shape[cache.tokens[1]]
    ends = _counts(given) if cache.from_mask else [int(last) + 1 for last in given.flat]
    shortest, longest = min(ends, default=0), max(ends, default=0)
    if shortest < 0:
        raise WrongFeed(f"{cache.lengths} must hold the last position of each row, not {shortest - 1}")
    total = _total(cache.total, feeds, longest)
    first_prompt, width = total == tokens, max(total, longest)
    if first_prompt and longest > tokens:
        raise BadInput(f"{cache.lengths} counts {longest} tokens in a first prompt of {tokens}")

    if cache.from_mask:
        past, real = _by_columns(cache.lengths, given, tokens, past_slots)
        if first_prompt and any(past):
            raise BadInput(f"{cache.lengths} counts past tokens in a first prompt")
        if real.all():
            return Lengths(past, real, width, first_prompt)
        on_left = has_left_padding(real)
        op_takes_it = (tokens == 1 or len(ends) == 1) and shortest >= tokens
        if first_prompt or on_left or not op_takes_it:
            return Lengths(past, real, width, first_prompt and not on_left)

    past, real = [max(end - tokens, 0) for end in ends], np.arange(tokens) < np.array(ends)[:, None]
    if first_prompt and tokens > 1 and not evicts:  # onnxruntime computes and stores the padding too
        return Lengths(past, np.ones_like(real), width, first_prompt, real)
    return Lengths(past, real, width, first_prompt)


def _total(total: Total, feeds: Mapping[str, Any], longest: int) -> int:
    fed = 0 if total.fed is None else int(feeds[total.fed].max(initial=0))
    sizes: int = sum(feeds[name].shape[axis] for name, axis in total.sizes)
    return total.constant + sizes + fed + longest * total.longest


def _by_columns(name: str, mask: Array, tokens: int, past_slots: int | None) -> tuple[list[int], Array]:
    """Each row's past and its real tokens, if the mask has a column for each token."""
    width = end = mask.shape[1]
    if width < tokens:
        raise WrongFeed(f"{name} has {width} columns, fewer than the step's {tokens} tokens")
    if past_slots is not None and width != past_slots + tokens:
        # The past is a buffer of a fixed size, and the mask may be too: then it ends in columns of zeros.
        end = max(tokens, int(np.flatnonzero(mask.any(axis=0)).max(initial=-1)) + 1)
    return _counts(mask[:, : end - tokens]), mask[:, end - tokens : end] != 0


def _counts(mask: Array) -> list[int]:
    return [int(np.count_nonzero(row)) for row in mask]
