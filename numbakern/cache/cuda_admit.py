"""Checking a request, finding its rows and fetching the missing ones, on the GPU.

The host never learns how many rows are missing. It queues every kernel, and those that deal with
misses return at once when there are none.
"""

from typing import Any, NamedTuple

import numpy as np

from numbakern.cache.requests import (
    BAD,
    MISSING,
    NOWHERE,
    ROW_BYTES,
    Request,
    clamp_offset,
    classify,
    feature_at,
    row_in_table,
)
from numbakern.cache.row_types import ROW_ALIGNMENT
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
    State,
    claim,
    home_of,
    settle,
)
from numbakern.runtime.cuda.collectives import (
    ballot,
    block_total,
    from_lane,
    lane_number,
    running_count,
    running_max,
)
from numbakern.runtime.cuda.kernel import cuda_kernel
from numbakern.runtime.cuda.ptx import (
    WARP,
    block_number,
    grid_size,
    grid_thread,
    load_4_words,
    shared_array,
    store_4_words,
    sync_block,
    thread_number,
    wait_for_inputs,
)
from numbakern.runtime.language import (
    Pointer,
    atomic_add,
    atomic_unsigned_min,
    helper,
    i32,
    i64,
    local_array,
    trailing_zeros,
    u32,
)
from numbakern.runtime.operands import Integers
from numbakern.runtime.unrolling import unroll

_THREADS = 256
_WARPS = _THREADS // WARP
_OFFSET_THREADS = 1024
#: The lanes that read one set's tags, four each.
_TEAM = 8
#: Reading pinned rows is bound by address translation, so misses are fetched in this many ranges
#: of keys, one after another.
_BUCKETS = 4 * _THREADS

_bucket_starts = shared_array(i32, _BUCKETS)
_team_tags = local_array(u32, 4 * _TEAM)


class Misses(NamedTuple):
    """One call's scratch."""

    keys: Pointer[i64]  # [positions], at missing positions
    ranks: Pointer[
        i32
    ]  # [positions] the order in its bucket of a position that fills a slot, or -1
    jobs: Pointer[i32]  # [positions] those positions, by bucket
    bucket_sizes: Pointer[i32]  # [_BUCKETS], and then their sum


