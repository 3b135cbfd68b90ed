"""Bringing a GPU the missing rows of memory-mapped tables, which only the host can read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.cache.misses import IS_GROUPED, LISTED, Scratch, group, misses_in
from numbakern.cache.sets import State, is_lfu
from numbakern.runtime.cuda.kernel import cuda_kernel
from numbakern.runtime.cuda.ptx import block_number, grid_thread, wait_for_inputs
from numbakern.runtime.dtypes import INT32, INT64
from numbakern.runtime.language import Pointer, address_of, atomic_add, i32, i64, u8

_THREADS = 256


@cuda_kernel(_THREADS)
def group_misses(state: State, scratch: Scratch) -> None:
    """A thread owns a miss."""
    wait_for_inputs()
    group(i64(block_number()), scratch, i32(is_lfu(state)))
    if grid_thread() == 0:
        misses_in(scratch).tallies[IS_GROUPED] = 1


@cuda_kernel(_THREADS)
def list_unreachable(
    scratch: Scratch, keys: Pointer[i64], leaders: Pointer[i32], count: Pointer[i32]
) -> None:
    """keys, leaders: [capacity], filled up to `count`. A thread owns a miss."""
    wait_for_inputs()
    misses, number = misses_in(scratch), grid_thread()
    is_leader = number < misses.tallies[LISTED] and misses.leaders[number] == number
    if is_leader and misses.sources[number] == 0:
        at = atomic_add(count, 1)
        keys[at], leaders[at] = misses.keys[number], number


@cuda_kernel(_THREADS)
def point_at_staged(
    scratch: Scratch, leaders: Pointer[i32], count: i64, rows: Pointer[u8], row_bytes: i64
) -> None:
    """rows: [count, row_bytes], one for each of `leaders`. A thread owns one."""
    wait_for_inputs()
    at = grid_thread()
    if at < count:
        misses_in(scratch).sources[leaders[at]] = address_of(rows + at * row_bytes)


def stage(
    place: Any, state: State, scratch: Scratch, tables: Sequence[tuple[int, np.ndarray]]
) -> Any:
    """Group the misses, wait, and upload the rows that they lack. Keep what this returns
    until their readers are queued. `tables` has each mapped table's first key and unpadded rows.
    """
    blocks, row_bytes = -(-scratch.capacity // _THREADS), state.slots.size
    group_misses.launch(place, blocks, state, scratch)
    keys, leaders = (place.empty((scratch.capacity,), dtype) for dtype in (INT64, INT32))
    listed = place.empty((1,), INT32)
    place.fill_bytes(listed, 0)
    list_unreachable.launch(place, blocks, scratch, keys, leaders, listed)
    count = int(place.download(listed)[0])
    if not count:
        return None
    wanted = place.download(keys[:count])
    order = wanted.argsort()  # a disk also reads faster in order
    wanted, rows = wanted[order], np.zeros((count, row_bytes), np.uint8)
    for first_key, data in tables:
        part = slice(*wanted.searchsorted([first_key, first_key + len(data)]))
        rows[order[part], : data.shape[1]] = data[wanted[part] - first_key]
    staged = place.upload(rows)
    point_at_staged.launch(place, -(-count // _THREADS), scratch, leaders, count, staged, row_bytes)
    return staged
