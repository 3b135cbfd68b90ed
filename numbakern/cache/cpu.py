"""What the embedding cache does on the CPU."""

from numbakern.cache.cpu_fbgemm import linearize, list_misses, look_up
from numbakern.cache.cpu_find import begin, check_indices, find
from numbakern.cache.cpu_pool import pool
from numbakern.cache.cpu_settle import settle, settle_as_fbgemm

__all__ = [
    "begin",
    "check_indices",
    "find",
    "linearize",
    "list_misses",
    "look_up",
    "pool",
    "settle",
    "settle_as_fbgemm",
]
