"""Populate: bring the rows that missed into the cache, in three phases.

- Deduplicate. One miss of each key becomes its *representative*. One representative in each set
  becomes the *head*, and the others are chained behind it.
- Admit. The head's thread sorts the chain, and a policy assigns slots. So the outcome has nothing
  to do with the misses' order or with timing, though nothing is sorted as a whole.
- Fetch. The admitted rows are copied into their slots.
"""

from numbakern.cache.metadata import AHEAD, NONE, WAYS, Slots, hash64
from numbakern.cache.misses import MISS_COUNT, Misses, Scratch, misses_in
from numbakern.cache.populate.crowding import join_chain
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u64


@nl.device_function
def _hash(value: i64, size: i64) -> i64:
    """Where linear probing starts, in a table of `size` entries."""
    return i64((hash64(value) >> u64(32)) * u64(size) >> u64(32))


@nl.device_function
def _insert(table: Pointer[i32], size: i64, values: Pointer[i64], number: i64) -> i32:
    """The number that was first to enter ``values[number]`` in the table."""
    at = _hash(values[number], size)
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
def deduplicate(task: i64, scratch: Scratch, counts_repeats: i32) -> None:
    """Give each key a representative, and chain each set's representatives behind a head.

    An item is a miss. With `counts_repeats`, a representative's priority becomes the number of
    times that its key occurs.
    """
    misses = misses_in(scratch)
    count = misses.control[MISS_COUNT]
    size = 2 * count
    by_key, by_set = misses.hash_tables, misses.hash_tables + size
    for number in nl.task_items(task, count):
        later = min(number + AHEAD, count - 1)
        nl.prefetch(by_key + _hash(misses.keys[later], size))
        nl.prefetch(by_set + _hash(misses.sets[later], size))
        representative, head = _insert(by_key, size, misses.keys, number), i32(NONE)
        if representative == number and misses.sets[number] != NONE:
            head = _insert(by_set, size, misses.sets, number)
            if head != number:
                join_chain(misses, head, number)
        elif representative != number and counts_repeats:
            nl.atomic_add(misses.priorities + representative, 1)
        misses.representatives[number], misses.is_head[number] = representative, head == number


@nl.device_function
def head_of(misses: Misses, number: i64) -> i32:
    """After `deduplicate`, the head of the miss's set, or NONE if the miss is in no chain."""
    if misses.representatives[number] != number or misses.sets[number] == NONE:
        return i32(NONE)
    size = 2 * misses.control[MISS_COUNT]
    return _insert(misses.hash_tables + size, size, misses.sets, number)


@nl.device_function
def _precedes(misses: Misses, a: i32, b: i32) -> bool:
    if misses.priorities[a] != misses.priorities[b]:
        return misses.priorities[a] > misses.priorities[b]
    return misses.keys[a] < misses.keys[b]


@nl.device_function
def sort_chain(misses: Misses, head: i64) -> i32:
    """Order a set's chain by descending priority and then ascending key, and give its first miss.

    Only the first `WAYS` are sure to remain, which keeps the work linear in a long chain.
    """
    number, best, too_low = i32(head), i32(NONE), i32(NONE)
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


def _assign(misses: Misses, slots: Slots, miss: i32, slot: i64) -> None:
    misses.slots[miss] = slot


def _assign_and_rank(misses: Misses, slots: Slots, miss: i32, slot: i64) -> None:
    bucket = misses.control + (misses.keys[miss] >> slots.bucket_shift)
    misses.slots[miss], misses.ranks[miss] = slot, nl.atomic_add(bucket, 1)


#: ``assign_slot(misses, slots, miss, slot)`` has a representative's row fetched into the slot.
assign_slot = nl.device_function(_assign, on_gpu=_assign_and_rank)


@nl.device_function
def redirect(misses: Misses, slots: Slots, number: i64, addresses: Pointer[i64]) -> None:
    """Tell the miss's position where its row will be, unless `addresses` is null."""
    if nl.address_of(addresses):
        representative = misses.representatives[number]
        slot = misses.slots[representative]
        address = (
            misses.sources[representative]
            if slot == NONE
            else nl.address_of(slots.rows + slot * slots.size)
        )
        addresses[misses.positions[number]] = address
