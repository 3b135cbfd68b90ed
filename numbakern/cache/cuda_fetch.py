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
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8

THREADS = BUCKETS // 4
#: The blocks on a processor, and the threads of each that copy. With more of those, the reads in
#: flight would span most of the keys.
RESIDENT, _COPIERS = 2, THREADS // 2
_PIECE = 16
_bucket_starts = nl.shared_array(i32, BUCKETS)


@nl.device_function
def order_jobs(task: i64, misses: Misses, slots: Slots, addresses: Pointer[i64]) -> None:
    """addresses: [positions], or null. Every task adds up the buckets' sizes, and a thread then
    owns a miss at a time.
    """
    count = misses.tallies[LISTED]
    if task * THREADS >= count:
        return
    sizes = nl.load_4_words(misses.tallies + 4 * nl.thread_index())
    start, jobs = nl.block_prefix_count(
        sizes[0] + sizes[1] + sizes[2] + sizes[3], THREADS // nl.WARP
    )
    for i in nl.unroll(4):
        start = i32(start - sizes[3 - i])
        _bucket_starts()[4 * nl.thread_index() + 3 - i] = start
    if task == 0 and nl.thread_index() == 0:
        misses.tallies[JOBS] = jobs
    nl.sync_block()
    for number in nl.task_items(task, count):
        if misses.slots[number] != NONE:
            start = _bucket_starts()[misses.keys[number] >> slots.bucket_shift]
            misses.jobs[start + misses.ranks[number]] = number
        redirect(misses, slots, number, addresses)


@nl.device_function
def _copy_piece(target: Pointer[u8], source: Pointer[u8], size: i32) -> None:
    if size >= _PIECE and (nl.address_of(target) | nl.address_of(source)) & _PIECE - 1 == 0:
        nl.store_4_words(target, nl.load_4_words(source))
    else:
        for at in nl.span(0, min(size, _PIECE), 1):
            target[at] = source[at]


@nl.device_function
def copy_rows(task: i64, misses: Misses, slots: Slots) -> None:
    """A thread owns 16 bytes of a row at a time.

    Warps take their pieces from one counter. With fixed shares they would drift apart, and the
    reads in flight would lose their order.
    """
    if nl.thread_index() >= _COPIERS:
        return
    row_pieces = (slots.size + _PIECE - 1) >> 4
    pieces = misses.tallies[JOBS] * row_pieces
    first = task * _COPIERS + (nl.thread_index() & -nl.WARP)
    while first < pieces:
        if first + nl.lane_index() < pieces:
            job = (first + nl.lane_index()) // row_pieces
            number, at = misses.jobs[job], (first + nl.lane_index() - job * row_pieces) * _PIECE
            target = slots.rows + (misses.slots[number] * slots.size + at)
            _copy_piece(
                target, nl.cast(misses.sources[number] + at, u8), i32(misses.sizes[number] - at)
            )
        if nl.lane_index() == 0:
            first = nl.block_count() * _COPIERS + nl.atomic_add(
                nl.cast(misses.tallies + TICKETS, i64), nl.WARP
            )
        first = nl.shuffle(first, 0)


def blocks_to_fetch(context: Any, rows: int, slots: Slots) -> int:
    pieces = rows * (slots.size // _PIECE + 1)
    return min(nl.ceil_div(pieces, _COPIERS), RESIDENT * context.gpu.multiprocessors)
