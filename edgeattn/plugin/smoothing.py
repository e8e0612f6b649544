"""`AttentionSpec.smoothing` on any pool: in its kernels if it can, and otherwise in NumPy before them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgeattn.op import Array, AttentionSpec
from edgeattn.op.smoothing import find_factors
from edgeattn.plugin import records
from edgeattn.plugin.interface import Pool
from edgeattn.plugin.plan import StepPlan

_SAMPLE = 64  # tokens


def takes(pool: Pool, spec: AttentionSpec) -> bool:
    """Whether the pool may be given this spec as it is."""
    return spec.smoothing is None or getattr(pool, "applies_smoothing", False)


def attend(
    pool: Pool, plan: StepPlan, layer: int, spec: AttentionSpec, q: Array, k: Array, v: Array
) -> Array:
    """`Pool.attend`."""
    if not takes(pool, spec):
        spec, q, k = applied(plan, layer, spec, q, k)
    return pool.attend(plan, layer, spec, q, k, v)


def applied(
    plan: StepPlan, layer: int, spec: AttentionSpec, q: Array, k: Array
) -> tuple[AttentionSpec, Array, Array]:
    """The queries and keys turned and smoothed, with a spec that asks for neither."""
    assert spec.smoothing is not None
    own = spec.smoothing[:, layer if spec.smoothing.shape[1] > 1 else 0]
    of_queries = of_keys = own
    if len(own) > 1:
        of_queries = own.repeat([each.queries for each in plan.sequences], axis=0)
        of_keys = own.repeat([each.appended for each in plan.sequences], axis=0)
    spec, q, k = turned(spec.with_smoothing(None), q, k)
    with np.errstate(all="ignore"):  # padding may hold anything
        return spec, q * of_queries.repeat(spec.group, axis=1), k / of_keys


def turned(spec: AttentionSpec, q: Array, k: Array) -> tuple[AttentionSpec, Array, Array]:
    """The queries and keys after RoPE, with a spec that has no rotation."""
    if spec.rotation is None:
        return spec, q, k
    with np.errstate(all="ignore"):
        return replace(spec, rotation=None), spec.rotation.apply(q), spec.rotation.apply(k)


def stacked(factors: Sequence[Mapping[int, Array]], layers: int) -> Array | None:
    """`AttentionSpec.smoothing`, from each sequence's factors (kv_heads, head_dim) for some of its layers."""
    table = None
    for sequence, own in enumerate(factors):
        for layer, each in own.items():
            if table is None:
                table = np.ones((len(factors), layers, *each.shape), np.float32)
            table[sequence, layer] = each
    return table


def by_sequence(factors: Sequence[Array | None]) -> Array | None:
    """The same for a single layer."""
    return stacked([{} if each is None else {0: each} for each in factors], 1)


def measured(spec: AttentionSpec, sequence: int, q: Array, k: Array) -> Array | None:
    """Factors for one call: from a sequence's last queries and the last keys that they see, after RoPE."""
    mask = spec.mask_of(sequence, len(q), len(k))
    hidden = None if mask is None else records.padding(mask[:, -_SAMPLE:], 1)
    seen = np.arange(len(k)) if hidden is None else np.flatnonzero(~hidden[0])
    return find_factors(q[-_SAMPLE:], k[seen[-min(_SAMPLE, spec.window or _SAMPLE) :]])
