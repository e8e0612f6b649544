"""The builds of the recurrent ops' kernels on one device."""

from collections.abc import Iterator

from edgeattn.gpu.device import Description, Variant
from edgeattn.op.rounding import ceil_div
from edgeattn.program.ops import Convolve, Recurrent

_THREADS = 128
_QUADS = 4  # of a state in each thread's registers. With more, an Adreno runs under half of its waves
_STAGED_BYTES = 2**12  # of queries and keys, for the same reason


def variant_of(op: Recurrent, device: Description) -> Variant:
    threads = min(_THREADS, 1 << device.threads.bit_length() - 1)
    if isinstance(op, Convolve):
        return convolve(threads, op.weights.shape[0])
    return delta_rule(threads, op.key_dim, min(_STAGED_BYTES, device.local_bytes // 4))


def convolve(threads: int, taps: int) -> Variant:
    return Variant("convolve", (), (("THREADS", threads), ("TAPS", taps)))


def delta_rule(threads: int, key_dim: int, staged_bytes: int = _STAGED_BYTES) -> Variant:
    splits = 1 << (ceil_div(key_dim, 4 * _QUADS) - 1).bit_length()
    tile = min(max(staged_bytes // (32 * splits * _QUADS), 1), 16)
    constants = {"THREADS": threads, "SPLITS": splits, "QUADS": _QUADS, "TILE": tile}
    return Variant("delta_rule", (), tuple(constants.items()))


def variants() -> Iterator[Variant]:
    """At Qwen3.5's sizes."""
    yield from (convolve(_THREADS, 4), delta_rule(_THREADS, 128))
