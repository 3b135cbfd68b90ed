"""Which misses an `EmbeddingCache` admits, and in whose place. Both devices reach the same state.

No way that this call has used is replaced. Under LRU, a set's j-th smallest missing key replaces
its j-th oldest way. Under LFU, the most used missing keys replace the least used ways, oldest
first, unless those were used more.
"""

from numbakern.cache.misses import (
    AHEAD,
    LISTED,
    NONE,
    WAYS,
    Misses,
    Scratch,
    grant,
    misses_in,
    sort_chain,
)
from numbakern.cache.sets import CLOCK, HISTORY, ROWS_FETCHED, State, home_of, is_lfu, scramble
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8, u32

#: LFU tells no larger counts apart.
MOST_USES = 255
#: A set halves its counts once this many rows have missed in it. Aging by misses costs nothing
#: while the cache is right, and is quickest just after popularity has changed.
HALF_LIFE = 128
#: Ages saturate here, so that a way's whole rank is an int32.
_OLDEST, _OLDEST_UNDER_LFU = 2**26 - 1, 2**18 - 1


@nl.device_function
def _uses(state: State, slot: i64) -> i32:
    return i32(min(state.uses[slot], u32(MOST_USES)))


@nl.device_function
def _victim(state: State, first: i64, now: u32) -> i64:
    """The slot to give up next in the set that starts at `first`, or NONE."""
    best = i32(0)
    if is_lfu(state):
        for way in nl.unroll(WAYS):
            age = i32(min(u32(now - state.stamps[first + way]), u32(_OLDEST_UNDER_LFU)))
            rank = i32(MOST_USES - _uses(state, first + way) << 23 | age << 5 | WAYS - 1 - way)
            best = max(best, rank if age else i32(0))
    else:
        for way in nl.unroll(WAYS):
            age = i32(min(u32(now - state.stamps[first + way]), u32(_OLDEST)))
            best = max(best, i32(age << 5 | WAYS - 1 - way))
    return first + WAYS - 1 - (best & WAYS - 1) if best >= WAYS else NONE


@nl.device_function
def _tag(state: State, misses: Misses, leader: i32) -> u32:
    return home_of(misses.keys[leader], state.sets)[1]


@nl.device_function
def _past_uses(state: State, home: i64, tag: u32) -> Pointer[u8]:
    return state.history + (home * HISTORY + (scramble(tag) & HISTORY - 1))


@nl.device_function
def _remember(state: State, home: i64, tag: u32, uses: i64) -> None:
    past = _past_uses(state, home, tag)
    past[0] = max(i64(past[0]), uses)


@nl.device_function
def _count_misses(state: State, misses: Misses, chief: i64) -> None:
    """Add each leader's history to its merit."""
    home, leader = misses.sets[chief], i32(chief)
    wear = i64(state.wear[home])
    while leader != NONE:
        past = _past_uses(state, home, _tag(state, misses, leader))[0]
        misses.merits[leader] = min(misses.merits[leader] + i64(past), MOST_USES)
        leader, wear = misses.links[leader], wear + 1
    state.wear[home] = min(wear, HALF_LIFE)


@nl.device_function
def _halve_counts(state: State, home: i64) -> None:
    state.wear[home] = 0
    for way in nl.span(0, WAYS, 1):
        state.uses[home * WAYS + way] = _uses(state, home * WAYS + way) >> 1
    for cell in nl.span(0, HISTORY, 1):
        state.history[home * HISTORY + cell] >>= 1


@nl.device_function
def _admit_to_set(state: State, misses: Misses, chief: i64, now: u32) -> i64:
    """Give the number of rows admitted."""
    home, admitted = misses.sets[chief], 0
    if is_lfu(state):
        _count_misses(state, misses, chief)
    leader = sort_chain(misses, chief)
    while leader != NONE:
        slot = _victim(state, home * WAYS, now)
        if slot == NONE:
            break
        if is_lfu(state):
            if _uses(state, slot) > misses.merits[leader]:
                break
            _remember(state, home, state.tags[slot], i64(_uses(state, slot)))
            state.uses[slot] = misses.merits[leader]
        state.tags[slot], state.stamps[slot] = _tag(state, misses, leader), now
        grant(misses, state.slots, leader, slot)
        leader, admitted = misses.links[leader], admitted + 1
    if is_lfu(state):
        for _ in nl.span(admitted, WAYS, 1):  # as far as the chain is sorted
            if leader == NONE:
                break
            _remember(state, home, _tag(state, misses, leader), misses.merits[leader])
            leader = misses.links[leader]
        if state.wear[home] == HALF_LIFE:
            _halve_counts(state, home)
    return admitted


@nl.device_function
def _prefetch_set(state: State, home: i64) -> None:
    for half in nl.unroll(2):
        slot = home * WAYS + half * WAYS // 2
        nl.prefetch(state.tags + slot)
        nl.prefetch(state.stamps + slot)
        if is_lfu(state):
            nl.prefetch(state.uses + slot)
            nl.prefetch(state.history + (home * HISTORY + half * HISTORY // 2))
            nl.prefetch(state.wear + home)


@nl.device_function
def admit(task: i64, state: State, scratch: Scratch) -> None:
    """An item is a miss. A chief's thread owns its set's metadata and its chain."""
    misses, admitted = misses_in(scratch), 0
    count = misses.tallies[LISTED]
    for number in nl.task_items(task, count):
        _prefetch_set(state, misses.sets[min(number + AHEAD, count - 1)])
        if misses.is_chief[number]:
            admitted += _admit_to_set(state, misses, number, u32(state.counters[CLOCK]))
    nl.subgroup_add(state.counters + ROWS_FETCHED, admitted)
