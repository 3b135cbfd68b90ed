"""Reading the arguments of FBGEMM's ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbakern.cache.fbgemm_state import STATS, Backing, Ways, ways_of
from numbakern.cache.misses import MOST_SETS, WAYS
from numbakern.runtime.array_kinds import is_on_gpu
from numbakern.runtime.checks import (
    check_dtype,
    check_flag,
    check_integer,
    check_ndim,
    check_shape,
    is_list,
)
from numbakern.runtime.cpu.place import HOST
from numbakern.runtime.dispatch import place_of
from numbakern.runtime.dtypes import INT32, INT64, INTEGERS, UINT8
from numbakern.runtime.operands import integers
from numbakern.runtime.place import MOST_ENTRIES, Array, Native, Output, Place

INT64_RANGE = -(2**63), 2**63 - 1
#: A GPU reads tags this many bytes at a time.
_TAG_ALIGNMENT = 16


def place_of_first_array(**arguments: Array) -> Place:
    for name, value in arguments.items():
        if value is not None and not is_list(value):
            return place_of(name, value)
    return HOST


def read_vector(
    place: Place, name: str, value: Array, least: int = 0, most: int = MOST_ENTRIES
) -> Native:
    array = place.small(name, value, INTEGERS, most if most > MOST_ENTRIES else MOST_ENTRIES)
    if array.ndim != 1 or not least <= array.size <= most:
        check_ndim(name, array, 1)
        expected = least if least == most else f"{least} to {most}"
        raise ValueError(f"{name} has {array.size} entries; expected {expected}")
    return array


def _check_ways(place: Place, value: Array) -> Native:
    tags = place.view("lxu_cache_state", value)
    check_dtype("lxu_cache_state", tags.dtype, (INT64,))
    if tags.shape[1:] != (WAYS,) or not 0 < tags.size <= MOST_SETS * WAYS:
        raise ValueError(
            f"lxu_cache_state has shape {tags.shape}; expected 1 to {MOST_SETS} sets of {WAYS} ways"
        )
    return tags


def read_ways(place: Place, value: Array) -> Ways:
    tags = place.dense(_check_ways(place, value), INT64, _TAG_ALIGNMENT if place.is_gpu else 0)
    return ways_of(tags)


def state(
    place: Place,
    name: str,
    value: Array,
    shape: tuple[int, ...],
    dtype: np.dtype,
    alignment: int = 0,
) -> Output:
    """An array that an op changes in place. Call `deliver` after the kernels."""
    if value is None:
        raise TypeError(f"{name} is None; expected an array of {dtype} with shape {shape}")
    output = Output(place, value, shape, dtype, dtype, name=name, alignment=alignment)
    output.load()
    return output


def ways_to_change(place: Place, value: Array) -> Output:
    shape, alignment = _check_ways(place, value).shape, _TAG_ALIGNMENT if place.is_gpu else 0
    return state(place, "lxu_cache_state", value, shape, INT64, alignment)


def read_stats(place: Place, gathers: Any, value: Array) -> Output | None:
    if not check_flag("gather_cache_stats", gathers):
        return None
    return state(place, "uvm_cache_stats", value, (STATS,), INT32)


def _read_weights(place: Any, value: Array) -> tuple[Any, int]:
    """A GPU may also read pinned host memory."""
    is_remote = place.is_gpu and not is_on_gpu("weights", value)
    weights = (HOST if is_remote else place).view("weights", value)
    check_dtype("weights", weights.dtype, (UINT8,))
    check_ndim("weights", weights, 1)
    if not is_remote:
        return place.dense(weights, UINT8), weights.size
    address = place.pinned_address(weights)
    if not address and weights.size:
        raise ValueError(
            f"weights is in pageable or strided host memory; expected an array on {place.device}, "
            "or a pinned one such as pinned_empty gives"
        )
    return address, weights.size


def read_backing(
    place: Place,
    weights: Array,
    cumsum_name: str,
    cumsum: Array,
    keys: int,
    cache_index_table_map: Array,
    weights_offsets: Array,
    weights_tys: Array,
    D_offsets: Array,
    row_alignment: Any,
) -> Backing:
    first_keys = read_vector(place, cumsum_name, cumsum, 2)
    features = first_keys.size - 1
    by_key = read_vector(place, "cache_index_table_map", cache_index_table_map, keys, keys)
    starts = read_vector(place, "weights_offsets", weights_offsets, features, features)
    columns = read_vector(place, "D_offsets", D_offsets, features + 1, features + 1)
    types = place.small("weights_tys", weights_tys, (UINT8, *INTEGERS))
    check_shape("weights_tys", types, (features,))
    return Backing(
        *_read_weights(place, weights),
        integers(first_keys),
        integers(by_key),
        integers(starts),
        place.dense(types, UINT8),
        integers(columns),
        features,
        check_integer("row_alignment", row_alignment, 1, 4096),
    )
