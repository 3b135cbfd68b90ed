"""What the embedding cache does on the GPU."""

from numbakern.cache.cuda_fbgemm import linearize, list_misses, look_up
from numbakern.cache.cuda_fetch import fetch, most_misses
from numbakern.cache.cuda_find import begin, check_indices, find
from numbakern.cache.cuda_pool import pool
from numbakern.cache.cuda_staging import stage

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
    "stage",
]
