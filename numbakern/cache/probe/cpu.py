"""The probe step on the CPU, which compares all of a set's tags as one vector."""

from typing import Any, NamedTuple

from numbakern.cache import metadata, requests
from numbakern.cache.metadata import (
    AHEAD,
    WAYS,
    State,
    is_lfu,
    record_hit,
    row_in_slot,
    set_and_tag,
)
from numbakern.cache.misses import (
    CONTROL_WORDS,
    MISS_COUNT,
    PEEK_AGAIN,
    Scratch,
    control_address,
    misses_in,
    record_miss,
)
from numbakern.cache.pages import read_pages
from numbakern.cache.probe import BAD, CACHED, clamp_offset, classify, record_span
from numbakern.cache.requests import LookupArgs, Request, feature_at
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, i32, i64, u32, u64

#: For each position.
_CACHED_NANOSECONDS = 10
_CHECKED_ITEMS = 8 * nl.TASK_ITEMS
_FEATURE_BYTES = 8 * requests.FIELDS
_Tags = nl.Vec(u32, WAYS)


class _Candidates(NamedTuple):
    """Positions whose rows may be in the cache."""

    positions: Pointer[i64]
    keys: Pointer[i64]
    sets: Pointer[i32]
    tags: Pointer[u32]


_candidates = nl.local_struct(_Candidates, **dict.fromkeys(_Candidates._fields, nl.TASK_ITEMS))


@jit.CpuKernel
def begin_lookup(
    task: i64,
    state: State,
    request: Request,
    offsets: nl.Integers,
    scratch: Scratch,
    updates_stats: i32,
) -> None:
    """Start a call: advance the clock, clear the misses, and repair the offsets.

    offsets, request.starts: [bags + 1]. One task does it all.
    """
    counters, bags, start = state.counters, request.feature_count * request.batch, 0
    counters[metadata.CLOCK] += 1
    counters[metadata.FIRST_BAD_OFFSET] = counters[metadata.FIRST_BAD_INDEX] = metadata.NOWHERE
    for word in range(CONTROL_WORDS):
        misses_in(scratch).control[word] = 0
    for number in range(bags + 1):
        clamped, is_bad = clamp_offset(offsets, number, bags, request.positions)
        start = max(start, clamped)
        request.starts[number] = start
        if is_bad:
            counters[metadata.FIRST_BAD_OFFSET] = min(counters[metadata.FIRST_BAD_OFFSET], number)
            counters[metadata.BAD_INPUTS] += updates_stats


@nl.device_function
def _feature_range(request: Request, first: i64, end: i64) -> tuple[Pointer[i64], i64]:
    """The feature of position `first`, and where its positions stop, or `end`."""
    feature = feature_at(request, first)
    number = (nl.address_of(feature) - nl.address_of(request.features)) // _FEATURE_BYTES
    return feature, min(request.starts[(number + 1) * request.batch], end) if request.batch else end


@nl.device_function
def _count_bad(indices: Pointer[Any], first: i64, end: i64, rows: i64) -> i64:
    bad = 0
    for position in range(first, end):
        bad += u64(indices[position] + 1) > u64(rows)
    return bad


@jit.CpuKernel
def check_indices(task: i64, state: State, request: Request) -> None:
    """Lower the counter `FIRST_BAD_INDEX` to the first position whose index is out of range.

    request.indices: [positions]. A task owns a range of positions.
    """
    first, end = task * _CHECKED_ITEMS, min((task + 1) * _CHECKED_ITEMS, request.positions)
    while first < end:
        feature, stop = _feature_range(request, first, end)
        data, rows = request.indices.data, feature[requests.ROWS]
        if request.indices.wide:  # these loops are vectorized
            bad = _count_bad(nl.cast(data, i64), first, stop, rows)
        else:
            bad = _count_bad(nl.cast(data, i32), first, stop, rows)
        for position in range(first, stop if bad else first):
            index = nl.read_integer(request.indices, position)
            if classify(request, feature, position, index)[0] == BAD:
                nl.atomic_unsigned_min(state.counters + metadata.FIRST_BAD_INDEX, position)
                return
        first = stop


