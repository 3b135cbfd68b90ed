"""The steps that give each index its row's address: read from disk, probe, and populate."""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np

from numbakern.cache import metadata
from numbakern.cache.backends import BACKENDS
from numbakern.cache.misses import Scratch, scratch_bytes
from numbakern.cache.requests import SPARE_ADDRESSES, LookupArgs, Request
from numbakern.cache.storage import Storage
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT64, INTEGERS
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.context import Context
from numbakern.runtime.host.dispatch import to_host


def begin(
    context: Context,
    storage: Storage,
    features: Buffer,
    indices: Buffer,
    offsets: Buffer,
    batch: int,
    spare_bytes: int = 0,
) -> tuple[LookupArgs, Any]:
    """Lay out a call's scratch memory, and wait for the disk, before `storage.lock` is taken.

    The second result is the address of `spare_bytes` more.
    """
    count = indices.size
    capacity = count if storage.geometry.sets else 0
    counters, spare, starts, addresses, memory = context.scratch(
        storage.counters.nbytes if storage.reads_disk else 0,
        spare_bytes,
        INT64.itemsize * offsets.size,
        INT64.itemsize * (count + SPARE_ADDRESSES),
        scratch_bytes(capacity),
    )
    described: Any = features.address  # quicker to pack than a buffer
    sizes = count, features.shape[0], batch
    request = Request(described, nl.integers(indices), starts, addresses, *sizes)
    args = LookupArgs(storage.state, request, nl.integers(offsets), Scratch(memory, capacity), 0)
    if storage.reads_disk and capacity and not storage.has_moved(context):
        # Other calls may be changing the tags. A wrong guess here costs only time.
        storage.follow(context)
        peek = args._replace(state=args.state._replace(counters=counters))
        BACKENDS[context].launch_begin(context, peek)
        BACKENDS[context].read_missing_pages(context, peek)
        context.flush()
    return args, spare


def refuse_bad_input(
    context: Context, storage: Storage, args: LookupArgs, indices: Buffer, offsets: Buffer
) -> None:
    BACKENDS[context].launch_begin(context, args)
    BACKENDS[context].launch_check(context, args)
    counters = context.download(storage.counters)
    context.call(_raise_if_bad, counters, storage, indices.array, offsets.array, args.request.batch)


def probe_and_populate(
    context: Context, storage: Storage, args: LookupArgs, is_checked: bool
) -> Any:
    """Inside `storage.serialized`, and after `refuse_bad_input` if it `is_checked`.

    The result keeps staged rows alive.
    """
    backend, staged = BACKENDS[context], None
    if not is_checked:
        backend.launch_begin(context, args)
    backend.launch_probe(context, args)
    if storage.staged and args.scratch.capacity:
        staged = backend.stage_rows(context, args.state, args.scratch, storage.staged)
    backend.launch_populate(context, args)
    return staged


def _raise_if_bad(
    counters: np.ndarray, storage: Storage, indices: Array, offsets: Array, batch: int
) -> None:
    bad_offset = counters.item(metadata.FIRST_BAD_OFFSET)
    bad_index = counters.item(metadata.FIRST_BAD_INDEX)
    if bad_offset == bad_index == metadata.NOWHERE:
        return
    indices, offsets = to_host("indices", indices, INTEGERS), to_host("offsets", offsets, INTEGERS)
    if bad_offset != metadata.NOWHERE:
        raise ValueError(
            f"offsets[{bad_offset}] is {offsets[bad_offset]}; expected offsets that "
            f"start at 0, never decrease and end at len(indices), which is {indices.size}"
        )
    number = storage.geometry.feature_tables[bisect.bisect_right(offsets[:-1:batch], bad_index) - 1]
    remapping = storage.remappings[number]
    rows = storage.tables[number].rows if remapping is None else f"{remapping.size} before pruning"
    raise IndexError(
        f"indices[{bad_index}] is {indices[bad_index]}; expected -1 or a row of "
        f"table {number}, which has {rows}"
    )
