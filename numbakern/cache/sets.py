"""The cache's metadata, and how rows are admitted. Both devices reach the same state.

A *key* is a row's number when all cached tables are laid end to end. Each key belongs to one *set*
of 32 *ways*, where a 31-bit *tag* tells it from the others. A way has a tag and a *stamp*, the
number of the call that last used it. A *slot* is a way's number in the whole cache.

A call first stamps its hits. Its misses then all `claim` ways at once, without locks or sorting,
and lastly `settle` into what they won. In each set, the j-th smallest missing tag replaces the j-th
oldest way, and no way that this call has stamped is replaced.
"""

from typing import NamedTuple

from numbakern.runtime.language import (
    Pointer,
    atomic_or,
    atomic_unsigned_min,
    helper,
    i32,
    i64,
    local_array,
    u8,
    u32,
    u64,
)
from numbakern.runtime.unrolling import unroll

WAYS = 32
METADATA_BYTES = 8
#: Slots are int32.
MOST_SETS = 2**31 // WAYS - 1
#: Set in the tag of a way that holds a row. A claim lacks it, and so is below any such tag.
SETTLED = 0x80000000
#: An empty way's tag is all ones, which no key may have.
MOST_TAGS = SETTLED - 1
_OLDEST_AGE = 2**26 - 2

#: Places in `State.counters`. The first four are the statistics.
HITS, MISSES, ROWS_FETCHED, BAD_INPUTS, CLOCK = range(5)
#: The rest are one call's notes from kernel to kernel.
HAS_MISSES, FIRST_BAD_OFFSET, FIRST_BAD_INDEX, COUNTERS = range(5, 9)


class State(NamedTuple):
    tags: Pointer[u32]  # [sets, WAYS]
    stamps: Pointer[u32]  # [sets, WAYS]
    rows: Pointer[u8]  # [sets, WAYS, slot_bytes]
    counters: Pointer[i64]  # [COUNTERS]
    keys: i64
    sets: i64
    slot_bytes: i64


@helper
def _scramble(number: u32) -> u32:
    """MurmurHash3's 32-bit finalizer."""
    mixed = u32((number ^ number >> 16) * 0x85EBCA6B)
    mixed = u32((mixed ^ mixed >> 13) * 0xC2B2AE35)
    return u32(mixed ^ mixed >> 16)


@helper
def home_of(key: i64, sets: i64) -> tuple[i32, u32]:
    """The first slot of the key's set, and its tag.

    Keys with one tag fill every set once, from a start that the tag picks at random. So a tag and a
    set identify a key, and a cache as large as its tables has room for every row.
    """
    tag = u32(u64(key) // u64(sets))
    number = key - tag * sets + (_scramble(tag) * sets >> 32)
    return i32((number if number < sets else number - sets) * WAYS), tag


_ranks = local_array(i32, WAYS)


@helper
def claim(state: State, key: i64, now: u32) -> None:
    """Offer the key's tag to its set's ways, oldest first.

    A way keeps the smallest tag that it is offered and passes on the other, so in whatever order
    threads arrive, the ways end up with the distinct tags in ascending order.
    """
    first, tag = home_of(key, state.sets)
    ranks = _ranks()
    for way in unroll(WAYS):
        age = min(u32(now - state.stamps[first + way]), u32(_OLDEST_AGE))
        ranks[way] = age * WAYS + WAYS - 1 - way
    previous = i32(2**31 - 1)
    while True:
        rank = i32(0)
        for way in unroll(WAYS):
            rank = max(rank, ranks[way] if ranks[way] < previous else i32(0))
        if rank < WAYS:  # all that is left was used by this call
            return
        victim = state.tags + (first + WAYS - 1 - (rank & WAYS - 1))
        found = victim[0]  # it only ever falls, so a stale value costs an atomic at worst
        if found > tag:
            found = atomic_unsigned_min(victim, tag)
        if found == tag or found >= SETTLED:
            return
        tag, previous = max(tag, found), rank


@helper
def settle(state: State, key: i64, now: u32) -> tuple[i32, bool]:
    """The slot that the key won, or -1; and whether this caller is the one to fill it."""
    first, tag = home_of(key, state.sets)
    found = i32(-1)
    for way in unroll(WAYS):
        if u32(state.tags[first + way] & MOST_TAGS) == tag:
            found = i32(way)
    if found < 0:
        return found, False
    slot = i32(first + found)
    if state.tags[slot] >= SETTLED or atomic_or(state.tags + slot, SETTLED) >= SETTLED:
        return slot, False
    state.stamps[slot] = now
    return slot, True
