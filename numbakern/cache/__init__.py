"""Embedding tables, a cache that serves pooled lookups from them, and FBGEMM's cache ops."""

from numbakern.cache.api import CacheStats, EmbeddingCache
from numbakern.cache.fbgemm.api import (
    get_unique_indices,
    lfu_cache_populate_byte,
    linearize_cache_indices,
    lru_cache_populate_byte,
    lxu_cache_lookup,
)
from numbakern.cache.storage.placement import pinned_empty
from numbakern.cache.table import EmbeddingTable

__all__ = [
    "CacheStats",
    "EmbeddingCache",
    "EmbeddingTable",
    "get_unique_indices",
    "lfu_cache_populate_byte",
    "linearize_cache_indices",
    "lru_cache_populate_byte",
    "lxu_cache_lookup",
    "pinned_empty",
]
