"""Which rank holds which rows, as all ranks agree when a cache is made."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from numbakern.runtime.dtypes import INT32, INT64

#: A rank's block of a table, as ``(rows, dim, row_type)``.
Block = tuple[int, int, str] | None


def check_same(what: str, values: dict[int, Any]) -> Any:
    """The one value that these ranks have."""
    (first_rank, first), *others = values.items()
    for rank, value in others:
        if value != first:
            raise ValueError(
                f"{what} is {first} on rank {first_rank} and {value} on rank {rank}; "
                "expected the same on every rank"
            )
    return first


def table_formats(blocks: Sequence[Sequence[Block]]) -> list[tuple[int, str]]:
    """Each table's dim and row type, from every rank's blocks."""
    check_same("the length of local_tables", dict(enumerate(map(len, blocks))))
    formats = []
    for number, of_table in enumerate(zip(*blocks, strict=True)):
        held = {rank: block[1:] for rank, block in enumerate(of_table) if block}
        if not held:
            raise ValueError(f"table {number} is None on every rank; expected a rank to hold it")
        formats.append(check_same(f"the dim and row type of table {number}", held))
    return formats


class Sharding:
    def __init__(
        self, blocks: Sequence[Sequence[Block]], feature_tables: Sequence[int], rank: int
    ) -> None:
        rows = np.array([[block[0] if block else 0 for block in own] for own in blocks], INT64)
        self.ranks, self.feature_tables = len(blocks), list(feature_tables)
        #: [tables, ranks + 1] each rank's first row, and then the table's size.
        self.bounds = np.pad(rows.T.cumsum(axis=1), ((0, 0), (1, 0)))
        #: They stand in for the whole tables where only `rows` is asked for.
        self.whole_tables: Any = [SimpleNamespace(rows=size) for size in rows.sum(axis=0).tolist()]
        #: The words that a row's number takes in a segment.
        self.row_words = 1 if rows.max() <= np.iinfo(INT32).max else 2
        #: [features]
        self.dims = np.array([dim for dim, _ in table_formats(blocks)], INT64)[self.feature_tables]
        #: The tables that this rank has a block of, and the features that read them.
        self.own_tables = [number for number, block in enumerate(blocks[rank]) if block]
        self.own_features = np.flatnonzero(np.isin(self.feature_tables, self.own_tables))
