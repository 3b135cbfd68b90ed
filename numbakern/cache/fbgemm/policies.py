"""FBGEMM's choice of victims, way for way, on both devices."""

from collections.abc import Callable
from typing import Any

from numbakern.cache import fbgemm
from numbakern.cache.fbgemm import Policy, Ways
from numbakern.cache.metadata import AHEAD, NONE, WAYS, Slots
from numbakern.cache.misses import CONTROL_WORDS, MISS_COUNT, Misses, Scratch, misses_in
from numbakern.cache.populate import assign_slot, sort_chain
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64

#: FBGEMM ranks a set's ways by a bitonic network. It is not stable, so only the same network gives
#: up the same way among equals. In each stage, places whose numbers differ by a mask swap their
#: ways if the lower place has the higher cost.
_MASKS = (1, 3, 1, 7, 2, 1, 15, 4, 2, 1, 31, 8, 4, 2, 1)
_STAGES = len(_MASKS)
_AllWays = nl.Vec(i64, WAYS)
#: A ranking is packed into words, with `_PACKED` ways in each.
_WAY_BITS, _PACKED, _RANKING_WORDS = 5, 12, 3
_costs, _ways = nl.local_array(i64, WAYS), nl.local_array(i32, WAYS)
_ranking = nl.local_array(i64, _RANKING_WORDS)


def _make_vector_network(masks: tuple[int, ...]) -> Callable[..., Any]:
    """Make ``run(costs, ways)``, which gives the ways after these stages."""
    if not masks:
        return nl.device_function(lambda costs, ways: ways)
    later_stages = _make_vector_network(masks[1:])
    partners = nl.shuffler([place ^ masks[0] for place in range(WAYS)])
    lows = nl.shuffler([min(place, place ^ masks[0]) for place in range(WAYS)])
    highs = nl.shuffler([max(place, place ^ masks[0]) for place in range(WAYS)])

    @nl.device_function
    def run(costs: Any, ways: Any) -> Any:
        swaps = lows(costs) > highs(costs)
        return later_stages(
            nl.select(swaps, partners(costs), costs), nl.select(swaps, partners(ways), ways)
        )

    return run


_run_on_vectors = _make_vector_network(_MASKS)


def _rank_in_vectors(costs: Pointer[i64], order: Pointer[i32]) -> None:
    nl.store(
        order, nl.resize(i32, _run_on_vectors(nl.load(_AllWays, costs), nl.lane_indices(_AllWays)))
    )


def _rank_in_registers(costs: Pointer[i64], order: Pointer[i32]) -> None:
    for way in nl.unroll(WAYS):
        order[way] = way
    for stage in nl.unroll(_STAGES):
        for low in nl.unroll(WAYS):
            high = low ^ _MASKS[stage]
            if low < high:
                a, b, way_a, way_b = costs[low], costs[high], order[low], order[high]
                costs[low], costs[high] = min(a, b), max(a, b)
                order[low], order[high] = way_b if a > b else way_a, way_a if a > b else way_b


#: ``rank_ways(costs, order)`` writes the ways into `order`, cheapest first. It may reorder `costs`.
_rank_ways = nl.device_function(_rank_in_vectors, on_gpu=_rank_in_registers)


@jit.GridStrideKernel
def clear_misses(task: i64, scratch: Scratch) -> None:
    """Empty the list of misses. An item is one of its control words."""
    nl.wait_for_inputs()
    for word in nl.my_items(task, CONTROL_WORDS):
        misses_in(scratch).control[word] = 0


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
    _rank_ways(costs, order)
    ranking[0] = ranking[1] = ranking[2] = 0
    for place in nl.unroll(WAYS):
        ranking[place // _PACKED] |= i64(order[place]) << place % _PACKED * _WAY_BITS
    return ranking[0], ranking[1], ranking[2]


@nl.device_function
def priority_of(miss: i32, ways: Ways, policy: Policy, slots: Slots, scratch: Scratch) -> i64:
    """What `admit` will make a representative's priority."""
    return policy.values[misses_in(scratch).keys[miss]] if policy.is_lfu else 1


@nl.device_function
def _admit_to_set(ways: Ways, policy: Policy, slots: Slots, misses: Misses, head: i64) -> None:
    miss = i32(head) if policy.is_lfu else i32(NONE)
    while miss != NONE:
        misses.priorities[miss], miss = policy.values[misses.keys[miss]], misses.links[miss]
    first, miss, place = misses.sets[head] * WAYS, sort_chain(misses, head), i32(0)
    early, middle, late = _rank(ways, policy, first)
    while miss != NONE and place < WAYS:
        word = early if place < _PACKED else middle if place < 2 * _PACKED else late
        slot = first + (word >> place % _PACKED * _WAY_BITS & WAYS - 1)
        cost = _cost(ways, policy, slot)
        if cost > misses.priorities[miss] if policy.is_lfu else cost == policy.time_stamp:
            break
        if not policy.is_lfu:
            policy.values[slot] = policy.time_stamp
        ways.tags[slot] = misses.keys[miss]
        assign_slot(misses, slots, miss, slot)
        miss, place = misses.links[miss], i32(place + 1)


@nl.device_function
def admit(task: i64, ways: Ways, policy: Policy, slots: Slots, scratch: Scratch) -> None:
    """Assign slots to misses, and rewrite those slots' tags and stamps.

    An item is a miss. The thread with a chain's head owns that chain and its set's ways.
    """
    misses = misses_in(scratch)
    count = misses.control[MISS_COUNT]
    for number in nl.task_items(task, count):
        later = misses.sets[min(number + AHEAD, count - 1)] * WAYS
        for line in nl.unroll(WAYS // fbgemm.TAGS_PER_LINE):
            nl.prefetch(ways.tags + (later + fbgemm.TAGS_PER_LINE * line))
            if not policy.is_lfu:
                nl.prefetch(policy.values + (later + fbgemm.TAGS_PER_LINE * line))
        if misses.is_head[number]:
            _admit_to_set(ways, policy, slots, misses, number)


@jit.GridStrideKernel
def count_keys(task: i64, scratch: Scratch, stats: Pointer[i32]) -> None:
    """Add a call to `uvm_cache_stats`.

    stats: [STATS]. An item is a listed key. Every position must have been listed.
    """
    nl.wait_for_inputs()
    misses, calls, requested, distinct, missing, left_out = misses_in(scratch), 0, 0, 0, 0, 0
    for number in nl.my_items(task, misses.control[MISS_COUNT]):
        is_representative = misses.representatives[number] == number
        is_missing = is_representative and misses.sets[number] != NONE
        calls, requested, distinct = (
            calls + (number == 0),
            requested + 1,
            distinct + is_representative,
        )
        missing += is_missing
        left_out += is_missing and misses.slots[number] == NONE
    nl.subgroup_add(stats + fbgemm.CALLS, calls)
    nl.subgroup_add(stats + fbgemm.REQUESTED, requested)
    nl.subgroup_add(stats + fbgemm.DISTINCT, distinct)
    nl.subgroup_add(stats + fbgemm.DISTINCT_MISSING, missing)
    nl.subgroup_add(stats + fbgemm.LEFT_OUT, left_out)
