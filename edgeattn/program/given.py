"""What the host gives to a routine in a step, checked against the ops that read it."""

from collections.abc import Mapping

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op.spec import Array
from edgeattn.program.ops import Gather, Input


def given_to(op: Input | Gather, host: Mapping[str, Array]) -> Array:
    """float32 (rows, width) for an Input, and integers (rows,) for a Gather."""
    name = op.name if isinstance(op, Input) else op.indices
    if (x := host.get(name)) is None:
        raise BadInput(f"the model's program reads {name!r}, which nothing gives: prepare the model again")
    if isinstance(op, Gather) and x.dtype.kind in "iu":
        return x.ravel()
    if isinstance(op, Input) and x.dtype.kind in "fiub" and not x.size % op.width:
        return np.require(x, np.float32, ("C", "A")).reshape(-1, op.width)
    wanted = f"rows of {op.width} numbers" if isinstance(op, Input) else "indices"
    raise BadInput(f"the inputs do not fit the model: {name!r} is {x.dtype} {x.shape}, and not {wanted}")


def checked_indices(given: Array, rows: int) -> list[int]:
    """From 0 up. As in ONNX, a negative one counts from the end."""
    indices = given.tolist()
    for index in indices:
        if not -rows <= index < rows:
            raise BadInput(f"the index {index} is outside a table of the model that has {rows} rows")
    return [index % rows for index in indices]
