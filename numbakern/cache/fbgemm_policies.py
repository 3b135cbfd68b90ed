"""FBGEMM's choice of victims, way for way, on both devices."""

from numbakern.cache.bitonic import rank_ways
from numbakern.cache.fbgemm_state import (
    CALLS,
    DISTINCT,
    DISTINCT_MISSING,
    LEFT_OUT,
    REQUESTED,
    Policy,
    Ways,
)
from numbakern.cache.misses import (
    AHEAD,
    LISTED,
    NONE,
    TALLIES,
    WAYS,
    Misses,
    Scratch,
    Slots,
    grant,
    misses_in,
    sort_chain,
)
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64

#: Ways in a word of a ranking, at five bits each.
_PACKED = 12
_costs, _ways, _ranking = (
    nl.local_array(i64, WAYS),
    nl.local_array(i32, WAYS),
    nl.local_array(i64, 3),
)


@jit.GridStrideKernel
def clear_tallies(task: i64, scratch: Scratch) -> None:
    """An item is a tally."""
    nl.wait_for_inputs()
    for tally in nl.my_items(task, TALLIES):
        misses_in(scratch).tallies[tally] = 0


@nl.device_function
def _cost(ways: Ways, policy: Policy, slot: i64) -> i64:
    if not policy.is_lfu:
        return policy.values[slot]
    key = ways.tags[slot]
    return policy.values[key] if 0 <= key < policy.sentinel else -1


@nl.device_function
def _rank(ways: Ways, policy: Policy, first: i64) -> tuple[i64, i64, i64]:
    """The set's ways, cheapest first. They are packed, since registers cannot be indexed."""
    costs, order, ranking = _costs(), _ways(), _ranking()
    for way in nl.unroll(WAYS):
        costs[way] = _cost(ways, policy, first + way)
    rank_ways(costs, order)
    ranking[0] = ranking[1] = ranking[2] = 0
    for place in nl.unroll(WAYS):
        ranking[place // _PACKED] |= i64(order[place]) << place % _PACKED * 5
    return ranking[0], ranking[1], ranking[2]


@nl.device_function
def _admit_to_set(ways: Ways, policy: Policy, slots: Slots, misses: Misses, chief: i64) -> None:
    leader = i32(chief) if policy.is_lfu else i32(NONE)
    while leader != NONE:
        misses.merits[leader], leader = policy.values[misses.keys[leader]], misses.links[leader]
    first, leader, place = misses.sets[chief] * WAYS, sort_chain(misses, chief), i32(0)
    early, middle, late = _rank(ways, policy, first)
    while leader != NONE and place < WAYS:
        word = early if place < _PACKED else middle if place < 2 * _PACKED else late
        slot = first + (word >> place % _PACKED * 5 & WAYS - 1)
        cost = _cost(ways, policy, slot)
        if cost > misses.merits[leader] if policy.is_lfu else cost == policy.time_stamp:
            break
        if not policy.is_lfu:
            policy.values[slot] = policy.time_stamp
        ways.tags[slot] = misses.keys[leader]
        grant(misses, slots, leader, slot)
        leader, place = misses.links[leader], i32(place + 1)


@nl.device_function
def admit(task: i64, ways: Ways, policy: Policy, slots: Slots, scratch: Scratch) -> None:
    """An item is a miss. A chief's thread owns its set's ways and its chain."""
    misses = misses_in(scratch)
    count = misses.tallies[LISTED]
    for number in nl.task_items(task, count):
        later = misses.sets[min(number + AHEAD, count - 1)] * WAYS
        for line in nl.unroll(WAYS // 8):
            nl.prefetch(ways.tags + (later + 8 * line))
            if not policy.is_lfu:
                nl.prefetch(policy.values + (later + 8 * line))
        if misses.is_chief[number]:
            _admit_to_set(ways, policy, slots, misses, number)


@jit.GridStrideKernel
def count_keys(task: i64, scratch: Scratch, stats: Pointer[i32]) -> None:
    """An item is a listed key. Every position must have been listed."""
    nl.wait_for_inputs()
    misses, calls, requested, distinct, missing, left_out = misses_in(scratch), 0, 0, 0, 0, 0
    for number in nl.my_items(task, misses.tallies[LISTED]):
        is_leader = misses.leaders[number] == number
        is_missing = is_leader and misses.sets[number] != NONE
        calls, requested, distinct = calls + (number == 0), requested + 1, distinct + is_leader
        missing += is_missing
        left_out += is_missing and misses.slots[number] == NONE
    nl.subgroup_add(stats + CALLS, calls)
    nl.subgroup_add(stats + REQUESTED, requested)
    nl.subgroup_add(stats + DISTINCT, distinct)
    nl.subgroup_add(stats + DISTINCT_MISSING, missing)
    nl.subgroup_add(stats + LEFT_OUT, left_out)
