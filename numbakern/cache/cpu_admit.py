"""Checking a request, finding its rows and fetching the missing ones, on the CPU."""

from typing import Any

import numpy as np

from numbakern.cache.requests import (
    BAD,
    FIELDS,
    MISSING,
    NOWHERE,
    ROW_BYTES,
    Request,
    clamp_offset,
    classify,
    feature_at,
    row_in_table,
)
from numbakern.cache.sets import (
    BAD_INPUTS,
    CLOCK,
    FIRST_BAD_INDEX,
    FIRST_BAD_OFFSET,
    HAS_MISSES,
    HITS,
    MISSES,
    ROWS_FETCHED,
    SETTLED,
    WAYS,
    State,
    claim,
    home_of,
    settle,
)
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.cpu.simd import Vec, lanes_to_bits, load, prefetch, prefetch_bytes, store
from numbakern.runtime.language import (
    Pointer,
    address_of,
    atomic_add,
    atomic_unsigned_min,
    helper,
    i32,
    i64,
    local_array,
    trailing_zeros,
    u8,
    u32,
)
from numbakern.runtime.operands import Integers
from numbakern.runtime.place import Place

#: The positions that a task owns, in every kernel here but the first.
_TASK = 1024
#: How many positions ahead to prefetch, since every access is to a random place.
_AHEAD = 12
_PIECE = 16
_Tags, _Piece = Vec(u32, WAYS), Vec(u8, _PIECE)
_task_positions = local_array(i64, _TASK)


@CpuKernel
def begin_call(task: i64, state: State, request: Request, offsets: Integers, counts: i32) -> None:
    """offsets: [bags + 1]. The one task repairs them into `request.starts`."""
    counters, bags, start = state.counters, request.feature_count * request.batch, 0
    counters[CLOCK] += 1
    counters[HAS_MISSES], counters[FIRST_BAD_OFFSET], counters[FIRST_BAD_INDEX] = (
        0,
        NOWHERE,
        NOWHERE,
    )
    for number in range(bags + 1):
        clamped, is_bad = clamp_offset(offsets, number, bags, request.positions)
        start = max(start, clamped)
        request.starts[number] = start
        if is_bad:
            counters[FIRST_BAD_OFFSET] = min(counters[FIRST_BAD_OFFSET], number)
            counters[BAD_INPUTS] += counts


@helper
def _positions(request: Request, task: i64) -> tuple[i64, i64]:
    return task * _TASK, min((task + 1) * _TASK, request.positions)


@helper
def _classify_all(request: Request, first: i64, end: i64, keys: Pointer[i64]) -> None:
    """Bisect once for each feature that the positions cross, and not for each position."""
    while first < end:
        feature = feature_at(request, first)
        number = (address_of(feature) - address_of(request.features)) // (8 * FIELDS)
        stop = min(request.starts[(number + 1) * request.batch], end) if request.batch else end
        for position in range(first, stop):
            request.locations[position], keys[position] = classify(request, feature, position)
        first = stop


@CpuKernel
def find_bad_index(task: i64, state: State, request: Request, keys: Pointer[i64]) -> None:
    """keys: [positions], scratch. A task owns a range of positions."""
    first, end = _positions(request, task)
    _classify_all(request, first, end, keys)
    for position in range(first, end):
        if request.locations[position] == BAD:
            atomic_unsigned_min(state.counters + FIRST_BAD_INDEX, position)
            return


