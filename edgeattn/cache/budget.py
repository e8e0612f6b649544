"""A limit on all that a manager allocates: pages and scratch, host and device."""

import re
from typing import Any

from edgeattn.errors import BadInput, OutOfMemory, OverBudget
from edgeattn.op import checks
from edgeattn.plugin import Allocator, Block, HostAllocator, Place
from edgeattn.plugin.memory import format_bytes

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?", re.IGNORECASE)


def parse_bytes(value: Any) -> int:
    """Bytes as people type them. `200MB` is decimal; `1.5 GiB` and `512m` are binary."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.strip())
        if match is None:
            raise BadInput(
                f"budget {value!r} is not a size: write it as 200MB, 1.5GiB, 512m or in bytes", about="budget"
            )
        amount, prefix, binary, byte = match.groups()
        base = 1000 if byte and not binary else 1024
        value = round(
            min(float(amount), 2.0**64) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
        )
    return checks.count("budget", value, most=2**62)


def checked_allocator(allocator: Allocator | None) -> Allocator:
    if allocator is None:
        return HostAllocator()
    if isinstance(allocator, type) or not all(hasattr(allocator, name) for name in ("allocate", "free")):
        raise BadInput(f"allocator must be an instance that has allocate and free, not {allocator!r}")
    return allocator


class Budget:
    """An allocator that keeps count of another, and refuses to pass `limit`."""

    def __init__(self, allocator: Allocator, limit: int | None) -> None:
        self.limit = limit
        self.held = 0
        self._allocator = allocator
        self._live: dict[int, Block] = {}
        """By id. A block enters and leaves in the statement that calls the allocator, so none is lost."""

    def allocate(self, nbytes: int, place: Place) -> Block:
        if self.limit is not None and self.held + nbytes > self.limit:
            raise OverBudget(
                f"{format_bytes(nbytes)} more on top of {format_bytes(self.held)} would pass the budget of "
                f"{format_bytes(self.limit)}: raise it, or close or truncate a cache"
            )
        block: Block
        try:
            block = self._live[id(block)] = self._allocator.allocate(nbytes, place)
        except OutOfMemory:
            raise
        except MemoryError as error:
            raise OutOfMemory(f"the allocator refused {format_bytes(nbytes)} more: {error}") from error
        self.held += nbytes
        return block

    def free(self, block: Block) -> None:
        self.held -= block.nbytes
        self._allocator.free(self._live.pop(id(block), block))

    def free_all(self) -> None:
        """Once the pools are closed: whatever an interrupt made one of them drop."""
        for block in list(self._live.values()):
            self.free(block)
