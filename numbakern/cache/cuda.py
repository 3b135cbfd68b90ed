"""What the embedding cache does on the GPU."""

from numbakern.cache.cuda_admit import admit, begin, check_indices, expose, scratch_bytes
from numbakern.cache.cuda_pool import pool

__all__ = ["admit", "begin", "check_indices", "expose", "pool", "scratch_bytes"]
