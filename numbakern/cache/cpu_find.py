"""Checking a request and searching the cache for its rows, on the CPU."""

from typing import NamedTuple

from numbakern.cache.misses import AHEAD, LISTED, TALLIES, WAYS, Scratch, enlist, misses_in
from numbakern.cache.requests import (
    ADDRESS,
    BAD,
    CACHED,
    FIELDS,
    FIRST_KEY,
    NOWHERE,
    ROW_BYTES,
    ROWS,
    STRIDE,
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
    is_lfu,
    note_hit,
    row_in_slot,
)
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, i32, i64, u32, u64

_Tags = nl.Vec(u32, WAYS)


class _Wanted(NamedTuple):
    """Positions whose rows may be in the cache."""

    positions: Pointer[i64]
    keys: Pointer[i64]
    sets: Pointer[i32]
    tags: Pointer[u32]


_wanted = nl.local_struct(_Wanted, **dict.fromkeys(_Wanted._fields, nl.TASK_ITEMS))


@jit.CpuKernel
def begin_call(
    task: i64, state: State, request: Request, offsets: nl.Integers, scratch: Scratch, counts: i32
) -> None:
    """offsets: [bags + 1]. The one task repairs them into `request.starts`."""
    counters, bags, start = state.counters, request.feature_count * request.batch, 0
    counters[CLOCK] += 1
    counters[FIRST_BAD_OFFSET] = counters[FIRST_BAD_INDEX] = NOWHERE
    for tally in range(TALLIES):
        misses_in(scratch).tallies[tally] = 0
    for number in range(bags + 1):
        clamped, is_bad = clamp_offset(offsets, number, bags, request.positions)
        start = max(start, clamped)
        request.starts[number] = start
        if is_bad:
            counters[FIRST_BAD_OFFSET] = min(counters[FIRST_BAD_OFFSET], number)
            counters[BAD_INPUTS] += counts


@nl.device_function
def _stretch(request: Request, first: i64, end: i64) -> tuple[Pointer[i64], i64]:
    """The feature of position `first`, and where its positions stop, or `end`."""
    feature = feature_at(request, first)
    number = (nl.address_of(feature) - nl.address_of(request.features)) // (8 * FIELDS)
    return feature, min(request.starts[(number + 1) * request.batch], end) if request.batch else end


@jit.CpuKernel
def find_bad_index(task: i64, state: State, request: Request) -> None:
    """A task owns a range of positions."""
    first, end = task * nl.TASK_ITEMS, min((task + 1) * nl.TASK_ITEMS, request.positions)
    while first < end:
        feature, stop = _stretch(request, first, end)
        for position in range(first, stop):
            index = nl.read_integer(request.indices, position)
            if classify(request, feature, position, index)[0] == BAD:
                nl.atomic_unsigned_min(state.counters + FIRST_BAD_INDEX, position)
                return
        first = stop


@nl.device_function
def _address_resident_rows(request: Request, feature: Pointer[i64], first: i64, end: i64) -> i64:
    """`classify` in a loop that can be vectorized. Give the number of bad indices."""
    rows, start, stride, bad = feature[ROWS], feature[ADDRESS], feature[STRIDE], 0
    indices = nl.Integers(request.indices.data, request.indices.wide, i32(1), 0)
    for position in range(first, end):
        index = nl.read_integer(indices, position)
        request.addresses[position] = start + index * stride if u64(index) < u64(rows) else 0
        bad += u64(index + 1) > u64(rows)
    return bad


@nl.device_function
def _search(state: State, request: Request, wanted: _Wanted, count: i64) -> i64:
    """Point the hits at their slots, move the misses to the front, and give their number."""
    now, missed = u32(state.counters[CLOCK]), 0
    for number in range(count):
        later = wanted.sets[min(number + AHEAD, count - 1)] * WAYS
        for half in (later, later + WAYS // 2):
            nl.prefetch(state.tags + half)
            nl.prefetch(state.stamps + half)
            if is_lfu(state):
                nl.prefetch(state.uses + half)
        first = wanted.sets[number] * WAYS
        matches = nl.lanes_to_bits(nl.load(_Tags, state.tags + first) == wanted.tags[number])
        if matches:
            slot = first + nl.trailing_zeros(matches)
            note_hit(state, slot, now)
            request.addresses[wanted.positions[number]] = nl.address_of(row_in_slot(state, slot))
        else:
            wanted.positions[missed] = wanted.positions[number]
            wanted.keys[missed], wanted.sets[missed] = wanted.keys[number], wanted.sets[number]
            missed += 1
    return missed


@jit.CpuKernel
def find_rows(task: i64, state: State, request: Request, scratch: Scratch, counts: i32) -> None:
    """A task owns a range of positions. Tags are only read."""
    first, end = task * nl.TASK_ITEMS, min((task + 1) * nl.TASK_ITEMS, request.positions)
    misses, wanted, hits, missed, bad = misses_in(scratch), _wanted(), 0, 0, 0
    while first < end:
        feature, stop = _stretch(request, first, end)
        if feature[FIRST_KEY] < 0 and request.batch and first >= request.starts[0]:
            first, bad = stop, bad + _address_resident_rows(request, feature, first, stop)
            continue
        count = 0
        for position in range(first, stop):
            index = nl.read_integer(request.indices, position)
            kind, key, request.addresses[position] = classify(request, feature, position, index)
            bad += kind == BAD
            if kind == CACHED:
                wanted.positions[count], wanted.keys[count] = position, key
                wanted.sets[count], wanted.tags[count] = home_of(key, state.sets)
                count += 1
        lacking = _search(state, request, wanted, count)
        start = nl.atomic_add(misses.tallies + LISTED, lacking) if lacking else 0
        for i in range(lacking):
            at, key, home = wanted.positions[i], wanted.keys[i], wanted.sets[i]
            enlist(misses, start + i, at, key, home, request.addresses[at], feature[ROW_BYTES])
        first, hits, missed = stop, hits + count - lacking, missed + lacking
    for counter, mine in ((HITS, hits), (MISSES, missed), (BAD_INPUTS, bad)):
        if counts and mine:
            nl.atomic_add(state.counters + counter, mine)


def begin(context: CpuContext, call: Call) -> None:
    context.launch(begin_call, 1, 0, *call)


def check_indices(context: CpuContext, call: Call) -> None:
    positions = call.request.positions
    context.launch(
        find_bad_index, nl.ceil_div(positions, nl.TASK_ITEMS), positions, call.state, call.request
    )


def find(context: CpuContext, call: Call) -> None:
    state, request, _, scratch, counts = call
    nanoseconds = (10 if state.sets else 1) * request.positions
    tasks = nl.ceil_div(request.positions, nl.TASK_ITEMS)
    context.launch(find_rows, tasks, nanoseconds, state, request, scratch, counts)
