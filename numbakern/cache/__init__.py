"""Embedding tables, and a cache that serves pooled lookups from them."""

from numbakern.cache.embedding_cache import CacheStats, EmbeddingCache
from numbakern.cache.table import EmbeddingTable

__all__ = ["CacheStats", "EmbeddingCache", "EmbeddingTable"]
