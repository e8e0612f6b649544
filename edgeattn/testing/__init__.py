"""What a backend is tested with: the conformance kit, and allocators that guard, count and fail."""

from edgeattn.testing.allocators import FailingAllocator, GuardedAllocator
from edgeattn.testing.case import Case, Declined, Skipped
from edgeattn.testing.compare import Failure
from edgeattn.testing.kit import Result, cases, check

__all__ = [
    "Case",
    "Declined",
    "FailingAllocator",
    "Failure",
    "GuardedAllocator",
    "Result",
    "Skipped",
    "cases",
    "check",
]
