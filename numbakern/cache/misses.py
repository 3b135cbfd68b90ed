"""One call's misses: listing them, and grouping them by key and by set.

The kernel that searches the cache lists each miss under a *number*, in any order. Among the misses
of one key, one becomes the *leader*. Among the leaders of one set, one becomes the *chief*, and the
others are chained behind it. A policy then gives each set to its chief's thread, which orders the
chain, so the outcome has nothing to do with numbers or timing. Nothing is sorted as a whole.
"""

from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8, u64

WAYS = 32
#: Slots are int32.
MOST_SETS = 2**31 // WAYS - 1
#: No number, set, way or slot.
NONE = -1
#: How many items ahead the CPU prefetches, since every access is to a random place.
AHEAD = 12

#: A GPU fetches rows in this many ranges of keys, one after another.
BUCKETS = 1024
#: Places in `Misses.tallies`, after the buckets' sizes. The last two take two each.
LISTED, JOBS, IS_GROUPED, TICKETS, PROGRESS = (BUCKETS + at for at in (0, 1, 2, 4, 6))
TALLIES = BUCKETS + 8


class Scratch(NamedTuple):
    """The memory behind `Misses`. It has fewer fields for a launch to pack."""

    memory: Pointer[u8]
    capacity: i64


class Misses(NamedTuple):
    """Arrays with an entry for each number, but for the first two."""

    tallies: Pointer[i32]  # [TALLIES], zeroed before the search
    tables: Pointer[i32]  # [2, 2 * count] hash tables of numbers: by key, and by set
    keys: Pointer[i64]
    sets: Pointer[i64]  # NONE for a key that is listed only to be counted
    sources: Pointer[i64]  # the row's address in its table
    merits: Pointer[i64]  # a higher one is admitted first
    sizes: Pointer[i32]  # the row's bytes
    positions: Pointer[i32]
    leaders: Pointer[i32]
    links: Pointer[i32]  # the next leader in the chain
    slots: Pointer[i32]  # what a leader was granted
    ranks: Pointer[i32]  # on a GPU, its order in its bucket
    jobs: Pointer[i32]  # on a GPU, the leaders with slots, by bucket
    is_chief: Pointer[u8]


class Slots(NamedTuple):
    """Where fetched rows go."""

    rows: Pointer[u8]  # [sets, WAYS, size]
    size: i64
    #: ``key >> bucket_shift`` is below `BUCKETS`.
    bucket_shift: i32


