"""What the embedding cache does on the GPU."""

from numbakern.cache.cuda_fbgemm import linearize, list_misses, look_up
from numbakern.cache.cuda_find import begin, check_indices, find
from numbakern.cache.cuda_pool import pool
from numbakern.cache.cuda_settle import settle, settle_as_fbgemm
from numbakern.cache.cuda_staging import stage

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
    "stage",
]
