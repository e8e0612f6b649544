"""All that a backend's author imports: the hook, the interfaces, and helpers that implement most of them."""

from edgeattn.op import Array, AttentionSpec, CallerPages, Rotation
from edgeattn.plugin.hooks import hookimpl
from edgeattn.plugin.interface import (
    INTERFACE,
    AgeingPool,
    Availability,
    Backend,
    DeviceInfo,
    PageStore,
    Pool,
    Target,
)
from edgeattn.plugin.memory import Allocator, Block, Chunks, HostAllocator, Place
from edgeattn.plugin.plan import PageLayout, SequencePlan, StepPlan
from edgeattn.plugin.simple import SimpleBackend

__all__ = [
    "INTERFACE",
    "AgeingPool",
    "Allocator",
    "Array",
    "AttentionSpec",
    "Availability",
    "Backend",
    "Block",
    "CallerPages",
    "Chunks",
    "DeviceInfo",
    "HostAllocator",
    "PageLayout",
    "PageStore",
    "Place",
    "Pool",
    "Rotation",
    "SequencePlan",
    "SimpleBackend",
    "StepPlan",
    "Target",
    "hookimpl",
]
