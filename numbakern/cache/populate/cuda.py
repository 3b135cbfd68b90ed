"""The populate step on the GPU.

The host never learns whether there are any misses. So the phases share one launch, which is all
that a call without misses pays for them.

Reading pinned rows is bound by address translation, so they are fetched in rough order of key.
"""

from collections.abc import Callable
from typing import Any

from numbakern.cache.metadata import NONE, WAYS, Slots, hash64, is_lfu
from numbakern.cache.misses import (
    BUCKETS,
    CROWDED_SETS,
    FETCH_COUNT,
    IS_DEDUPLICATED,
    MISS_COUNT,
    NEXT_PIECE,
    PROGRESS,
    Misses,
    Scratch,
    misses_in,
)
from numbakern.cache.populate import crowding, deduplicate, head_of, redirect
from numbakern.cache.populate.policies import admit, priority_of
from numbakern.cache.requests import LookupArgs
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8

#: A thread loads the sizes of four buckets at once.
POPULATE_THREADS = BUCKETS // 4
#: The blocks on a multiprocessor, and the threads of each that copy. With more of those, the reads
#: in flight would span most of the keys.
POPULATE_BLOCKS_PER_SM, _COPIERS = 2, POPULATE_THREADS // 2
_PIECE_SHIFT = 4
_PIECE = 1 << _PIECE_SHIFT
_DEDUPLICATE, _OFFER, _REJOIN, _ADMIT, _ORDER, _COPY, _PHASES = range(7)
#: Only a call with a crowded set has these.
_CROWDING_PHASES = _ADMIT - _OFFER
_bucket_starts = nl.shared_array(i32, BUCKETS)


@nl.device_function
def _order_fetches(task: i64, misses: Misses, slots: Slots, addresses: Pointer[i64]) -> None:
    """Counting sort of the admitted misses by bucket. It also points positions at their rows.

    addresses: [positions], or null. Every task adds up the buckets' sizes, and a thread then owns a
    miss at a time.
    """
    count = misses.control[MISS_COUNT]
    if task * POPULATE_THREADS >= count:
        return
    sizes = nl.load_4_words(misses.control + 4 * nl.thread_index())
    start, fetches = nl.block_prefix_count(
        sizes[0] + sizes[1] + sizes[2] + sizes[3], POPULATE_THREADS // nl.WARP
    )
    for i in nl.unroll(4):
        start = i32(start - sizes[3 - i])
        _bucket_starts()[4 * nl.thread_index() + 3 - i] = start
    if task == 0 and nl.thread_index() == 0:
        misses.control[FETCH_COUNT] = fetches
    nl.sync_block()
    for number in nl.task_items(task, count):
        if misses.slots[number] != NONE:
            start = _bucket_starts()[misses.keys[number] >> slots.bucket_shift]
            misses.fetch_order[start + misses.ranks[number]] = number
        redirect(misses, slots, number, addresses)


@nl.device_function
def _copy_piece(target: Pointer[u8], source: Pointer[u8], size: i32) -> None:
    if size >= _PIECE and (nl.address_of(target) | nl.address_of(source)) & _PIECE - 1 == 0:
        nl.store_4_words(target, nl.load_4_words(source))
    else:
        for at in nl.span(0, min(size, _PIECE), 1):
            target[at] = source[at]


@nl.device_function
def _copy_rows(task: i64, misses: Misses, slots: Slots) -> None:
    """Copy the admitted rows into their slots. A thread owns 16 bytes of a row at a time.

    Warps take their pieces from one counter. With fixed shares they would drift apart, and the
    reads in flight would lose their order.
    """
    if nl.thread_index() >= _COPIERS:
        return
    row_pieces = (slots.size + _PIECE - 1) >> _PIECE_SHIFT
    pieces = misses.control[FETCH_COUNT] * row_pieces
    first = task * _COPIERS + (nl.thread_index() & -nl.WARP)
    while first < pieces:
        if first + nl.lane_index() < pieces:
            fetch = (first + nl.lane_index()) // row_pieces
            number = misses.fetch_order[fetch]
            at = (first + nl.lane_index() - fetch * row_pieces) * _PIECE
            target = slots.rows + (misses.slots[number] * slots.size + at)
            _copy_piece(
                target, nl.cast(misses.sources[number] + at, u8), i32(misses.sizes[number] - at)
            )
        if nl.lane_index() == 0:
            first = nl.block_count() * _COPIERS + nl.atomic_add(
                nl.cast(misses.control + NEXT_PIECE, i64), nl.WARP
            )
        first = nl.shuffle(first, 0)


def populate_grid(context: Any, rows: int, slots: Slots) -> int:
    pieces = rows * (slots.size // _PIECE + 1)
    return min(nl.ceil_div(pieces, _COPIERS), POPULATE_BLOCKS_PER_SM * context.gpu.multiprocessors)


def make_populate(
    admit: Callable[..., None], priority_of: Callable[..., i64]
) -> Callable[..., None]:
    """Make a device function that runs all phases.

    `admit` takes a task and then `arguments`, and `priority_of` a miss and then those.
    """

    @nl.device_function
    def thin_chains(phase: i32, task: i64, misses: Misses, arguments: Any) -> None:
        for number in nl.task_items(task, misses.control[MISS_COUNT]):
            head = head_of(misses, number)
            if head != NONE and crowding.is_crowded(misses, head):
                key = misses.keys[number]
                own = crowding.sort_key(priority_of(i32(number), *arguments), key)
                if phase == _OFFER:  # FBGEMM's sets go by the hash's low bits
                    crowding.offer(misses, head, number, i64(hash64(key)) >> 32 & WAYS - 1, own)
                else:
                    crowding.rejoin(misses, head, number, own)

    @nl.device_function
    def populate(
        scratch: Scratch, slots: Slots, addresses: Pointer[i64], counts_repeats: i32, arguments: Any
    ) -> None:
        misses, phases = misses_in(scratch), _PHASES
        while misses.control[MISS_COUNT]:
            phase, task = nl.take_task(misses.control + PROGRESS, phases)
            if phase != _DEDUPLICATE and not misses.control[CROWDED_SETS]:
                phase, phases = i32(phase + _CROWDING_PHASES), _PHASES - _CROWDING_PHASES
            if phase == _DEDUPLICATE:
                if not misses.control[IS_DEDUPLICATED]:
                    deduplicate(task, scratch, counts_repeats)
            elif phase < _ADMIT:
                thin_chains(phase, task, misses, arguments)
            elif phase == _ADMIT:
                admit(task, *arguments)
            elif phase == _ORDER:
                _order_fetches(task, misses, slots, addresses)
            elif phase == _COPY:
                _copy_rows(task, misses, slots)
            else:
                return
            nl.finish_task(misses.control + PROGRESS)

    return populate


_populate = make_populate(admit, priority_of)


@jit.cuda_kernel(POPULATE_THREADS, POPULATE_BLOCKS_PER_SM)
def populate_cache(args: LookupArgs) -> None:
    """Deduplicate, admit and fetch the listed misses, and point their positions at their rows.

    request.addresses: [positions]. Each phase shares out the misses among all threads.
    """
    nl.wait_for_inputs()
    state, request, _, scratch, _ = args
    _populate(scratch, state.slots, request.addresses, i32(is_lfu(state)), (state, scratch))


def launch_populate(context: Any, args: LookupArgs) -> None:
    blocks = populate_grid(context, args.scratch.capacity, args.state.slots)
    context.launch(populate_cache, blocks, args)
