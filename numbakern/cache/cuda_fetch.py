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
    Scratch,
    Slots,
    misses_in,
    redirect,
)
from numbakern.runtime.cuda.collectives import from_lane, lane_number, running_count
from numbakern.runtime.cuda.kernel import cuda_kernel
from numbakern.runtime.cuda.ptx import (
    WARP,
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
    address_of,
    atomic_add,
    cast,
    helper,
    i32,
    i64,
    u8,
)
from numbakern.runtime.unrolling import span, unroll

_THREADS = BUCKETS // 4
_PIECE = 16
_bucket_starts = shared_array(i32, BUCKETS)


@cuda_kernel(_THREADS)
def order_jobs(scratch: Scratch, slots: Slots, addresses: Pointer[i64]) -> None:
    """addresses: [positions], or null. Every block adds up the buckets' sizes, and a thread then
    owns a miss at a time.
    """
    wait_for_inputs()
    misses = misses_in(scratch)
    count = misses.tallies[LISTED]
    if grid_thread() - thread_number() >= count:
        return
    sizes = load_4_words(misses.tallies + 4 * thread_number())
    start, jobs = running_count(sizes[0] + sizes[1] + sizes[2] + sizes[3], _THREADS // WARP)
    for i in unroll(4):
        start = i32(start - sizes[3 - i])
        _bucket_starts()[4 * thread_number() + 3 - i] = start
    if grid_thread() == 0:
        misses.tallies[JOBS] = jobs
    sync_block()
    for number in range(grid_thread(), count, grid_size()):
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


@cuda_kernel(_THREADS)
def fetch_rows(scratch: Scratch, slots: Slots) -> None:
    """A thread owns 16 bytes of a row at a time.

    Warps take their pieces from one counter. With fixed shares they would drift apart, and the
    reads in flight would lose their order.
    """
    wait_for_inputs()
    misses, row_pieces = misses_in(scratch), (slots.size + _PIECE - 1) >> 4
    pieces = misses.tallies[JOBS] * row_pieces
    first = grid_thread() - lane_number()
    while first < pieces:
        if first + lane_number() < pieces:
            job = (first + lane_number()) // row_pieces
            number, at = misses.jobs[job], (first + lane_number() - job * row_pieces) * _PIECE
            target = slots.rows + (misses.slots[number] * slots.size + at)
            _copy_piece(
                target, cast(misses.sources[number] + at, u8), i32(misses.sizes[number] - at)
            )
        if lane_number() == 0:
            first = grid_size() + atomic_add(cast(misses.tallies + TICKETS, i64), WARP)
        first = from_lane(first, 0)


def most_misses(scratch: Scratch) -> int:
    """A bound on the number of listed misses, known without waiting.

    The kernels that deal with misses are always queued, and end at once when there are none.
    """
    return scratch.capacity


def fetch(place: Any, scratch: Scratch, count: int, slots: Slots, addresses: Any) -> None:
    order_jobs.launch(place, place.gpu.blocks_for(count, _THREADS), scratch, slots, addresses)
    pieces = count * -(-slots.size // _PIECE)
    # With more than a block for each processor, the reads in flight would span most of the keys.
    blocks = min(-(-pieces // _THREADS), place.gpu.multiprocessors)
    fetch_rows.launch(place, blocks, scratch, slots)
