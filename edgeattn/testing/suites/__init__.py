"""The cases. Each module states its own as it is imported."""

from edgeattn.testing.suites import cache, dense, hazards, hybrids, paged, pool, programs

__all__ = ["cache", "dense", "hazards", "hybrids", "paged", "pool", "programs"]
