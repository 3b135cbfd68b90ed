"""The list of one call's misses, which the probe step writes and the populate step reads.

A miss's *number* is its place in the list, whose order is arbitrary.
"""

from typing import Any, NamedTuple

from numbakern.cache.metadata import NONE, Slots
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32
from numbakern.runtime.lang import Pointer, i32, i64, u8

#: A GPU fetches rows in this many ranges of keys, one after another.
BUCKETS = 1024
#: Places in `Misses.control`, after the buckets' sizes.
MISS_COUNT, FETCH_COUNT, IS_DEDUPLICATED, PEEK_AGAIN = range(BUCKETS, BUCKETS + 4)
#: On a GPU, the sets with very many misses, and the pieces of very long bags.
CROWDED_SETS, BAG_PIECES = range(BUCKETS + 4, BUCKETS + 6)
#: These take two words each.
NEXT_PIECE, PROGRESS, POOL_PROGRESS, CONTROL_WORDS = range(BUCKETS + 6, BUCKETS + 14, 2)
#: For each miss: its entries in the two half-full hash tables, and in arrays of each width.
_HASH_ENTRIES, _INT64_ARRAYS, _INT32_ARRAYS = 4, 4, 8
_BYTES_PER_MISS = 4 * _HASH_ENTRIES + 8 * _INT64_ARRAYS + 4 * _INT32_ARRAYS + 1


class Scratch(NamedTuple):
    """The memory behind `Misses`. It has fewer fields for a launch to pack."""

    memory: Pointer[u8]
    capacity: i64


class Misses(NamedTuple):
    """Arrays with an entry for each miss, but for the first two."""

    control: Pointer[i32]  # [CONTROL_WORDS], zeroed before the probe
    hash_tables: Pointer[i32]  # [2, 2 * count] of miss numbers: by key, and by set
    keys: Pointer[i64]
    sets: Pointer[i64]  # NONE for a key that is listed only to be counted
    sources: Pointer[i64]  # the row's address in its table
    priorities: Pointer[i64]  # a higher one is admitted first
    sizes: Pointer[i32]  # the row's bytes
    positions: Pointer[i32]
    representatives: Pointer[i32]  # the miss that stands for all with its key
    links: Pointer[i32]  # the next representative in its set's chain
    slots: Pointer[i32]  # the slot that a representative was assigned, or NONE
    ranks: Pointer[i32]  # on a GPU, the length of a head's chain; later its order in its bucket
    fetch_order: Pointer[i32]  # on a GPU, the misses with slots, by bucket
    crowds: Pointer[i32]  # on a GPU, a crowded head's number among those
    is_head: Pointer[u8]  # whether its set's chain starts with it


def slots_for(rows: Any, size: int, keys: int) -> Slots:
    return Slots(rows, size, (keys // BUCKETS).bit_length())


def control_address(scratch: Any, word: int) -> int:
    """On the host. `CONTROL_WORDS` gives what follows them."""
    return scratch.memory + INT32.itemsize * word


def scratch_bytes(capacity: int) -> int:
    return INT32.itemsize * CONTROL_WORDS + capacity * _BYTES_PER_MISS


@nl.device_function
def misses_in(scratch: Scratch) -> Misses:
    control, n = nl.cast(scratch.memory, i32), scratch.capacity
    wide = nl.cast(control + (CONTROL_WORDS + _HASH_ENTRIES * n), i64)
    narrow = nl.cast(wide + _INT64_ARRAYS * n, i32)
    return Misses(
        control=control,
        hash_tables=control + CONTROL_WORDS,
        keys=wide,
        sets=wide + n,
        sources=wide + 2 * n,
        priorities=wide + 3 * n,
        sizes=narrow,
        positions=narrow + n,
        representatives=narrow + 2 * n,
        links=narrow + 3 * n,
        slots=narrow + 4 * n,
        ranks=narrow + 5 * n,
        fetch_order=narrow + 6 * n,
        crowds=narrow + 7 * n,
        is_head=nl.cast(narrow + _INT32_ARRAYS * n, u8),
    )


@nl.device_function
def record_miss(
    misses: Misses, number: i64, position: i64, key: i64, set_index: i64, source: i64, size: i64
) -> None:
    """Fill in miss `number`.

    Each miss also empties its share of the hash tables, so a call that only hits clears none.
    """
    misses.positions[number], misses.keys[number], misses.sets[number] = position, key, set_index
    misses.sources[number], misses.sizes[number], misses.priorities[number] = source, size, 1
    misses.links[number], misses.slots[number], misses.ranks[number] = NONE, NONE, 0
    for i in nl.unroll(_HASH_ENTRIES):
        misses.hash_tables[_HASH_ENTRIES * number + i] = NONE
