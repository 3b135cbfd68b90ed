"""Arguments and results that list rows of tables: pruning maps, and the rows that a cache holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numbakern.cache.metadata import MOST_TAGS, WAYS, first_sets
from numbakern.cache.storage.geometry import Geometry, check_list
from numbakern.cache.table import EmbeddingTable
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32, INT64, INTEGERS, UINT32
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_ndim
from numbakern.runtime.host.dispatch import to_host

#: Warming takes several requests, so that the hottest rows come last, and lookups get turns.
_FEWEST_REQUESTS, _REQUEST_ROWS = 8, 1 << 16


def read_rows(
    name: str, rows: Array, number: int, table: EmbeddingTable, may_be_pruned: bool = False
) -> np.ndarray:
    """Row numbers of table `number`, checked, in a new host array."""
    rows = to_host(name, rows, INTEGERS).astype(INT64)
    check_ndim(name, rows, 1)
    if (is_bad := (rows < -may_be_pruned) | (rows >= table.rows)).any():
        raise (ValueError if may_be_pruned else IndexError)(
            f"{name}[{is_bad.argmax()}] is {rows[is_bad.argmax()]}; expected "
            f"{'-1 or ' * may_be_pruned}a row of table {number}, which has {table.rows}"
        )
    return rows


def read_rows_by_table(
    name: str, lists: Any, tables: Sequence[EmbeddingTable], may_be_pruned: bool = False
) -> Iterator[np.ndarray | None]:
    """`read_rows`, of None or an array for each table."""
    lists = check_list(name, lists, "an array, or None, for each table")
    if len(lists) != len(tables):
        raise ValueError(
            f"{name} has {len(lists)} entries; expected one for each of {len(tables)} tables"
        )
    for number, (rows, table) in enumerate(zip(lists, tables, strict=True)):
        entry = f"{name}[{number}]"
        yield None if rows is None else read_rows(entry, rows, number, table, may_be_pruned)


def read_remappings(lists: Any, tables: Sequence[EmbeddingTable]) -> list[np.ndarray | None]:
    """Copies, since kernels trust them. Each is int32 if its table allows."""
    if lists is None:
        return [None] * len(tables)
    checked = read_rows_by_table("index_remapping", lists, tables, may_be_pruned=True)
    return [
        rows if rows is None or table.rows > 2**31 else rows.astype(INT32)
        for rows, table in zip(checked, tables, strict=True)
    ]


def cached_rows(
    geometry: Geometry, tables: Sequence[EmbeddingTable], arrays: dict[str, np.ndarray], now: int
) -> list[np.ndarray]:
    """Each table's rows, the most used or most recent first. `arrays` has the metadata's bytes."""
    tags = arrays["tags"].view(UINT32)
    slots = np.flatnonzero(tags != MOST_TAGS)
    held, sets = tags[slots].astype(INT64), geometry.sets
    keys = held * sets + (slots // WAYS - first_sets(held, sets)) % sets
    ranks = [keys, np.uint32(now % 2**32) - arrays["stamps"].view(UINT32)[slots]]
    if "uses" in arrays:
        ranks.append(~arrays["uses"].view(UINT32)[slots])
    return _rows_by_table(geometry, tables, keys[np.lexsort(ranks)])


def _rows_by_table(
    geometry: Geometry, tables: Sequence[EmbeddingTable], keys: np.ndarray
) -> list[np.ndarray]:
    """They keep their order."""
    firsts = np.array(geometry.first_keys)
    ends = np.where(firsts < 0, 0, [table.rows for table in tables]).cumsum()
    numbers = ends.searchsorted(keys, side="right")
    rows = (keys - firsts[numbers])[numbers.argsort(kind="stable")]
    return np.split(rows, np.bincount(numbers, minlength=len(tables)).cumsum()[:-1])


def _keys_that_fit(geometry: Geometry, lists: Sequence[np.ndarray | None]) -> np.ndarray:
    """Each set's first `WAYS`, when the lists are merged by how far along its own a row is."""
    pairs = zip(geometry.first_keys, lists, strict=True)
    parts = [first + rows for first, rows in pairs if first >= 0 and rows is not None]
    if not any(map(len, parts)):
        return np.empty(0, INT64)
    places = np.concatenate([np.arange(len(part)) / max(len(part), 1) for part in parts])
    keys = np.concatenate(parts)[places.argsort(kind="stable")]
    keys = keys[np.sort(np.unique(keys, return_index=True)[1])]
    sets = (keys + first_sets(keys // geometry.sets, geometry.sets)) % geometry.sets
    order = sets.argsort(kind="stable")
    is_late = sets[order[WAYS:]] == sets[order[:-WAYS]]
    return np.delete(keys, order[WAYS:][is_late])


def warming_requests(
    geometry: Geometry, tables: Sequence[EmbeddingTable], lists: Sequence[np.ndarray | None]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Indices and offsets with a bag for each table, from the lists' ends to their starts."""
    keys = _keys_that_fit(geometry, lists)
    count = max(nl.ceil_div(len(keys), _REQUEST_ROWS), _FEWEST_REQUESTS)
    for part in filter(len, reversed(np.array_split(keys, count))):
        bags = _rows_by_table(geometry, tables, part)
        yield np.concatenate(bags), np.cumsum([0, *map(len, bags)])
