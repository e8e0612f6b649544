"""The KV cache. The manager plans which pages hold what; a backend's pool holds their bytes."""

from edgeattn.cache.kvcache import KVCache
from edgeattn.cache.manager import CacheManager
from edgeattn.cache.runtime import RuntimeManager, RuntimeStep
from edgeattn.cache.step import Step

__all__ = ["CacheManager", "KVCache", "RuntimeManager", "RuntimeStep", "Step"]
