"""What ranks send each other in a lookup.

A *segment* is the part of one rank's request that concerns one feature and one owner. It leaves out
the bags that have no row there. Each rank sends each owner a header with its segments' sizes, and
then the segments. The reply has float32 rows for each segment in turn.

| A segment has, in 32-bit words | For each |
|---|---|
| Its first position, counted within the segment | Bag |
| The row's number in the owner's block, in one word or two | Index |
| The float32 weight, if the request has weights | Index |
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numbakern.runtime.dtypes import INT32, INT64

#: What a rank asks for: a sum for each bag, a row for each index, no reply, or that all give up.
POOLED, UNPOOLED, PREFETCH, FAILED = range(4)


class Headers(NamedTuple):
    """A header for each rank, to be sent or as received."""

    #: [ranks, 1] tells one cache of a group from another
    cache_id: np.ndarray
    kind: np.ndarray  # [ranks, 1]
    is_weighted: np.ndarray  # [ranks, 1]
    bags: np.ndarray  # [ranks, features]
    indices: np.ndarray  # [ranks, features]

    @classmethod
    def of(cls, cache_id: int, kind: int, is_weighted: bool, totals: np.ndarray) -> Headers:
        """`totals` has the segments' bags and indices, as [ranks, 2 * features]."""
        words = np.empty((len(totals), 3 + totals.shape[1]), INT64)
        words[:, :3], words[:, 3:] = (cache_id, kind, is_weighted), totals
        return cls.from_words(words)

    @classmethod
    def from_words(cls, words: np.ndarray) -> Headers:
        words, middle = words.astype(INT64, copy=False), (words.shape[1] + 3) // 2
        return cls(
            words[:, :1], words[:, 1:2], words[:, 2:3], words[:, 3:middle], words[:, middle:]
        )

    def words(self) -> np.ndarray:
        return np.concatenate(self, axis=1, dtype=INT32)

    def segment_words(self, row_words: int) -> np.ndarray:
        return self.bags + self.indices * (row_words + self.is_weighted)

    def reply_rows(self) -> np.ndarray:
        return self.bags * (self.kind == POOLED) + self.indices * (self.kind == UNPOOLED)


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where each of these begins, when they are laid end to end in C order."""
    return sizes.cumsum().reshape(sizes.shape) - sizes


def table_of(*fields: np.ndarray | int) -> np.ndarray:
    """The first field's shape, with a last axis for the fields, as kernels read them."""
    table = np.empty((*np.shape(fields[0]), len(fields)), INT64)
    for number, field in enumerate(fields):
        table[..., number] = field
    return table
