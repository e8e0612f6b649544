"""A whole edgeattn backend. Install it with pip, then pass `--backend example`."""

from collections.abc import Iterable

import numpy as np

from edgeattn.plugin import Array, AttentionSpec, Backend, SimpleBackend, hookimpl


class Example(SimpleBackend):
    name = "example"
    supports = ("softcap",)  # sinks are declined

    def attention(self, q: Array, k: Array, v: Array, spec: AttentionSpec) -> Array:
        """q (1, heads, queries, dim); k and v (1, kv_heads, keys, dim)."""
        k, v = k.repeat(spec.group, axis=1), v.repeat(spec.group, axis=1)
        scores = q @ k.swapaxes(2, 3) * spec.scale
        if spec.softcap is not None:
            scores = np.tanh(scores / spec.softcap) * spec.softcap
        scores += spec.mask  # it holds causality, the window and ALiBi too
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        out: Array = weights @ v / weights.sum(axis=3, keepdims=True)
        return out


@hookimpl
def edgeattn_backends() -> Iterable[Backend]:
    return [Example()]