def slots_for(rows: Any, size: int, keys: int) -> Slots:
    return Slots(rows, size, (keys // BUCKETS).bit_length())


def scratch_bytes(capacity: int) -> int:
    return 4 * TALLIES + capacity * (4 * 4 + 4 * 8 + 7 * 4 + 1)


@nl.device_function
def misses_in(scratch: Scratch) -> Misses:
    tallies, n = nl.cast(scratch.memory, i32), scratch.capacity
    wide = nl.cast(tallies + (TALLIES + 4 * n), i64)
    narrow = nl.cast(wide + 4 * n, i32)
    return Misses(
        tallies=tallies,
        tables=tallies + TALLIES,
        keys=wide,
        sets=wide + n,
        sources=wide + 2 * n,
        merits=wide + 3 * n,
        sizes=narrow,
        positions=narrow + n,
        leaders=narrow + 2 * n,
        links=narrow + 3 * n,
        slots=narrow + 4 * n,
        ranks=narrow + 5 * n,
        jobs=narrow + 6 * n,
        is_chief=nl.cast(narrow + 7 * n, u8),
    )


@nl.device_function
def enlist(
    misses: Misses, number: i64, position: i64, key: i64, home: i64, source: i64, size: i64
) -> None:
    """Each miss also empties its share of the hash tables, so a call that only hits clears none."""
    misses.positions[number], misses.keys[number], misses.sets[number] = position, key, home
    misses.sources[number], misses.sizes[number], misses.merits[number] = source, size, 1
    misses.links[number], misses.slots[number] = NONE, NONE
    for i in nl.unroll(4):
        misses.tables[4 * number + i] = NONE


@nl.device_function
def mix(key: i64) -> u64:
    """MurmurHash3's 64-bit finalizer."""
    mixed = (u64(key) ^ u64(key) >> u64(33)) * u64(0xFF51AFD7ED558CCD)
    mixed = (mixed ^ mixed >> u64(33)) * u64(0xC4CEB9FE1A85EC53)
    return mixed ^ mixed >> u64(33)


@nl.device_function
def _first_probe(value: i64, size: i64) -> i64:
    return i64((mix(value) >> u64(32)) * u64(size) >> u64(32))


@nl.device_function
def _first_with(table: Pointer[i32], size: i64, values: Pointer[i64], number: i64) -> i32:
    """The number that was first to enter ``values[number]`` in the table."""
    at = _first_probe(values[number], size)
    while True:
        holder = table[at]  # it is set only once, so a stale value costs an atomic at worst
        if holder == NONE:
            holder = nl.atomic_cas(table + at, NONE, number)
        if holder == NONE:
            return i32(number)
        if values[holder] == values[number]:
            return holder
        at = at + 1 if at + 1 < size else 0


@nl.device_function
def group(task: i64, scratch: Scratch, counts_repeats: i32) -> None:
    """An item is a miss. With `counts_repeats`, a leader's merit becomes its key's occurrences."""
    misses = misses_in(scratch)
    count = misses.tallies[LISTED]
    size = 2 * count
    by_key, by_set = misses.tables, misses.tables + size
    for number in nl.task_items(task, count):
        later = min(number + AHEAD, count - 1)
        nl.prefetch(by_key + _first_probe(misses.keys[later], size))
        nl.prefetch(by_set + _first_probe(misses.sets[later], size))
        leader, chief = _first_with(by_key, size, misses.keys, number), i32(NONE)
        if leader == number and misses.sets[number] != NONE:
            chief = _first_with(by_set, size, misses.sets, number)
            if chief != number:
                misses.links[number] = nl.atomic_exchange(misses.links + chief, number)
        elif leader != number and counts_repeats:
            nl.atomic_add(misses.merits + leader, 1)
        misses.leaders[number], misses.is_chief[number] = leader, chief == number


@nl.device_function
def _precedes(misses: Misses, a: i32, b: i32) -> bool:
    if misses.merits[a] != misses.merits[b]:
        return misses.merits[a] > misses.merits[b]
    return misses.keys[a] < misses.keys[b]


@nl.device_function
def sort_chain(misses: Misses, chief: i64) -> i32:
    """Chain a set's leaders by descending merit and then ascending key, and give the first.

    Only the first `WAYS` are sure to remain, which keeps the work linear in a long chain.
    """
    number, best, too_low = i32(chief), i32(NONE), i32(NONE)
    while number != NONE:
        following = misses.links[number]
        if too_low == NONE or _precedes(misses, number, too_low):
            before, after, depth = i32(NONE), best, i32(0)
            while after != NONE and depth < WAYS and _precedes(misses, after, number):
                before, after, depth = after, misses.links[after], i32(depth + 1)
            misses.links[number] = after
            if depth == WAYS:
                too_low = number
            elif before == NONE:
                best = number
            else:
                misses.links[before] = number
        number = following
    return best


def _grant(misses: Misses, slots: Slots, leader: i32, slot: i64) -> None:
    misses.slots[leader] = slot


def _grant_and_rank(misses: Misses, slots: Slots, leader: i32, slot: i64) -> None:
    bucket = misses.tallies + (misses.keys[leader] >> slots.bucket_shift)
    misses.slots[leader], misses.ranks[leader] = slot, nl.atomic_add(bucket, 1)


#: ``grant(misses, slots, leader, slot)`` has the leader's row fetched into the slot.
grant = nl.device_function(_grant, on_gpu=_grant_and_rank)


@nl.device_function
def redirect(misses: Misses, slots: Slots, number: i64, addresses: Pointer[i64]) -> None:
    """Tell the miss's position where its row will be, unless `addresses` is null."""
    if nl.address_of(addresses):
        leader = misses.leaders[number]
        slot = misses.slots[leader]
        address = (
            misses.sources[leader]
            if slot == NONE
            else nl.address_of(slots.rows + slot * slots.size)
        )
        addresses[misses.positions[number]] = address
