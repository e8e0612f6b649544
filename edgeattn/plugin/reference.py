"""The float64 reference as a backend, registered as any plugin is."""

from collections.abc import Iterable

from edgeattn.op import Array, AttentionSpec, reference
from edgeattn.plugin import Backend, SimpleBackend, hookimpl


class ReferenceBackend(SimpleBackend):
    name = "reference"
    priority: int | None = 0  # the last resort
    supports = ("softcap", "sinks")

    def attention(self, q: Array, k: Array, v: Array, spec: AttentionSpec) -> Array:
        return reference.attention(q, k, v, spec)


@hookimpl
def edgeattn_backends() -> Iterable[Backend]:
    return [ReferenceBackend()]
