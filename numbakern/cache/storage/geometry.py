"""The size and shape of a cache, worked out from its options before anything is allocated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numbakern.cache.metadata import MOST_SETS, MOST_TAGS, SET_BYTES, WAYS
from numbakern.cache.row_types import ROW_ALIGNMENT, check_row_type, row_bytes
from numbakern.cache.table import LARGEST_DIM
from numbakern.runtime import lang as nl
from numbakern.runtime.host.checks import check_choice, check_integer, check_real, is_list

#: Of tables, or of features.
_LONGEST_LIST = 1 << 20
_MOST_ROWS, _LARGEST_CAPACITY = 2**48, 2**63 - 1


@dataclass(frozen=True)
class Geometry:
    #: For each table, the key of its first row, or -1 if it lives whole on the device.
    first_keys: list[int]
    #: For each feature, the table that it reads.
    feature_tables: list[int]
    policy: str
    keys: int
    sets: int
    slot_bytes: int

    @property
    def nbytes(self) -> int:
        return self.sets * _set_bytes(self.policy, self.slot_bytes)


def _set_bytes(policy: str, slot_bytes: int) -> int:
    return WAYS * slot_bytes + sum(SET_BYTES[policy].values())


def check_list(name: str, value: Any, expected: str) -> Sequence[Any]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not is_list(value):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a list of {expected}")
    if value[_LONGEST_LIST:]:
        raise ValueError(f"{name} has too many entries; expected {_LONGEST_LIST} at most")
    if not value:
        raise ValueError(f"{name} is empty; expected a list of {expected}")
    return value


def _placements(placement: Any, tables: int) -> list[str]:
    words = (
        [placement] * tables
        if isinstance(placement, str)
        else check_list("placement", placement, "words")
    )
    if len(words) != tables:
        raise ValueError(
            f"placement has {len(words)} entries; expected one for each of {tables} tables"
        )
    return [check_choice("placement", word, ("cache", "device")) for word in words]


def _feature_tables(feature_table_map: Any, tables: int) -> list[int]:
    if feature_table_map is None:
        return list(range(tables))
    entries = check_list("feature_table_map", feature_table_map, "table numbers")
    numbers = [
        check_integer("an entry of feature_table_map", entry, 0, tables - 1) for entry in entries
    ]
    if unused := set(range(tables)) - set(numbers):
        raise ValueError(f"feature_table_map leaves out table {min(unused)}; expected every table")
    return numbers


def _count_sets(keys: int, set_bytes: int, load_factor: Any, capacity_bytes: Any) -> int:
    load_factor = check_real("load_factor", load_factor, 0, 1)
    fewest = max(nl.ceil_div(keys, MOST_TAGS), 1)
    if capacity_bytes is None:
        sets = max(math.ceil(int(keys * load_factor) / WAYS), fewest)
    else:
        capacity = check_integer("capacity_bytes", capacity_bytes, 0, _LARGEST_CAPACITY)
        if keys and capacity < fewest * set_bytes:
            raise ValueError(
                f"capacity_bytes is {capacity}; expected at least {fewest * set_bytes}"
            )
        sets_for_every_row = nl.ceil_div(keys, WAYS)
        sets = min(capacity // set_bytes, sets_for_every_row)
    if sets > MOST_SETS:
        raise ValueError(
            f"the cache would hold {sets * WAYS} rows; expected {MOST_SETS * WAYS} at most"
        )
    return sets if keys else 0


def make_geometry(
    shapes: Any,
    policy: Any,
    load_factor: Any,
    capacity_bytes: Any,
    placement: Any,
    feature_table_map: Any,
) -> Geometry:
    """`shapes` has ``(rows, dim, row_type)`` for each table."""
    shapes = check_list("shapes", shapes, "(rows, dim, row_type)")
    check_choice("policy", policy, SET_BYTES)
    first_keys, keys, slot_bytes = [], 0, 0
    for shape, word in zip(shapes, _placements(placement, len(shapes)), strict=True):
        if not isinstance(shape, (list, tuple)) or len(shape) != 3:
            raise TypeError(f"an entry of shapes is {shape!r}; expected (rows, dim, row_type)")
        rows = check_integer("rows", shape[0], 0, _MOST_ROWS)
        size = row_bytes(
            check_row_type(shape[2]), check_integer("dim", shape[1], 1, LARGEST_DIM), ROW_ALIGNMENT
        )
        first_keys.append(keys if word == "cache" else -1)
        if word == "cache":
            keys, slot_bytes = keys + rows, max(slot_bytes, size)
    sets = _count_sets(keys, _set_bytes(policy, slot_bytes), load_factor, capacity_bytes)
    feature_tables = _feature_tables(feature_table_map, len(shapes))
    return Geometry(first_keys, feature_tables, policy, keys, sets, slot_bytes)
