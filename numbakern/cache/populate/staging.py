"""Bringing a GPU the missing rows of memory-mapped tables, which only the host can read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.cache.metadata import State, is_lfu
from numbakern.cache.misses import (
    CONTROL_WORDS,
    IS_DEDUPLICATED,
    MISS_COUNT,
    Scratch,
    control_address,
    misses_in,
)
from numbakern.cache.pages import read_spans
from numbakern.cache.populate import deduplicate
from numbakern.cache.probe.cuda import launch_peek
from numbakern.cache.requests import LookupArgs
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32, INT64
from numbakern.runtime.host.buffer import Buffer
from numbakern.runtime.lang import Pointer, i32, i64, u8

_THREADS = 256


@jit.cuda_kernel(_THREADS)
def deduplicate_misses(state: State, scratch: Scratch) -> None:
    """Populate's first phase alone, so that the host sees each key once. A thread owns a miss."""
    nl.wait_for_inputs()
    deduplicate(i64(nl.block_index()), scratch, i32(is_lfu(state)))
    if nl.grid_thread() == 0:
        misses_in(scratch).control[IS_DEDUPLICATED] = 1


@jit.cuda_kernel(_THREADS)
def list_unreachable(
    scratch: Scratch, keys: Pointer[i64], representatives: Pointer[i32], count: Pointer[i32]
) -> None:
    """List the representatives whose rows only the host can read.

    keys, representatives: [capacity], filled up to `count`. A thread owns a miss.
    """
    nl.wait_for_inputs()
    misses, number = misses_in(scratch), nl.grid_thread()
    is_representative = (
        number < misses.control[MISS_COUNT] and misses.representatives[number] == number
    )
    if is_representative and misses.sources[number] == 0:
        at = nl.atomic_add(count, 1)
        keys[at], representatives[at] = misses.keys[number], number


@jit.cuda_kernel(_THREADS)
def point_at_staged(
    scratch: Scratch, representatives: Pointer[i32], count: i64, rows: Pointer[u8], row_bytes: i64
) -> None:
    """Make the uploaded rows the sources of their misses.

    rows: [count, row_bytes], one for each of `representatives`. A thread owns one.
    """
    nl.wait_for_inputs()
    at = nl.grid_thread()
    if at < count:
        misses_in(scratch).sources[representatives[at]] = nl.address_of(rows + at * row_bytes)


def read_missing_pages(context: Any, args: LookupArgs) -> None:
    """After a wait for the disk it looks again, since other calls may have evicted rows."""
    context.forgo_plan()
    listed = Buffer(control_address(args.scratch, MISS_COUNT), (1,), INT32, None)
    for _ in range(2):
        launch_peek(context, args)
        count = int(context.download(listed)[0])
        spans = Buffer(control_address(args.scratch, CONTROL_WORDS), (count, 2), INT64, None)
        if not (count and read_spans(context.download(spans))):
            return
        context.fill_bytes(listed, 0)


def stage_rows(
    context: Any, state: State, scratch: Scratch, tables: Sequence[tuple[int, np.ndarray]]
) -> Any:
    """Deduplicate the misses, wait, and upload the rows that they lack.

    Keep what this returns until their readers are queued. `tables` has each mapped table's first
    key and unpadded rows.
    """
    context.forgo_plan()
    blocks, row_bytes = nl.ceil_div(scratch.capacity, _THREADS), state.slots.size
    context.launch(deduplicate_misses, blocks, state, scratch)
    keys, representatives = (context.empty((scratch.capacity,), dtype) for dtype in (INT64, INT32))
    listed = context.empty((1,), INT32)
    context.fill_bytes(listed, 0)
    context.launch(list_unreachable, blocks, scratch, keys, representatives, listed)
    count = int(context.download(listed)[0])
    if not count:
        return None
    wanted = context.download(keys.rows(0, count))
    order = wanted.argsort()  # a disk also reads faster in order
    wanted, rows = wanted[order], np.zeros((count, row_bytes), np.uint8)
    for first_key, data in tables:
        part = slice(*wanted.searchsorted([first_key, first_key + len(data)]))
        rows[order[part], : data.shape[1]] = data[wanted[part] - first_key]
    staged = context.upload(rows)
    context.launch(
        point_at_staged,
        nl.ceil_div(count, _THREADS),
        scratch,
        representatives,
        count,
        staged,
        row_bytes,
    )
    return staged
