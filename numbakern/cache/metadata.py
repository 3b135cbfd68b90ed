"""The metadata of an `EmbeddingCache`, which is set-associative.

A *key* is a row's number when all cached tables are laid end to end. Each key belongs to one *set*
of 32 *ways*, where a 32-bit *tag* tells it from the others. A way has a tag and a *stamp*, the
number of the call that last used it. A *slot* is a way's number in the whole cache.
"""

from typing import Any, NamedTuple, cast

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8, u32, u64

WAYS = 32
#: Slots are int32.
MOST_SETS = 2**31 // WAYS - 1
#: No miss, set, way or slot.
NONE = -1
#: Memory that is filled with this holds NONE, or the tags of empty ways.
NONE_BYTE = 0xFF
#: How many items ahead the CPU prefetches, since every access is to a random place.
AHEAD = 12
#: An empty way's tag is all ones, which no key may have.
MOST_TAGS = 2**32 - 1
#: The counts that LFU keeps in each set for rows outside the cache, which share them by hash.
HISTORY = 128
#: The bytes that a set takes in each array of `State` that a policy has.
SET_BYTES = {
    "lru": {"tags": 4 * WAYS, "stamps": 4 * WAYS},
    "lfu": {
        "tags": 4 * WAYS,
        "stamps": 4 * WAYS,
        "uses": 4 * WAYS,
        "history": HISTORY,
        "recent_misses": 4,
    },
}

#: Places in `State.counters`. The first four are the statistics.
HITS, MISSES, ROWS_FETCHED, BAD_INPUTS, CLOCK = range(5)
#: The rest tell of one call's bad input.
FIRST_BAD_OFFSET, FIRST_BAD_INDEX, HAS_BAD_OFFSET, COUNTERS = range(5, 9)
#: `FIRST_BAD_OFFSET` and `FIRST_BAD_INDEX` when there is none.
NOWHERE = 2**62


class Slots(NamedTuple):
    """Where fetched rows go."""

    rows: Pointer[u8]  # [sets, WAYS, size]
    size: i64
    #: ``key >> bucket_shift`` is below `BUCKETS`, in misses.py.
    bucket_shift: i32


class State(NamedTuple):
    slots: Slots
    sets: i64
    counters: Pointer[i64]  # [COUNTERS]
    tags: Pointer[u32]  # [sets, WAYS]
    stamps: Pointer[u32]  # [sets, WAYS]
    uses: Pointer[u32]  # [sets, WAYS] null for LRU, like the next two
    history: Pointer[u8]  # [sets, HISTORY]
    recent_misses: Pointer[i32]  # [sets] since the set's counts were last halved


@nl.device_function
def hash32(number: u32) -> u32:
    """MurmurHash3's 32-bit finalizer."""
    mixed = u32((number ^ number >> 16) * 0x85EBCA6B)
    mixed = u32((mixed ^ mixed >> 13) * 0xC2B2AE35)
    return u32(mixed ^ mixed >> 16)


@nl.device_function
def set_and_tag(key: i64, sets: i64) -> tuple[i32, u32]:
    """The key's set and tag.

    Keys with one tag fill every set once, from a start that the tag picks at random. So a tag and a
    set identify a key, and a cache as large as its tables has room for every row.
    """
    tag = u32(u64(key) // u64(sets))
    number = key - tag * sets + (hash32(tag) * sets >> 32)
    return i32(number if number < sets else number - sets), tag


def first_sets(tags: np.ndarray, sets: int) -> np.ndarray:
    """On the host, the start that `set_and_tag` picks for each tag."""
    mixed: Any = hash32(cast(Any, tags.astype(np.uint32)))
    return mixed.astype(np.int64) * sets >> 32


@nl.device_function
def is_lfu(state: State) -> bool:
    return nl.address_of(state.uses) != 0


@nl.device_function
def row_in_slot(state: State, slot: i64) -> Pointer[u8]:
    return state.slots.rows + slot * state.slots.size


@nl.device_function
def record_hit(state: State, slot: i64, now: u32) -> None:
    """Stamp the slot with the number of this call, and under LFU count the use."""
    if state.stamps[slot] != now:  # a GPU also writes faster to memory that it has just read
        state.stamps[slot] = now
    if is_lfu(state):
        nl.atomic_add(state.uses + slot, 1)


@nl.device_function
def hash64(key: i64) -> u64:
    """MurmurHash3's 64-bit finalizer."""
    mixed = (u64(key) ^ u64(key) >> u64(33)) * u64(0xFF51AFD7ED558CCD)
    mixed = (mixed ^ mixed >> u64(33)) * u64(0xC4CEB9FE1A85EC53)
    return mixed ^ mixed >> u64(33)