@cuda_kernel(_OFFSET_THREADS)
def begin_call(state: State, request: Request, offsets: Integers, counts: i32) -> None:
    """offsets: [bags + 1]. The one block repairs them into `request.starts`."""
    wait_for_inputs()
    counters, bags, thread = state.counters, request.feature_count * request.batch, thread_number()
    if thread == 0:
        counters[CLOCK] += 1
        counters[HAS_MISSES], counters[FIRST_BAD_OFFSET], counters[FIRST_BAD_INDEX] = (
            0,
            NOWHERE,
            NOWHERE,
        )
    bad, first_bad = 0, NOWHERE
    for number in range(thread, bags + 1, _OFFSET_THREADS):
        request.starts[number], is_bad = clamp_offset(offsets, number, bags, request.positions)
        if is_bad:
            bad, first_bad = bad + 1, min(first_bad, number)
    if block_total(bad, _OFFSET_THREADS // WARP) == 0:
        return
    if bad:
        atomic_unsigned_min(counters + FIRST_BAD_OFFSET, first_bad)
        atomic_add(counters + BAD_INPUTS, bad * counts)
    highest = i32(0)
    for first in range(0, bags + 1, _OFFSET_THREADS):
        start = request.starts[first + thread] if first + thread <= bags else 0
        running, last = running_max(start, _OFFSET_THREADS // WARP)
        if first + thread <= bags:
            request.starts[first + thread] = max(running, highest)
        highest = max(highest, last)
        sync_block()


@cuda_kernel(_THREADS)
def find_bad_index(state: State, request: Request) -> None:
    """A thread owns a position at a time."""
    wait_for_inputs()
    for position in range(grid_thread(), request.positions, grid_size()):
        if classify(request, feature_at(request, position), position)[0] == BAD:
            atomic_unsigned_min(state.counters + FIRST_BAD_INDEX, position)


@helper
def _search_sets(state: State, first: i32, tag: u32) -> i32:
    """Each lane's way, or -1. `first` is -1 for a lane with no key.

    A team of eight lanes reads the set of each of its members in turn, as one 128-byte line.
    """
    team, member, tags = lane_number() & -_TEAM, lane_number() & _TEAM - 1, _team_tags()
    for turn in unroll(_TEAM):
        line = load_4_words(state.tags + (max(from_lane(first, team + turn), 0) + 4 * member))
        for i in unroll(4):
            tags[4 * turn + i] = line[i]
    way = i32(-1)
    for turn in unroll(_TEAM):
        wanted, match = from_lane(u32(tag | SETTLED), team + turn), i32(-1)
        for i in unroll(4):
            if tags[4 * turn + i] == wanted:
                match = i32(4 * member + i)
        finders = u32(ballot(match >= 0) >> team & 0xFF)
        found = from_lane(match, team + trailing_zeros(u32(finders | 0x80)))
        if turn == member:
            way = found
    return way if first >= 0 else i32(-1)


@cuda_kernel(_THREADS, 4)
def find_hits(state: State, request: Request, misses: Misses, counts: i32) -> None:
    """A thread owns a position at a time. Tags are only read."""
    wait_for_inputs()
    for bucket in range(grid_thread(), _BUCKETS + 1, grid_size()):
        misses.bucket_sizes[bucket] = 0
    now, hit, missed, bad = u32(state.counters[CLOCK]), 0, 0, 0
    for block_start in range(block_number() * _THREADS, request.positions, grid_size()):
        position = min(block_start + thread_number(), request.positions - 1)
        location, key = classify(request, feature_at(request, position), position)
        first, tag = home_of(key, state.sets) if location == MISSING else (i32(-1), u32(0))
        way = _search_sets(state, first, tag) if state.sets else i32(-1)
        if position == block_start + thread_number():
            if way >= 0:
                location, state.stamps[first + way] = i32(first + way), now
            elif location == MISSING:
                misses.keys[position] = key
            request.locations[position] = location
            hit, missed, bad = (
                hit + (way >= 0),
                missed + (location == MISSING),
                bad + (location == BAD),
            )
    for counter, mine in ((HITS, hit), (MISSES, missed), (BAD_INPUTS, bad)):
        total = block_total(mine, _WARPS)
        if thread_number() == 0 and total:
            atomic_add(state.counters + counter, total * counts)
            if counter == MISSES:
                state.counters[HAS_MISSES] = 1
        sync_block()


@cuda_kernel(_THREADS)
def claim_ways(state: State, request: Request, misses: Misses) -> None:
    """A thread owns a position at a time. Tags are shared, and changed atomically."""
    wait_for_inputs()
    if state.counters[HAS_MISSES]:
        for position in range(grid_thread(), request.positions, grid_size()):
            if request.locations[position] == MISSING:
                claim(state, misses.keys[position], u32(state.counters[CLOCK]))


@helper
def _bucket_of(state: State, key: i64) -> i64:
    return key // (state.keys // _BUCKETS + 1)


@cuda_kernel(_THREADS)
def settle_ways(state: State, request: Request, misses: Misses) -> None:
    """A thread owns a position at a time. A slot belongs to the one that settles it first."""
    wait_for_inputs()
    if state.counters[HAS_MISSES]:
        for position in range(grid_thread(), request.positions, grid_size()):
            rank = i32(-1)
            if request.locations[position] == MISSING:
                slot, must_fill = settle(state, misses.keys[position], u32(state.counters[CLOCK]))
                if slot >= 0:
                    request.locations[position] = slot
                if must_fill:
                    rank = atomic_add(
                        misses.bucket_sizes + _bucket_of(state, misses.keys[position]), 1
                    )
            misses.ranks[position] = rank


@cuda_kernel(_THREADS)
def order_jobs(state: State, request: Request, misses: Misses) -> None:
    """Every block adds up the bucket sizes. A thread then owns a position at a time."""
    wait_for_inputs()
    if not state.counters[HAS_MISSES]:
        return
    sizes = load_4_words(misses.bucket_sizes + 4 * thread_number())
    start, jobs = running_count(sizes[0] + sizes[1] + sizes[2] + sizes[3], _WARPS)
    for i in unroll(4):
        start = i32(start - sizes[3 - i])
        _bucket_starts()[4 * thread_number() + 3 - i] = start
    if grid_thread() == 0:
        misses.bucket_sizes[_BUCKETS] = jobs
        state.counters[ROWS_FETCHED] += jobs
    sync_block()
    for position in range(grid_thread(), request.positions, grid_size()):
        if misses.ranks[position] >= 0:
            start = _bucket_starts()[_bucket_of(state, misses.keys[position])]
            misses.jobs[start + misses.ranks[position]] = position


@cuda_kernel(_THREADS)
def fetch_rows(state: State, request: Request, misses: Misses) -> None:
    """A thread owns 16 bytes of a row at a time. The grid moves through the jobs in order."""
    wait_for_inputs()
    pieces = state.slot_bytes // ROW_ALIGNMENT
    for number in range(grid_thread(), misses.bucket_sizes[_BUCKETS] * pieces, grid_size()):
        position, at = misses.jobs[number // pieces], number % pieces * ROW_ALIGNMENT
        feature = feature_at(request, position)
        if at < feature[ROW_BYTES]:
            piece = load_4_words(row_in_table(request, feature, position) + at)
            store_4_words(state.rows + (request.locations[position] * state.slot_bytes + at), piece)


def scratch_bytes(count: int) -> tuple[int, ...]:
    """The sizes of the pieces that `check_indices` and `admit` take as `scratch`."""
    return 8 * count, 4 * count, 4 * count, 4 * (_BUCKETS + 1)


def begin(place: Any, state: State, request: Request, offsets: Integers, counts: bool) -> None:
    begin_call.launch(place, 1, state, request, offsets, int(counts))


def check_indices(place: Any, state: State, request: Request, scratch: list[Any]) -> None:
    find_bad_index.launch(place, place.gpu.blocks_for(request.positions, _THREADS), state, request)


def admit(place: Any, state: State, request: Request, scratch: list[Any], counts: bool) -> None:
    misses, blocks = Misses(*scratch), place.gpu.blocks_for(request.positions, _THREADS)
    find_hits.launch(place, blocks, state, request, misses, int(counts))
    if state.sets:
        for kernel in (claim_ways, settle_ways, order_jobs):
            kernel.launch(place, blocks, state, request, misses)
        pieces = request.positions * state.slot_bytes // ROW_ALIGNMENT
        fetch_rows.launch(place, place.gpu.blocks_for(pieces, _THREADS), state, request, misses)


def expose(place: Any, data: np.ndarray, row_bytes: int, is_resident: bool) -> tuple[Any, int, int]:
    """What keeps a table readable by kernels, its address for them, and its stride there."""
    from numbakern.runtime.cuda import pinning

    stride = -(-row_bytes // ROW_ALIGNMENT) * ROW_ALIGNMENT
    is_aligned = data.flags.c_contiguous and (data.ctypes.data | data.shape[1]) % ROW_ALIGNMENT == 0
    if is_resident:
        on_device = place.upload(
            data
            if is_aligned
            else _padded(data, row_bytes, np.empty((len(data), stride), np.uint8))
        )
        return on_device, on_device.data.ptr, on_device.shape[1]
    pinned = pinning.pin_in_place(data) if is_aligned else None
    if pinned is None:
        pinned = pinning.pinned_bytes((len(data), stride))
        _padded(data, row_bytes, pinned.array)
    return pinned, pinned.device_address, pinned.array.shape[1]


def _padded(data: np.ndarray, row_bytes: int, target: np.ndarray) -> np.ndarray:
    target[:, :row_bytes], target[:, row_bytes:] = data[:, :row_bytes], 0
    return target