@nl.device_function
def _address_rows(
    indices: Pointer[Any], addresses: Pointer[i64], count: i64, feature: Pointer[i64]
) -> i64:
    rows, bad = u64(feature[requests.ROWS]), 0
    start, stride = feature[requests.ADDRESS], feature[requests.STRIDE]
    for position in range(count):
        index = i64(indices[position])
        addresses[position] = start + index * stride if u64(index) < rows else 0
        bad += u64(index + 1) > rows
    return bad


@nl.device_function
def _address_resident_rows(request: Request, feature: Pointer[i64], first: i64, end: i64) -> i64:
    """`classify`, if it can in loops that are vectorized. Give the number of bad indices."""
    data, addresses, bad = request.indices.data, request.addresses + first, 0
    if feature[requests.REMAPPING] or not request.batch or first < request.starts[0]:
        for position in range(first, end):
            index = nl.read_integer(request.indices, position)
            kind, _, request.addresses[position] = classify(request, feature, position, index)
            bad += kind == BAD
        return bad
    if request.indices.wide:
        return _address_rows(nl.cast(data, i64) + first, addresses, end - first, feature)
    return _address_rows(nl.cast(data, i32) + first, addresses, end - first, feature)


@nl.device_function
def probe_resident_rows(request: Request, first: i64, end: i64, counters: Pointer[i64]) -> None:
    """`probe_rows`, for a range of positions and a cache that has no sets."""
    at, bad = first, 0
    while at < end:
        feature, stop = _feature_range(request, at, end)
        at, bad = stop, bad + _address_resident_rows(request, feature, at, stop)
    if bad:
        nl.atomic_add(counters + metadata.BAD_INPUTS, bad)


@nl.device_function
def _matches(state: State, candidates: _Candidates, number: i64) -> i64:
    """A bit for the way that has the candidate's tag, if any."""
    tags = nl.load(_Tags, state.tags + candidates.sets[number] * WAYS)
    return nl.lanes_to_bits(tags == candidates.tags[number])


