"""What the embedding cache does on the CPU."""

from numbakern.cache.cpu_fbgemm import linearize, list_misses, look_up
from numbakern.cache.cpu_fetch import fetch, most_misses
from numbakern.cache.cpu_find import begin, check_indices, find
from numbakern.cache.cpu_pool import pool

__all__ = [
    "begin",
    "check_indices",
    "fetch",
    "find",
    "linearize",
    "list_misses",
    "look_up",
    "most_misses",
    "pool",
]
