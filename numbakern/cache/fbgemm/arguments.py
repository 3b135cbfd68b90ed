"""Reading the arguments of FBGEMM's ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from numbakern.cache import fbgemm
from numbakern.cache.fbgemm import Backing
from numbakern.cache.metadata import MOST_SETS, WAYS
from numbakern.cache.row_types import LARGEST_ROW_ALIGNMENT
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32, INT64, INTEGERS, UINT8
from numbakern.runtime.host.arrays import is_on_gpu
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import (
    check_dtype,
    check_flag,
    check_integer,
    check_ndim,
    check_shape,
    is_list,
)
from numbakern.runtime.host.context import MOST_ENTRIES, Context
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.tracing import trace_of

INT64_RANGE = -(2**63), 2**63 - 1
#: A GPU reads tags this many bytes at a time.
_TAG_ALIGNMENT = 16


def context_of_first_array(**arguments: Array) -> Context:
    for name, value in arguments.items():
        if value is not None and not is_list(value):
            return context_of(name, value)
    return CpuContext(trace_of(*arguments.values()))


def read_vector(
    context: Context, name: str, value: Array, least: int = 0, most: int = MOST_ENTRIES
) -> Buffer:
    array = context.small(name, value, INTEGERS, max(most, MOST_ENTRIES))
    if array.ndim != 1 or not least <= array.size <= most:
        check_ndim(name, array, 1)
        expected = least if least == most else f"{least} to {most}"
        raise ValueError(f"{name} has {array.size} entries; expected {expected}")
    return array


def _check_tags(context: Context, value: Array) -> Buffer:
    tags = context.view("lxu_cache_state", value)
    check_dtype("lxu_cache_state", tags.dtype, (INT64,))
    if tags.shape[1:] != (WAYS,) or not 0 < tags.size <= MOST_SETS * WAYS:
        raise ValueError(
            f"lxu_cache_state has shape {tags.shape}; expected 1 to {MOST_SETS} sets of {WAYS} ways"
        )
    return tags


def read_tags(context: Context, value: Array) -> Buffer:
    alignment = _TAG_ALIGNMENT if context.is_gpu else 0
    return context.dense(_check_tags(context, value), INT64, alignment)


def in_place(
    context: Context,
    name: str,
    value: Array,
    shape: tuple[int, ...],
    dtype: np.dtype,
    alignment: int = 0,
) -> Output:
    """An array that an op changes in place. Call `deliver` after the kernels."""
    if value is None:
        raise TypeError(f"{name} is None; expected an array of {dtype} with shape {shape}")
    output = Output(context, value, shape, dtype, dtype, name=name, alignment=alignment)
    output.load()
    return output


def tags_in_place(context: Context, value: Array) -> Output:
    shape, alignment = _check_tags(context, value).shape, _TAG_ALIGNMENT if context.is_gpu else 0
    return in_place(context, "lxu_cache_state", value, shape, INT64, alignment)


def read_stats(context: Context, gathers: Any, value: Array) -> Output | None:
    if not check_flag("gather_cache_stats", gathers):
        return None
    return in_place(context, "uvm_cache_stats", value, (fbgemm.STATS,), INT32)


def _read_weights(context: Any, value: Array) -> tuple[Any, int]:
    """A GPU may also read pinned host memory."""
    is_remote = context.is_gpu and not is_on_gpu("weights", value)
    weights = (context.on_host() if is_remote else context).view("weights", value)
    check_dtype("weights", weights.dtype, (UINT8,))
    check_ndim("weights", weights, 1)
    if not is_remote:
        return context.dense(weights, UINT8), weights.size
    address = context.pinned_address(weights)
    if not address and weights.size:
        raise ValueError(
            f"weights is in pageable or strided host memory; expected an array on "
            f"{context.device}, or a pinned one such as pinned_empty gives"
        )
    return address, weights.size


def read_backing(
    context: Context,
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
    first_keys = read_vector(context, cumsum_name, cumsum, 2)
    features = first_keys.size - 1
    by_key = read_vector(context, "cache_index_table_map", cache_index_table_map, keys, keys)
    starts = read_vector(context, "weights_offsets", weights_offsets, features, features)
    columns = read_vector(context, "D_offsets", D_offsets, features + 1, features + 1)
    types = context.small("weights_tys", weights_tys, (UINT8, *INTEGERS))
    check_shape("weights_tys", types, (features,))
    return Backing(
        *_read_weights(context, weights),
        nl.integers(first_keys),
        nl.integers(by_key),
        nl.integers(starts),
        context.dense(types, UINT8),
        nl.integers(columns),
        features,
        check_integer("row_alignment", row_alignment, 1, LARGEST_ROW_ALIGNMENT),
    )
