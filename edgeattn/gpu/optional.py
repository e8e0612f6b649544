"""What a Device may provide beyond `device.py`. Each is found by its method's name."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from edgeattn.gpu.device import Buffer, Command, Dispatch, Recording, Transfer, Variant

IN_FLIGHT = 3
"""Submits that are queued at once. More would keep the device no busier, and an interrupt waiting longer."""


@runtime_checkable
class ReadsBack(Protocol):
    """For a Device whose mappable buffers are slow for the host to read."""

    def allocate_readback(self, nbytes: int) -> Buffer:
        """A mappable buffer in memory that the host caches."""


@runtime_checkable
class QueuesAhead(Protocol):
    """For a Device. Without it, the device idles while the host wakes between two submits."""

    def run_in_order(
        self, recordings: Sequence[Recording], writes: Sequence[Transfer], reads: Sequence[Transfer]
    ) -> None:
        """The writes, a submit for each untimed recording, and the reads. None runs on after this ends."""


@runtime_checkable
class Rebinds(Protocol):
    """For a Recording. Without it, one is made again whenever the cache grows."""

    def rebind(self, moved: Mapping[Buffer, Buffer]) -> None:
        """From now on, its dispatches get these values in place of the keys, which are freed already."""


@runtime_checkable
class TellsSpills(Protocol):
    """For a Device. Without it, the tuner goes by time alone."""

    def spills(self, variant: Variant) -> int:
        """More than 0 if the compiler says that the kernel keeps variables in memory."""


def rebound(commands: Sequence[Command], moved: Mapping[Buffer, Buffer]) -> list[tuple[int, Dispatch]]:
    """Each dispatch that `moved` changes: its index, and what it becomes."""
    return [
        (index, Dispatch(each.kernel, tuple(moved.get(x, x) for x in each.buffers), each.args, each.groups))
        for index, each in enumerate(commands)
        if isinstance(each, Dispatch) and not moved.keys().isdisjoint(each.buffers)
    ]
