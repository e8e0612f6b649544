"""Which tokens the model sees once a sequence has outgrown its room.

    | head | skipped, in whole strides | the latest |

The keys after the head are computed afresh at their new positions, so repeated slides add no error.
That is why a slide is a long stride: its cost is spread over the tokens that fit before the next.
"""

from typing import NamedTuple

import numpy as np

from edgeattn.op import Array

LEAST_LIMIT = 16
_LEAST_HEAD = 64


class Window(NamedTuple):
    tokens: Array
    skipped: int


def window(tokens: Array, position: int, head: int, limit: int | None) -> Window:
    """The one in which `tokens[position]` is computed, with the later tokens that fit in it too."""
    if limit is None or len(tokens) <= limit:
        return Window(tokens, 0)
    if not (count := skipped(position, head, limit)):
        return Window(tokens[:limit], 0)
    head = _kept(head, limit)
    return Window(np.concatenate([tokens[:head], tokens[head + count : limit + count]]), count)


def skipped(position: int, head: int, limit: int) -> int:
    """How many earlier tokens the one at `position` does not see."""
    if position < limit:
        return 0
    stride = max((limit - _kept(head, limit)) // 2, 1)
    return ((position - limit) // stride + 1) * stride


def keeps_most(length: int, limit: int) -> bool:
    """Whether the last of that many tokens would see at least half of them."""
    return limit >= LEAST_LIMIT and 2 * skipped(length - 1, 0, limit) <= length


def _kept(head: int, limit: int) -> int:
    return min(max(head, _LEAST_HEAD), limit // 4)
