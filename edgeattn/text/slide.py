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
    if position < limit:
        return Window(tokens[:limit], 0)
    head = min(max(head, _LEAST_HEAD), limit // 4)
    stride = max((limit - head) // 2, 1)
    skipped = ((position - limit) // stride + 1) * stride
    return Window(np.concatenate([tokens[:head], tokens[head + skipped : limit + skipped]]), skipped)
