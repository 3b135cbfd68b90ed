"""Checking a request and searching the cache for its rows, on the GPU."""

from typing import Any

from numbakern.cache.cuda_search import line_searcher, number_misses
from numbakern.cache.misses import NONE, TALLIES, WAYS, enlist, misses_in
from numbakern.cache.requests import (
    BAD,
    CACHED,
    NOWHERE,
    ROW_BYTES,
    Call,
    Request,
    clamp_offset,
    classify,
    feature_at,
)
from numbakern.cache.sets import (
    BAD_INPUTS,
    CLOCK,
    FIRST_BAD_INDEX,
    FIRST_BAD_OFFSET,
    HITS,
    MISSES,
    State,
    home_of,
    note_hit,
    row_in_slot,
)
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import i32, u32

_THREADS = 256
_OFFSET_THREADS = 1024
_search_set = line_searcher(1, _THREADS)


@jit.cuda_kernel(_OFFSET_THREADS)
def begin_call(call: Call) -> None:
    """The one block repairs the offsets into `request.starts`."""
    nl.wait_for_inputs()
    state, request, offsets, scratch, counts = call
    counters, bags, thread = (
        state.counters,
        request.feature_count * request.batch,
        nl.thread_index(),
    )
    if thread == 0:
        counters[CLOCK] += 1
        counters[FIRST_BAD_OFFSET] = counters[FIRST_BAD_INDEX] = NOWHERE
    for tally in nl.span(thread, TALLIES, _OFFSET_THREADS):
        misses_in(scratch).tallies[tally] = 0
    bad, first_bad = 0, NOWHERE
    for number in range(thread, bags + 1, _OFFSET_THREADS):
        request.starts[number], is_bad = clamp_offset(offsets, number, bags, request.positions)
        if is_bad:
            bad, first_bad = bad + 1, min(first_bad, number)
    if nl.block_integer_sum(bad, _OFFSET_THREADS // nl.WARP) == 0:
        return
    if bad:
        nl.atomic_unsigned_min(counters + FIRST_BAD_OFFSET, first_bad)
        nl.atomic_add(counters + BAD_INPUTS, bad * counts)
    highest = i32(0)
    for first in range(0, bags + 1, _OFFSET_THREADS):
        start = request.starts[first + thread] if first + thread <= bags else 0
        running, last = nl.block_prefix_max(start, _OFFSET_THREADS // nl.WARP)
        if first + thread <= bags:
            request.starts[first + thread] = max(running, highest)
        highest = max(highest, last)
        nl.sync_block()


@jit.cuda_kernel(_THREADS)
def find_bad_index(state: State, request: Request) -> None:
    """A thread owns a position."""
    nl.wait_for_inputs()
    position = nl.grid_thread()
    if position < request.positions:
        feature, index = feature_at(request, position), nl.read_integer(request.indices, position)
        if classify(request, feature, position, index)[0] == BAD:
            nl.atomic_unsigned_min(state.counters + FIRST_BAD_INDEX, position)


@jit.cuda_kernel(_THREADS, 3)
def find_rows(call: Call) -> None:
    """A thread owns a position. Tags are only read."""
    nl.wait_for_inputs()
    state, request, _, scratch, counts = call
    position, is_mine = (
        min(nl.grid_thread(), request.positions - 1),
        nl.grid_thread() < request.positions,
    )
    index, now = nl.read_integer(request.indices, position), u32(state.counters[CLOCK])
    misses, feature = misses_in(scratch), feature_at(request, position)
    kind, key, address = classify(request, feature, position, index)
    is_cached, home, tag, way = is_mine and kind == CACHED, i32(NONE), u32(0), i32(NONE)
    if is_cached:
        home, tag = home_of(key, state.sets)
    if state.sets:
        way = _search_set(state.tags, i32(home * WAYS), tag)
    is_hit, is_missing = way != NONE, is_cached and way == NONE
    number = number_misses(misses, is_missing)
    if is_hit:
        note_hit(state, home * WAYS + way, now)
        address = nl.address_of(row_in_slot(state, home * WAYS + way))
    if is_missing:
        enlist(misses, number, position, key, home, address, feature[ROW_BYTES])
    if is_mine:
        request.addresses[position] = address
    # Three counts of at most `_THREADS` each share one reduction.
    mine = i32(is_hit) | i32(is_missing) << 10 | i32(is_mine and kind == BAD) << 20
    totals = nl.block_integer_sum(mine, _THREADS // nl.WARP) * counts
    if nl.thread_index() == 0:
        for counter, shift in ((HITS, 0), (MISSES, 10), (BAD_INPUTS, 20)):
            if totals >> shift & 0x3FF:
                nl.atomic_add(state.counters + counter, totals >> shift & 0x3FF)


def blocks_to_search(positions: int) -> int:
    return nl.ceil_div(positions, _THREADS)


def begin(context: Any, call: Call) -> None:
    context.launch(begin_call, 1, call)


def check_indices(context: Any, call: Call) -> None:
    context.launch(
        find_bad_index, blocks_to_search(call.request.positions), call.state, call.request
    )


def find(context: Any, call: Call) -> None:
    context.launch(find_rows, blocks_to_search(call.request.positions), call)
