"""Copying admitted rows into their slots, on the GPU.

Reading pinned rows is bound by address translation, so they are fetched in rough order of key.
"""

from typing import Any

from numbakern.cache.misses import (
    BUCKETS,
    JOBS,
    LISTED,
    NONE,
    TICKETS,
    Misses,
    Slots,
    redirect,
)
from numbakern.runtime.cuda.collectives import from_lane, lane_number, running_count
from numbakern.runtime.cuda.ptx import (
    WARP,
    block_count,
    load_4_words,
    shared_array,
    store_4_words,
    sync_block,
    thread_number,
)
from numbakern.runtime.language import (
    Pointer,
    address_of,
    atomic_add,
    cast,
    helper,
    i32,
    i64,
    u8,
)
from numbakern.runtime.sweep import task_items
from numbakern.runtime.unrolling import span, unroll

THREADS = BUCKETS // 4
#: The blocks on a processor, and the threads of each that copy. With more of those, the reads in
#: flight would span most of the keys.
RESIDENT, _COPIERS = 2, THREADS // 2
_PIECE = 16
_bucket_starts = shared_array(i32, BUCKETS)


@helper
def order_jobs(task: i64, misses: Misses, slots: Slots, addresses: Pointer[i64]) -> None:
    """addresses: [positions], or null. Every task adds up the buckets' sizes, and a thread then
    owns a miss at a time.
    """
    count = misses.tallies[LISTED]
    if task * THREADS >= count:
        return
    sizes = load_4_words(misses.tallies + 4 * thread_number())
    start, jobs = running_count(sizes[0] + sizes[1] + sizes[2] + sizes[3], THREADS // WARP)
    for i in unroll(4):
        start = i32(start - sizes[3 - i])
        _bucket_starts()[4 * thread_number() + 3 - i] = start
    if task == 0 and thread_number() == 0:
        misses.tallies[JOBS] = jobs
    sync_block()
    for number in task_items(task, count):
        if misses.slots[number] != NONE:
            start = _bucket_starts()[misses.keys[number] >> slots.bucket_shift]
            misses.jobs[start + misses.ranks[number]] = number
        redirect(misses, slots, number, addresses)


@helper
def _copy_piece(target: Pointer[u8], source: Pointer[u8], size: i32) -> None:
    if size >= _PIECE and (address_of(target) | address_of(source)) & _PIECE - 1 == 0:
        store_4_words(target, load_4_words(source))
    else:
        for at in span(0, min(size, _PIECE), 1):
            target[at] = source[at]


@helper
def copy_rows(task: i64, misses: Misses, slots: Slots) -> None:
    """A thread owns 16 bytes of a row at a time.

    Warps take their pieces from one counter. With fixed shares they would drift apart, and the
    reads in flight would lose their order.
    """
    if thread_number() >= _COPIERS:
        return
    row_pieces = (slots.size + _PIECE - 1) >> 4
    pieces = misses.tallies[JOBS] * row_pieces
    first = task * _COPIERS + (thread_number() & -WARP)
    while first < pieces:
        if first + lane_number() < pieces:
            job = (first + lane_number()) // row_pieces
            number, at = misses.jobs[job], (first + lane_number() - job * row_pieces) * _PIECE
            target = slots.rows + (misses.slots[number] * slots.size + at)
            _copy_piece(
                target, cast(misses.sources[number] + at, u8), i32(misses.sizes[number] - at)
            )
        if lane_number() == 0:
            first = block_count() * _COPIERS + atomic_add(cast(misses.tallies + TICKETS, i64), WARP)
        first = from_lane(first, 0)


def blocks_to_fetch(place: Any, rows: int, slots: Slots) -> int:
    pieces = rows * (slots.size // _PIECE + 1)
    return min(-(-pieces // _COPIERS), RESIDENT * place.gpu.multiprocessors)