@helper
def _prefetch_set(state: State, request: Request, keys: Pointer[i64], position: i64) -> None:
    if request.locations[position] == MISSING:
        first, _ = home_of(keys[position], state.sets)
        for half in (0, WAYS // 2):
            prefetch(state.tags + (first + half))
            prefetch(state.stamps + (first + half))


@CpuKernel
def find_hits(task: i64, state: State, request: Request, keys: Pointer[i64], counts: i32) -> None:
    """keys: [positions], written. A task owns a range of positions. Tags are only read."""
    first, end = _positions(request, task)
    _classify_all(request, first, end, keys)
    now, hits, misses, bad = u32(state.counters[CLOCK]), 0, 0, 0
    for position in range(first, end):
        _prefetch_set(state, request, keys, min(position + _AHEAD, end - 1))
        bad += request.locations[position] == BAD
        if request.locations[position] == MISSING:
            slot, tag = home_of(keys[position], state.sets)
            matches = lanes_to_bits(load(_Tags, state.tags + slot) == tag | SETTLED)
            if matches:
                slot += trailing_zeros(matches)
                request.locations[position], state.stamps[slot] = slot, now
            hits, misses = hits + (matches != 0), misses + (matches == 0)
    if misses:
        state.counters[HAS_MISSES] = 1
    if counts:
        atomic_add(state.counters + HITS, hits)
        atomic_add(state.counters + MISSES, misses)
        atomic_add(state.counters + BAD_INPUTS, bad)


@CpuKernel
def claim_ways(task: i64, state: State, request: Request, keys: Pointer[i64]) -> None:
    """A task owns a range of positions. Tags are shared, and changed atomically."""
    first, end = _positions(request, task)
    for position in range(first, end):
        _prefetch_set(state, request, keys, min(position + _AHEAD, end - 1))
        if request.locations[position] == MISSING:
            claim(state, keys[position], u32(state.counters[CLOCK]))


@helper
def _copy_row(target: Pointer[u8], source: Pointer[u8], size: i64) -> None:
    """The last piece overlaps the one before, since nothing need follow a table's last row."""
    if size < _PIECE:
        for at in range(size):
            target[at] = source[at]
        return
    for at in range(0, size - _PIECE, _PIECE):
        store(target + at, load(_Piece, source + at))
    store(target + (size - _PIECE), load(_Piece, source + (size - _PIECE)))


@CpuKernel
def fetch_rows(task: i64, state: State, request: Request, keys: Pointer[i64]) -> None:
    """A task owns a range of positions. A slot is filled by the task that settles it first."""
    first, end = _positions(request, task)
    owned, fetched = _task_positions(), 0
    for position in range(first, end):
        _prefetch_set(state, request, keys, min(position + _AHEAD, end - 1))
        if request.locations[position] == MISSING:
            slot, must_fill = settle(state, keys[position], u32(state.counters[CLOCK]))
            if slot >= 0:
                request.locations[position] = slot
            owned[fetched] = position
            fetched += must_fill
    for number in range(fetched):  # apart from the atomics above, each of which drains the stores
        later = owned[min(number + _AHEAD, fetched - 1)]
        feature = feature_at(request, later)
        prefetch_bytes(row_in_table(request, feature, later), feature[ROW_BYTES])
        prefetch_bytes(state.rows + request.locations[later] * state.slot_bytes, feature[ROW_BYTES])
        position = owned[number]
        feature = feature_at(request, position)
        target = state.rows + request.locations[position] * state.slot_bytes
        _copy_row(target, row_in_table(request, feature, position), feature[ROW_BYTES])
    atomic_add(state.counters + ROWS_FETCHED, fetched)


def scratch_bytes(count: int) -> tuple[int, ...]:
    """The sizes of the pieces that `check_indices` and `admit` take as `scratch`."""
    return (8 * count,)


def begin(place: Place, state: State, request: Request, offsets: Integers, counts: bool) -> None:
    begin_call.launch(1, 0, state, request, offsets, int(counts))


def check_indices(place: Place, state: State, request: Request, scratch: list[Any]) -> None:
    find_bad_index.launch(
        -(-request.positions // _TASK), 2 * request.positions, state, request, *scratch
    )


def admit(place: Place, state: State, request: Request, scratch: list[Any], counts: bool) -> None:
    tasks, nanoseconds = -(-request.positions // _TASK), 10 * request.positions
    find_hits.launch(tasks, nanoseconds, state, request, *scratch, int(counts))
    if state.counters[HAS_MISSES]:
        claim_ways.launch(tasks, nanoseconds, state, request, *scratch)
        fetch_rows.launch(tasks, nanoseconds, state, request, *scratch)


def expose(
    place: Place, data: np.ndarray, row_bytes: int, is_resident: bool
) -> tuple[Any, int, int]:
    """What keeps a table readable by kernels, its address for them, and its stride there."""
    return data, data.ctypes.data, data.strides[0]
