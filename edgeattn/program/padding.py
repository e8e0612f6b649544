"""Which side a batch is padded on. `real` is bool (batch, tokens), and false for padding."""

from edgeattn.errors import BadInput
from edgeattn.op import Array
from edgeattn.program.manifest import Attention


def require_right_padding(attention: Attention, real: Array | None) -> None:
    """For an attention with a mask, whose rows and columns still count the padding that was left out."""
    if real is not None and has_left_padding(real):
        raise BadInput(f"{attention.name!r} has an attention bias, so it takes padding only on the right")


def has_left_padding(real: Array) -> bool:
    return bool((real[:, 1:] > real[:, :-1]).any())
