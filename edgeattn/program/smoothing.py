"""A model's smoothing factors: as its manifest stores them, and as its attentions get them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import STORAGE, Array, AttentionSpec
from edgeattn.op.smoothing import MAX_EXPONENT
from edgeattn.program.manifest import Manifest


def as_text(factors: Array | None) -> str:
    """An entry of `Manifest.smoothing`."""
    return "" if factors is None else np.log2(factors).astype(np.int8).tobytes().hex()


def stored_factors(manifest: Manifest, specs: Sequence[AttentionSpec]) -> list[Array | None]:
    """For each attention, and then each unfused layer. Only a quantized cache has any."""
    texts = manifest.smoothing or ("",) * len(specs)
    try:
        return [_parsed(*each) for each in zip(texts, specs, strict=True)]
    except ValueError:
        raise BadInput("the manifest's smoothing factors are damaged: prepare the model again") from None


def smoothed_specs(
    specs: Sequence[AttentionSpec], factors: Sequence[Array | None], places: Sequence[tuple[Hashable, int]]
) -> list[AttentionSpec]:
    """`places` are each one's pool, and its layer there. A pool's layers share one table, and so one plan."""
    pools: dict[Hashable, dict[int, Array | None]] = defaultdict(dict)
    for (pool, layer), own in zip(places, factors, strict=True):
        pools[pool][layer] = own
    tables = {}
    for pool, layers in pools.items():
        for layer, own in layers.items():
            if own is not None:
                if pool not in tables:
                    tables[pool] = np.ones((1, max(layers) + 1, *own.shape), np.float32)
                tables[pool][0, layer] = own
    return [spec.with_smoothing(tables.get(pool)) for spec, (pool, _) in zip(specs, places, strict=True)]


def _parsed(text: str, spec: AttentionSpec) -> Array | None:
    if not text or not STORAGE[spec.kv].quantized:
        return None
    exponents = np.frombuffer(bytes.fromhex(text), np.int8).reshape(spec.kv_heads, spec.head_dim)
    return np.exp2(exponents.clip(-MAX_EXPONENT, MAX_EXPONENT), dtype=np.float32)  # type: ignore[no-any-return]
