"""The builds of the recurrent ops' kernels on one device."""

from collections.abc import Iterator

from edgeattn.gpu.device import Description, Variant
from edgeattn.op.rounding import ceil_div
from edgeattn.program.ops import Convolve, Recurrent

_THREADS = 128
_QUADS = 4  # of a state in each thread's registers. With more, an Adreno runs under half of its waves
_STAGED_BYTES = 2**12  # of queries and keys, for the same reason


def variant_of(op: Recurrent, device: Description) -> Variant:
    if isinstance(op, Convolve):
        return convolve(op.weights.shape[0], device)
    return delta_rule(op.key_dim, device)


def convolve(taps: int, device: Description) -> Variant:
    return Variant("convolve", (), (("THREADS", _threads(device)), ("TAPS", taps)))


def delta_rule(key_dim: int, device: Description) -> Variant:
    splits = 1 << (ceil_div(key_dim, 4 * _QUADS) - 1).bit_length()
    tile = min(max(min(_STAGED_BYTES, device.local_bytes // 4) // (32 * splits * _QUADS), 1), 16)
    constants = {"THREADS": _threads(device), "SPLITS": splits, "QUADS": _QUADS, "TILE": tile}
    return Variant("delta_rule", (), tuple(constants.items()))


def variants() -> Iterator[Variant]:
    """They have no switches, so each has one binary."""
    return (Variant(name, (), ()) for name in ("convolve", "delta_rule"))


def _threads(device: Description) -> int:
    return min(_THREADS, 1 << device.threads.bit_length() - 1)
