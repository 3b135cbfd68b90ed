"""An embedding cache whose tables are shared out among the ranks of a `torch.distributed` group.

A lookup has three steps, with an all-to-all exchange before each of the last two.

| Step | On the rank that | Does |
|---|---|---|
| `route` | Asks | Splits each bag by the *owner* of its rows |
| `serve` | Owns | Merges what all ranks ask of it, and pools that through its own cache |
| `combine` | Asks | Adds up each bag's partial sums |

torch is imported only when a cache is made.
"""

from numbakern.distributed.api import ShardedCacheStats, ShardedEmbeddingCache

__all__ = ["ShardedCacheStats", "ShardedEmbeddingCache"]
