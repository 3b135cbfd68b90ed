"""The steps of a lookup or a prefetch that give each index the address of its row."""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np

from numbakern.cache import sets
from numbakern.cache.backends import BACKENDS
from numbakern.cache.misses import Scratch, scratch_bytes
from numbakern.cache.requests import NOWHERE, Call, Request
from numbakern.cache.storage import Storage
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INTEGERS
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.context import Context
from numbakern.runtime.host.dispatch import to_host


def find_rows(
    context: Context,
    storage: Storage,
    indices: Buffer,
    offsets: Buffer,
    batch: int,
    counts: bool,
    raises: bool,
) -> tuple[Request, Any]:
    """Find and fetch the rows, in the storage's turn. The second result may hold some of them.

    With `raises`, bad input is refused before any row or statistic changes.
    """
    count, backend, staged = indices.size, BACKENDS[context], None
    capacity = count if storage.plan.sets else 0
    starts, addresses, memory = context.scratch(
        8 * offsets.size, 8 * count, scratch_bytes(capacity)
    )
    features, listed = storage.features, nl.integers(indices)
    request = Request(features.address, listed, starts, addresses, count, features.shape[0], batch)
    call = Call(storage.state, request, nl.integers(offsets), Scratch(memory, capacity), counts)
    backend.begin(context, call._replace(counts=0) if raises else call)
    if raises:
        backend.check_indices(context, call)
        counters = context.download(storage.counters)
        context.call(_raise_if_bad, counters, storage, indices.array, offsets.array, batch)
    backend.find(context, call)
    if storage.staged and capacity:
        staged = backend.stage(context, call.state, call.scratch, storage.staged)
    backend.settle(context, call)
    return request, staged


def _raise_if_bad(
    counters: np.ndarray, storage: Storage, indices: Array, offsets: Array, batch: int
) -> None:
    bad_offset, bad_index = (
        counters.item(sets.FIRST_BAD_OFFSET),
        counters.item(sets.FIRST_BAD_INDEX),
    )
    if bad_offset == bad_index == NOWHERE:
        return
    indices, offsets = to_host("indices", indices, INTEGERS), to_host("offsets", offsets, INTEGERS)
    if bad_offset != NOWHERE:
        raise ValueError(
            f"offsets[{bad_offset}] is {offsets[bad_offset]}; expected offsets that "
            f"start at 0, never decrease and end at len(indices), which is {indices.size}"
        )
    number = storage.plan.feature_tables[bisect.bisect_right(offsets[:-1:batch], bad_index) - 1]
    raise IndexError(
        f"indices[{bad_index}] is {indices[bad_index]}; expected -1 or a row of "
        f"table {number}, which has {storage.tables[number].rows}"
    )
