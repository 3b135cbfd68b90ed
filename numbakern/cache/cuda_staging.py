"""Bringing a GPU the missing rows of memory-mapped tables, which only the host can read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.cache.misses import IS_GROUPED, LISTED, Scratch, group, misses_in
from numbakern.cache.sets import State, is_lfu
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32, INT64
from numbakern.runtime.lang import Pointer, i32, i64, u8

_THREADS = 256


@jit.cuda_kernel(_THREADS)
def group_misses(state: State, scratch: Scratch) -> None:
    """A thread owns a miss."""
    nl.wait_for_inputs()
    group(i64(nl.block_index()), scratch, i32(is_lfu(state)))
    if nl.grid_thread() == 0:
        misses_in(scratch).tallies[IS_GROUPED] = 1


@jit.cuda_kernel(_THREADS)
def list_unreachable(
    scratch: Scratch, keys: Pointer[i64], leaders: Pointer[i32], count: Pointer[i32]
) -> None:
    """keys, leaders: [capacity], filled up to `count`. A thread owns a miss."""
    nl.wait_for_inputs()
    misses, number = misses_in(scratch), nl.grid_thread()
    is_leader = number < misses.tallies[LISTED] and misses.leaders[number] == number
    if is_leader and misses.sources[number] == 0:
        at = nl.atomic_add(count, 1)
        keys[at], leaders[at] = misses.keys[number], number


@jit.cuda_kernel(_THREADS)
def point_at_staged(
    scratch: Scratch, leaders: Pointer[i32], count: i64, rows: Pointer[u8], row_bytes: i64
) -> None:
    """rows: [count, row_bytes], one for each of `leaders`. A thread owns one."""
    nl.wait_for_inputs()
    at = nl.grid_thread()
    if at < count:
        misses_in(scratch).sources[leaders[at]] = nl.address_of(rows + at * row_bytes)


def stage(
    context: Any, state: State, scratch: Scratch, tables: Sequence[tuple[int, np.ndarray]]
) -> Any:
    """Group the misses, wait, and upload the rows that they lack. Keep what this returns
    until their readers are queued. `tables` has each mapped table's first key and unpadded rows.
    """
    context.forgo_plan()
    blocks, row_bytes = nl.ceil_div(scratch.capacity, _THREADS), state.slots.size
    context.launch(group_misses, blocks, state, scratch)
    keys, leaders = (context.empty((scratch.capacity,), dtype) for dtype in (INT64, INT32))
    listed = context.empty((1,), INT32)
    context.fill_bytes(listed, 0)
    context.launch(list_unreachable, blocks, scratch, keys, leaders, listed)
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
        point_at_staged, nl.ceil_div(count, _THREADS), scratch, leaders, count, staged, row_bytes
    )
    return staged
