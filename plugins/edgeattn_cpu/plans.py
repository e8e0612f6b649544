"""Check a program's step against its pool, since the attention kernels trust what they are given."""

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import Array, AttentionSpec
from edgeattn.plugin import StepPlan

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)


def require_fit(plan: StepPlan, spec: AttentionSpec, page_size: int, held: range, shared: bool) -> None:
    """Every token is a query, and is appended unless the attention is `shared`. `held` are the pages."""
    for queries, appended, length, start, pages in plan.sequences:
        fits = 0 <= queries <= length - start <= len(pages) * page_size
        if not fits or appended != (0 if shared else queries):
            raise BadInput(f"a step of {appended} tokens does not fit a sequence of {length} and its pages")
        numbers = pages.tolist()
        inside = not numbers or (min(numbers) in held and max(numbers) in held)
        if start < 0 or start % page_size or not inside or not _is_plain(pages, _INT32):
            raise BadInput(f"a sequence's pages are not among the {len(held)} of its pool")
        if held.start and appended and min(numbers[(length - appended - start) // page_size :]) < 0:
            raise BadInput("a step cannot append to a page that has aged")
    if (rotation := spec.rotation) is not None:
        for x in (rotation.cos, rotation.sin):
            if x.shape != (plan.queries, rotation.cos.shape[-1]) or not _is_plain(x, _FLOAT32):
                raise BadInput(f"RoPE's angles are {x.dtype} {x.shape}, and not a float32 row for each token")
            if 2 * x.shape[1] > spec.head_dim:
                raise BadInput(f"RoPE turns {2 * x.shape[1]} channels of a head of {spec.head_dim}")
    if (mask := spec.mask) is not None and plan.sequences:
        most_queries = max(each.queries for each in plan.sequences)
        most_keys = max(each.length for each in plan.sequences)
        needed = (len(plan.sequences), spec.heads, most_queries, most_keys)
        covers = mask.ndim == 4 and all(x == 1 or x >= n for x, n in zip(mask.shape, needed, strict=True))
        if not covers or mask.dtype not in (bool, _FLOAT32) or not mask.flags.aligned:
            raise BadInput(f"the mask is {mask.dtype} {mask.shape}, and does not cover a step of {needed}")


def _is_plain(x: Array, dtype: np.dtype[np.generic]) -> bool:
    return x.dtype == dtype and x.flags.c_contiguous and x.flags.aligned
