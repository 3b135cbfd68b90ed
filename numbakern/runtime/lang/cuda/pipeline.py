"""What lets some warps of a block fill shared memory while others use it.

They meet at *mbarriers*. One of these counts arrivals, and begins its next *phase* when all have
come. Turing has none, so a counter stands in.

| GPU | A warp's copy |
|---|---|
| Hopper and later | One bulk copy, whose bytes the mbarrier counts |
| Ampere and Ada | Asynchronous copies of 16 bytes, after which each lane arrives |
| Turing | Loads and stores |
"""

from collections.abc import Callable
from typing import Any

from numbakern.runtime.lang.core import (
    Pointer,
    address_of,
    cast,
    ceil_div,
    device_function,
    i32,
    i64,
    u32,
)
from numbakern.runtime.lang.cuda.collectives import lane_index
from numbakern.runtime.lang.cuda.ptx import (
    WARP,
    copy_async,
    instruction,
    is_ampere,
    is_hopper,
    shared_address,
    sync_warp,
    thread_index,
)
from numbakern.runtime.lang.loops import unroll

#: A phase's arrivals add up to this in Turing's counter, so that this bit is the phase's parity.
_PHASE = 1 << 16
_LANE_WORDS = 4


def _until(test: str) -> str:
    return "{.reg .pred done; .reg .b32 seen; AGAIN: " + test + "@!done bra AGAIN;}"


def _by_first_lane(text: str, *operands: Any) -> Any:
    """With a branch, the assembler would allow for a split warp in all the loop around it."""
    choose = "{.reg .pred first; .reg .b32 lane; .reg .b64 state;"
    choose += "and.b32 lane, $0, 31; setp.eq.u32 first, lane, 0;"
    return instruction(choose + text + "}", None, i32, *operands, ordered=True)


_init = instruction("mbarrier.init.shared.b64 [$0], $1;", None, i32, i32, ordered=True)
_show_to_bulk_copies = instruction("fence.proxy.async.shared::cta;", None, ordered=True)
_arrive = _by_first_lane("@first mbarrier.arrive.shared.b64 state, [$1];", i32)
_count_arrival = _by_first_lane(
    "membar.cta; ld.shared.u32 lane, [$1+4]; @first red.shared.add.u32 [$1], lane;", i32
)
_sleep_through, _spin_through, _count_through = (
    instruction(text, None, i32, i32, ordered=True)
    for text in (
        _until("mbarrier.try_wait.parity.shared.b64 done, [$0], $1;"),
        _until("mbarrier.test_wait.parity.shared.b64 done, [$0], $1;"),
        _until(
            "ld.volatile.shared.u32 seen, [$0]; bfe.u32 seen, seen, 16, 1;"
            "setp.ne.u32 done, seen, $1;"
        )
        + "membar.cta;",
    )
)
_bulk_copy = instruction(
    "{.reg .pred one; elect.sync _|one, -1;"
    "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    " [$0], [$1], $2, [$3], $4;}",
    None,
    *(i32, i64, i32, i32, i64),
    ordered=True,
)
_evict_first, _evict_normally = (
    instruction(f"createpolicy.fractional.L2::evict_{when}.b64 $0;", i64)
    for when in ("first", "normal")
)
_arrive_expecting = _by_first_lane(
    "@first mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2;", i32, i32
)
_arrive_after_copies = instruction(
    "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", None, i32, ordered=True
)


@device_function
def init_mbarrier(barrier: Pointer[i64], arrivals: i32) -> None:
    """By one thread, before the next function and a `sync_block`. `arrivals` is a power of two."""
    if is_ampere():
        _init(shared_address(barrier), arrivals)
    else:
        cast(barrier, i32)[0], cast(barrier, i32)[1] = 0, _PHASE // arrivals


@device_function
def show_mbarriers_to_copies() -> None:
    if is_hopper():
        _show_to_bulk_copies()


@device_function
def arrive_as_warp(barrier: Pointer[i64]) -> None:
    """One arrival, after all that the warp's lanes have read and written."""
    sync_warp()
    if is_ampere():
        _arrive(thread_index(), shared_address(barrier))
    else:
        _count_arrival(thread_index(), shared_address(barrier))


@device_function
def wait_for_phase(barrier: Pointer[i64], parity: i32) -> None:
    """Until the phase of that parity has ended. The first is even, and an odd one came before."""
    if is_hopper():
        _sleep_through(shared_address(barrier), parity)
    elif is_ampere():
        _spin_through(shared_address(barrier), parity)
    else:
        _count_through(shared_address(barrier), parity)


@device_function
def arrivals_of_copying_warp() -> i32:
    return i32(WARP if is_ampere() and not is_hopper() else 1)


def make_copy_as_warp(most_words: int, is_streamed: bool) -> Callable[..., None]:
    """Make ``copy(shared, source, words, barrier)``, which starts to copy from global memory.

    Both places and the size are multiples of 16 bytes. Streamed words leave the L2 cache first.
    """
    policy = _evict_first if is_streamed else _evict_normally
    # A lone warp takes far longer over a loop, or over addresses, than over its copies.
    turns = "".join(
        f"setp.gt.s32 p, $2, {first}; @p cp.async.cg.shared.global"
        f" [$0+{4 * first}], [$1+{4 * first}], 16;"
        for first in range(0, most_words, _LANE_WORDS * WARP)
    )
    copy_by_lanes = instruction("{.reg .pred p;" + turns + "}", None, i32, i64, i32, ordered=True)

    @device_function
    def copy(shared: Pointer[u32], source: Pointer[u32], words: i32, barrier: Pointer[i64]) -> None:
        own, target = i32(_LANE_WORDS * lane_index()), shared_address(shared)
        if is_hopper():
            _bulk_copy(target, address_of(source), 4 * words, shared_address(barrier), policy())
        elif is_ampere():
            copy_by_lanes(target + 4 * own, address_of(source) + 4 * own, words - own)
        else:
            for turn in unroll(ceil_div(most_words, _LANE_WORDS * WARP)):
                first = i32(own + turn * _LANE_WORDS * WARP)
                if first < words:
                    copy_async(shared + first, source + first)

    return copy


@device_function
def arrive_after_copies(barrier: Pointer[i64], words: i32) -> None:
    """The phase cannot end before the warp's copies have, which are of `words` in all."""
    if is_hopper():
        _arrive_expecting(thread_index(), shared_address(barrier), 4 * words)
    elif is_ampere():
        _arrive_after_copies(shared_address(barrier))
    else:
        arrive_as_warp(barrier)
