"""What a backend is tested with: the conformance kit, the stress sweep, and allocators for tests."""

from edgeattn.testing.allocators import FailingAllocator, GuardedAllocator
from edgeattn.testing.case import Case, Declined, Skipped
from edgeattn.testing.compare import Failure
from edgeattn.testing.kit import Result, cases, check
from edgeattn.testing.sweep import Fault, stress

__all__ = [
    "Case",
    "Declined",
    "FailingAllocator",
    "Failure",
    "Fault",
    "GuardedAllocator",
    "Result",
    "Skipped",
    "cases",
    "check",
    "stress",
]
