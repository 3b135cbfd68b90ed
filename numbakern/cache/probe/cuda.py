"""The probe step on the GPU, where groups of lanes read each other's sets."""

from collections.abc import Callable
from typing import Any

from numbakern.cache import metadata, requests
from numbakern.cache.metadata import NONE, WAYS, State, record_hit, row_in_slot, set_and_tag
from numbakern.cache.misses import CONTROL_WORDS, MISS_COUNT, Misses, misses_in, record_miss
from numbakern.cache.probe import BAD, CACHED, clamp_offset, classify, record_span
from numbakern.cache.requests import LookupArgs, Request, feature_at
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u32

_THREADS, _BLOCKS_PER_SM = 256, 3
_OFFSET_THREADS = 1024
#: With more bags than this, one block would be slower than another launch.
_MANY_BAGS = 16384
#: Three counts of at most `_THREADS` each share one reduction, as fields of a word.
_MISSES_SHIFT, _BAD_SHIFT, _COUNT_MASK = 10, 20, 0x3FF
#: The lanes in a group, which reads a 128-byte line, four words each.
_GROUP = 8
_group_lines, _group_words = nl.local_array(u32, 4 * _GROUP), nl.local_array(u32, 2 * _GROUP)


def make_line_search(tag_words: int, threads: int) -> Callable[..., Any]:
    """Make ``search(tags, first, wanted)``, for tags of one or two words and blocks of `threads`.

    It gives each lane the place of its tag in the 128 bytes from ``tags + first``, or NONE. A lane
    with nothing to find passes NONE for `first`. Lanes leave their queries and results in shared
    memory, which takes fewer instructions than shuffles and ballots.
    """
    lane_tags = 4 // tag_words
    firsts, places = nl.shared_array(u32, threads), nl.shared_array(i32, threads)
    wanted_tags = nl.shared_array(u32, threads * tag_words)

    @nl.device_function
    def read_for_group(source: Pointer[u32], each: i64, words: Pointer[u32]) -> None:
        for piece in nl.unroll(_GROUP * each // 4):
            four = nl.load_4_words(source + (nl.thread_index() & -_GROUP) * each + 4 * piece)
            for i in nl.unroll(4):
                words[4 * piece + i] = four[i]

    @nl.device_function
    def search(tags: Pointer[Any], first: i32, wanted: Any) -> i32:
        thread, lines, queries = nl.thread_index(), _group_lines(), _group_words()
        own = i32(lane_tags * (thread & _GROUP - 1))
        firsts()[thread], places()[thread] = max(first, 0), NONE
        for word in nl.unroll(tag_words):
            wanted_tags()[thread * tag_words + word] = wanted >> 32 * word
        nl.sync_warp()
        read_for_group(firsts(), 1, queries)
        # A group reads each member's line in turn, all in flight at once.
        for member in nl.unroll(_GROUP):
            line = nl.load_4_words(tags + own + queries[member])
            for i in nl.unroll(4):
                lines[4 * member + i] = line[i]
        read_for_group(wanted_tags(), tag_words, queries)
        results = nl.shared_address(places() + (thread & -_GROUP))
        for member in nl.unroll(_GROUP):
            match, tag = i32(NONE), queries + member * tag_words
            for back in nl.unroll(lane_tags):
                held = lines + (4 * member + (lane_tags - 1 - back) * tag_words)
                is_equal = (held[0] == tag[0]) & (held[tag_words - 1] == tag[tag_words - 1])
                match = i32(own + lane_tags - 1 - back) if is_equal else match
            nl.lower_in_shared_if(results + 4 * member, match, match != NONE)
        nl.sync_warp()
        return places()[thread] if first >= 0 else i32(NONE)

    return search


@nl.device_function
def reserve_misses(misses: Misses, is_missing: bool) -> i32:
    """A new number for each lane that has a miss."""
    missing, start = nl.ballot(is_missing), i32(0)
    if nl.lane_index() == 0 and missing:
        start = nl.atomic_add(misses.control + MISS_COUNT, nl.popcount(missing))
    return i32(nl.shuffle(start, 0) + nl.popcount(u32(missing & (1 << nl.lane_index()) - 1)))


_search_set = make_line_search(1, _THREADS)


@jit.cuda_kernel(_THREADS)
def copy_offsets(args: LookupArgs) -> None:
    """Copy the offsets, and set the counter `HAS_BAD_OFFSET` if they need repair.

    offsets, request.starts: [bags + 1]. A thread owns one.
    """
    nl.wait_for_inputs()
    state, request, offsets, _, _ = args
    number, bags = nl.grid_thread(), request.feature_count * request.batch
    if number <= bags:
        request.starts[number], is_bad = clamp_offset(offsets, number, bags, request.positions)
        if is_bad:
            state.counters[metadata.HAS_BAD_OFFSET] = 1


@jit.cuda_kernel(_OFFSET_THREADS)
def begin_lookup(args: LookupArgs, are_copied: i32) -> None:
    """Start a call: advance the clock, clear the misses, and repair the offsets.

    offsets, request.starts: [bags + 1]. One block does it all, and takes the running maximum only
    if an offset is bad. It leaves offsets alone that `are_copied` and good.
    """
    nl.wait_for_inputs()
    state, request, offsets, scratch, updates_stats = args
    counters, bags = state.counters, request.feature_count * request.batch
    thread = nl.thread_index()
    if thread == 0:
        counters[metadata.CLOCK] += 1
        counters[metadata.FIRST_BAD_OFFSET] = counters[metadata.FIRST_BAD_INDEX] = metadata.NOWHERE
    for word in nl.span(thread, CONTROL_WORDS, _OFFSET_THREADS):
        misses_in(scratch).control[word] = 0
    if are_copied and not counters[metadata.HAS_BAD_OFFSET]:
        return
    bad, first_bad = 0, metadata.NOWHERE
    for number in range(thread, bags + 1, _OFFSET_THREADS):
        request.starts[number], is_bad = clamp_offset(offsets, number, bags, request.positions)
        if is_bad:
            bad, first_bad = bad + 1, min(first_bad, number)
    total = nl.block_integer_sum(bad, _OFFSET_THREADS // nl.WARP)
    if thread == 0 and are_copied:  # every thread has read it by now
        counters[metadata.HAS_BAD_OFFSET] = 0
    if total == 0:
        return
    if bad:
        nl.atomic_unsigned_min(counters + metadata.FIRST_BAD_OFFSET, first_bad)
        nl.atomic_add(counters + metadata.BAD_INPUTS, bad * updates_stats)
    highest = i32(0)
    for first in range(0, bags + 1, _OFFSET_THREADS):
        start = request.starts[first + thread] if first + thread <= bags else 0
        running, last = nl.block_prefix_max(start, _OFFSET_THREADS // nl.WARP)
        if first + thread <= bags:
            request.starts[first + thread] = max(running, highest)
        highest = max(highest, last)
        nl.sync_block()


@jit.cuda_kernel(_THREADS)
def check_indices(state: State, request: Request) -> None:
    """Lower the counter `FIRST_BAD_INDEX` to the first position whose index is out of range.

    request.indices: [positions]. A thread owns a position.
    """
    nl.wait_for_inputs()
    position = nl.grid_thread()
    if position < request.positions:
        feature, index = feature_at(request, position), nl.read_integer(request.indices, position)
        if classify(request, feature, position, index)[0] == BAD:
            nl.atomic_unsigned_min(state.counters + metadata.FIRST_BAD_INDEX, position)


@jit.cuda_kernel(_THREADS, _BLOCKS_PER_SM)
def probe_rows(args: LookupArgs) -> None:
    """Give each position its row's address, stamp the hits, and list the misses.

    request.indices, request.addresses: [positions]. A thread owns a position. Tags are only read.
    """
    nl.wait_for_inputs()
    state, request, _, scratch, updates_stats = args
    position = min(nl.grid_thread(), request.positions - 1)
    is_mine = nl.grid_thread() < request.positions
    index, now = nl.read_integer(request.indices, position), u32(state.counters[metadata.CLOCK])
    misses, feature = misses_in(scratch), feature_at(request, position)
    kind, key, address = classify(request, feature, position, index)
    is_cached, set_index, tag, way = is_mine and kind == CACHED, i32(NONE), u32(0), i32(NONE)
    if is_cached:
        set_index, tag = set_and_tag(key, state.sets)
    if state.sets:
        way = _search_set(state.tags, i32(set_index * WAYS), tag)
    is_hit, is_missing = way != NONE, is_cached and way == NONE
    number = reserve_misses(misses, is_missing)
    if is_hit:
        record_hit(state, set_index * WAYS + way, now)
        address = nl.address_of(row_in_slot(state, set_index * WAYS + way))
    if is_missing:
        record_miss(misses, number, position, key, set_index, address, feature[requests.ROW_BYTES])
    if is_mine:
        request.addresses[position] = address
    counts = (
        i32(is_hit) | i32(is_missing) << _MISSES_SHIFT | i32(is_mine and kind == BAD) << _BAD_SHIFT
    )
    totals = nl.block_integer_sum(counts, _THREADS // nl.WARP) * updates_stats
    if nl.thread_index() == 0:
        for counter, shift in (
            (metadata.HITS, 0),
            (metadata.MISSES, _MISSES_SHIFT),
            (metadata.BAD_INPUTS, _BAD_SHIFT),
        ):
            if totals >> shift & _COUNT_MASK:
                nl.atomic_add(state.counters + counter, totals >> shift & _COUNT_MASK)


@jit.cuda_kernel(_THREADS, _BLOCKS_PER_SM)
def peek_rows(args: LookupArgs) -> None:
    """List the spans of the mapped rows that are not in the cache, and change nothing in it.

    request.indices: [positions]. A thread owns a position.
    """
    nl.wait_for_inputs()
    state, request, _, scratch, _ = args
    position = min(nl.grid_thread(), request.positions - 1)
    misses, feature = misses_in(scratch), feature_at(request, position)
    kind, key, _ = classify(request, feature, position, nl.read_integer(request.indices, position))
    set_index, tag = i32(NONE), u32(0)
    if position == nl.grid_thread() and kind == CACHED and feature[requests.MAPPED_ADDRESS]:
        set_index, tag = set_and_tag(key, state.sets)
    way = _search_set(state.tags, i32(set_index * WAYS), tag)
    is_missing = set_index != NONE and way == NONE
    number = reserve_misses(misses, is_missing)
    if is_missing:
        record_span(misses, number, feature, key)


def launch_peek(context: Any, args: LookupArgs) -> None:
    context.launch(peek_rows, nl.ceil_div(args.request.positions, _THREADS), args)


def launch_begin(context: Any, args: LookupArgs) -> None:
    bags = args.request.feature_count * args.request.batch
    are_many = bool(bags > _MANY_BAGS)
    if are_many:
        context.launch(copy_offsets, nl.ceil_div(bags + 1, _THREADS), args)
    context.launch(begin_lookup, 1, args, are_many)


def launch_check(context: Any, args: LookupArgs) -> None:
    blocks = nl.ceil_div(args.request.positions, _THREADS)
    context.launch(check_indices, blocks, args.state, args.request)


def launch_probe(context: Any, args: LookupArgs) -> None:
    context.launch(probe_rows, nl.ceil_div(args.request.positions, _THREADS), args)
