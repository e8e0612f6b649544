"""The cases. Each module states its own as it is imported."""

from edgeattn.testing.suites import ageing, cache, dense, hazards, hybrids, paged, pool, programs

__all__ = ["ageing", "cache", "dense", "hazards", "hybrids", "paged", "pool", "programs"]