@nl.device_function
def _search_sets(state: State, request: Request, candidates: _Candidates, count: i64) -> i64:
    """Point the hits at their slots, move the misses to the front, and give their number."""
    now, missed = u32(state.counters[metadata.CLOCK]), 0
    for number in range(count):
        later = candidates.sets[min(number + AHEAD, count - 1)] * WAYS
        for half in (later, later + WAYS // 2):
            nl.prefetch(state.tags + half)
            nl.prefetch(state.stamps + half)
            if is_lfu(state):
                nl.prefetch(state.uses + half)
        matches = _matches(state, candidates, number)
        if matches:
            slot = candidates.sets[number] * WAYS + nl.trailing_zeros(matches)
            record_hit(state, slot, now)
            request.addresses[candidates.positions[number]] = nl.address_of(
                row_in_slot(state, slot)
            )
        else:
            candidates.positions[missed] = candidates.positions[number]
            candidates.keys[missed], candidates.sets[missed] = (
                candidates.keys[number],
                candidates.sets[number],
            )
            missed += 1
    return missed


@jit.CpuKernel
def probe_rows(
    task: i64, state: State, request: Request, scratch: Scratch, updates_stats: i32
) -> None:
    """Give each position its row's address, stamp the hits, and list the misses.

    request.indices, request.addresses: [positions]. A task owns a range of positions. Tags are only
    read.
    """
    first, end = task * nl.TASK_ITEMS, min((task + 1) * nl.TASK_ITEMS, request.positions)
    misses, candidates, hits, missed, bad = misses_in(scratch), _candidates(), 0, 0, 0
    while first < end:
        feature, stop = _feature_range(request, first, end)
        if feature[requests.FIRST_KEY] < 0:
            first, bad = stop, bad + _address_resident_rows(request, feature, first, stop)
            continue
        count = 0
        for position in range(first, stop):
            index = nl.read_integer(request.indices, position)
            kind, key, request.addresses[position] = classify(request, feature, position, index)
            bad += kind == BAD
            if kind == CACHED:
                candidates.positions[count], candidates.keys[count] = position, key
                candidates.sets[count], candidates.tags[count] = set_and_tag(key, state.sets)
                count += 1
        new_misses = _search_sets(state, request, candidates, count)
        start = nl.atomic_add(misses.control + MISS_COUNT, new_misses) if new_misses else 0
        for i in range(new_misses):
            at, key, set_index = candidates.positions[i], candidates.keys[i], candidates.sets[i]
            record_miss(
                misses,
                start + i,
                at,
                key,
                set_index,
                request.addresses[at],
                feature[requests.ROW_BYTES],
            )
        first, hits, missed = stop, hits + count - new_misses, missed + new_misses
    for counter, amount in (
        (metadata.HITS, hits),
        (metadata.MISSES, missed),
        (metadata.BAD_INPUTS, bad),
    ):
        if updates_stats and amount:
            nl.atomic_add(state.counters + counter, amount)


@jit.CpuKernel
def peek_rows(task: i64, state: State, request: Request, scratch: Scratch) -> None:
    """List the spans of the mapped rows that are not in the cache, and change nothing in it.

    request.indices: [positions]. A task owns a range of positions.
    """
    first, end = task * nl.TASK_ITEMS, min((task + 1) * nl.TASK_ITEMS, request.positions)
    misses, candidates = misses_in(scratch), _candidates()
    while first < end:
        (feature, stop), count, missed = _feature_range(request, first, end), 0, 0
        for position in range(first, stop if feature[requests.MAPPED_ADDRESS] else first):
            index = nl.read_integer(request.indices, position)
            kind, candidates.keys[count], _ = classify(request, feature, position, index)
            if kind == CACHED:
                set_index, candidates.tags[count] = set_and_tag(candidates.keys[count], state.sets)
                for half in nl.unroll(2):  # the stamps are for later, under the lock
                    nl.prefetch_far(state.tags + (set_index * WAYS + half * WAYS // 2))
                    nl.prefetch_far(state.stamps + (set_index * WAYS + half * WAYS // 2))
                candidates.sets[count], count = set_index, count + 1
        for number in range(count):
            candidates.keys[missed] = candidates.keys[number]
            missed += _matches(state, candidates, number) == 0
        start = nl.atomic_add(misses.control + MISS_COUNT, missed) if missed else 0
        for number in range(missed):
            record_span(misses, start + number, feature, candidates.keys[number])
        first = stop


def read_missing_pages(context: CpuContext, args: LookupArgs) -> None:
    """After a wait for the disk it looks again, since other calls may have evicted rows."""
    state, request, _, scratch, _ = args
    spans, count, again = (
        control_address(scratch, word) for word in (CONTROL_WORDS, MISS_COUNT, PEEK_AGAIN)
    )
    positions, arguments = request.positions, (state, request, scratch)
    tasks = nl.ceil_div(positions, nl.TASK_ITEMS)
    context.launch(peek_rows, tasks, _CACHED_NANOSECONDS * positions, *arguments)
    context.launch(read_pages, 1, 0, spans, count, positions, again)
    context.launch_counted(peek_rows, again, _CACHED_NANOSECONDS, *arguments)
    context.launch(read_pages, 1, 0, spans, count, 0, again)


def launch_begin(context: CpuContext, args: LookupArgs) -> None:
    context.launch(begin_lookup, 1, 0, *args)


def launch_check(context: CpuContext, args: LookupArgs) -> None:
    positions = args.request.positions
    tasks = nl.ceil_div(positions, _CHECKED_ITEMS)
    context.launch(check_indices, tasks, positions, args.state, args.request)


def launch_probe(context: CpuContext, args: LookupArgs) -> None:
    """Without sets, the pool step finds its own addresses, which keeps them on its core."""
    state, request, _, scratch, updates_stats = args
    if state.sets:
        tasks = nl.ceil_div(request.positions, nl.TASK_ITEMS)
        nanoseconds = _CACHED_NANOSECONDS * request.positions
        context.launch(probe_rows, tasks, nanoseconds, state, request, scratch, updates_stats)
