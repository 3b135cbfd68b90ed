"""Which misses an `EmbeddingCache` admits, and in whose place. Both devices reach the same state.

No way that this call has used is replaced. Under LRU, a set's j-th smallest missing key replaces
its j-th oldest way. Under LFU, the most used missing keys replace the least used ways, oldest
first, unless those were used more.
"""

from numbakern.cache import metadata
from numbakern.cache.metadata import AHEAD, HISTORY, NONE, WAYS, State, hash32, is_lfu, set_and_tag
from numbakern.cache.misses import MISS_COUNT, Misses, Scratch, misses_in
from numbakern.cache.populate import assign_slot, sort_chain
from numbakern.cache.populate.crowding import is_crowded
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8, u32

#: LFU tells no larger counts apart.
MOST_USES = 255
#: A set halves its counts once this many rows have missed in it. Aging by misses costs nothing
#: while the cache is right, and is quickest just after popularity has changed.
HALF_LIFE = 128
#: Ages saturate here, so that a way's whole rank is an int32.
_OLDEST, _OLDEST_UNDER_LFU = 2**26 - 1, 2**18 - 1
#: From the lowest bits up, a rank has the way, the age and, under LFU, how rarely it was used.
_AGE_SHIFT, _USES_SHIFT = 5, 23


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
            rarity = MOST_USES - _uses(state, first + way)
            rank = i32(rarity << _USES_SHIFT | age << _AGE_SHIFT | WAYS - 1 - way)
            best = max(best, rank if age else i32(0))
    else:
        for way in nl.unroll(WAYS):
            age = i32(min(u32(now - state.stamps[first + way]), u32(_OLDEST)))
            best = max(best, i32(age << _AGE_SHIFT | WAYS - 1 - way))
    return first + WAYS - 1 - (best & WAYS - 1) if best >= WAYS else NONE


@nl.device_function
def _tag(state: State, misses: Misses, miss: i32) -> u32:
    return set_and_tag(misses.keys[miss], state.sets)[1]


@nl.device_function
def _past_uses(state: State, set_index: i64, tag: u32) -> Pointer[u8]:
    return state.history + (set_index * HISTORY + (hash32(tag) & HISTORY - 1))


@nl.device_function
def _remember(state: State, set_index: i64, tag: u32, uses: i64) -> None:
    past = _past_uses(state, set_index, tag)
    past[0] = max(i64(past[0]), uses)


@nl.device_function
def _uses_of_miss(state: State, misses: Misses, miss: i32) -> i64:
    past = _past_uses(state, misses.sets[miss], _tag(state, misses, miss))[0]
    return min(misses.priorities[miss] + i64(past), MOST_USES)


@nl.device_function
def priority_of(miss: i32, state: State, scratch: Scratch) -> i64:
    """What `admit` will make a representative's priority."""
    return _uses_of_miss(state, misses_in(scratch), miss) if is_lfu(state) else 1


@nl.device_function
def _count_misses(state: State, misses: Misses, head: i64) -> None:
    """Add the history of each key in the chain to its priority, and age the set."""
    set_index, miss = misses.sets[head], i32(head)
    recent_misses = HALF_LIFE if is_crowded(misses, head) else i64(state.recent_misses[set_index])
    while miss != NONE:
        misses.priorities[miss] = _uses_of_miss(state, misses, miss)
        miss, recent_misses = misses.links[miss], recent_misses + 1
    state.recent_misses[set_index] = min(recent_misses, HALF_LIFE)


@nl.device_function
def _halve_counts(state: State, set_index: i64) -> None:
    state.recent_misses[set_index] = 0
    for way in nl.span(0, WAYS, 1):
        state.uses[set_index * WAYS + way] = _uses(state, set_index * WAYS + way) >> 1
    for cell in nl.span(0, HISTORY, 1):
        state.history[set_index * HISTORY + cell] >>= 1


@nl.device_function
def _admit_to_set(state: State, misses: Misses, head: i64, now: u32) -> i64:
    """Give the number of rows admitted."""
    set_index, admitted = misses.sets[head], 0
    if is_lfu(state):
        _count_misses(state, misses, head)
    miss = sort_chain(misses, head)
    while miss != NONE:
        slot = _victim(state, set_index * WAYS, now)
        if slot == NONE:
            break
        if is_lfu(state):
            if _uses(state, slot) > misses.priorities[miss]:
                break
            _remember(state, set_index, state.tags[slot], i64(_uses(state, slot)))
            state.uses[slot] = misses.priorities[miss]
        state.tags[slot], state.stamps[slot] = _tag(state, misses, miss), now
        assign_slot(misses, state.slots, miss, slot)
        miss, admitted = misses.links[miss], admitted + 1
    if is_lfu(state):
        for _ in nl.span(admitted, WAYS, 1):  # as far as the chain is sorted
            if miss == NONE:
                break
            _remember(state, set_index, _tag(state, misses, miss), misses.priorities[miss])
            miss = misses.links[miss]
        if state.recent_misses[set_index] == HALF_LIFE:
            _halve_counts(state, set_index)
    return admitted


@nl.device_function
def _prefetch_set(state: State, set_index: i64) -> None:
    for half in nl.unroll(2):
        slot = set_index * WAYS + half * WAYS // 2
        nl.prefetch(state.tags + slot)
        nl.prefetch(state.stamps + slot)
        if is_lfu(state):
            nl.prefetch(state.uses + slot)
            nl.prefetch(state.history + (set_index * HISTORY + half * HISTORY // 2))
            nl.prefetch(state.recent_misses + set_index)


@nl.device_function
def admit(task: i64, state: State, scratch: Scratch) -> None:
    """Assign slots to misses, and rewrite those slots' metadata.

    An item is a miss. The thread with a chain's head owns that chain and its set's metadata.
    """
    misses, admitted = misses_in(scratch), 0
    count = misses.control[MISS_COUNT]
    for number in nl.task_items(task, count):
        _prefetch_set(state, misses.sets[min(number + AHEAD, count - 1)])
        if misses.is_head[number]:
            admitted += _admit_to_set(state, misses, number, u32(state.counters[metadata.CLOCK]))
    nl.subgroup_add(state.counters + metadata.ROWS_FETCHED, admitted)
