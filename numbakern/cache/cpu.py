"""What the embedding cache does on the CPU."""

from numbakern.cache.cpu_admit import admit, begin, check_indices, expose, scratch_bytes
from numbakern.cache.cpu_pool import pool

__all__ = ["admit", "begin", "check_indices", "expose", "pool", "scratch_bytes"]
