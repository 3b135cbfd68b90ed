"""Making keys and searching FBGEMM's state for them, on the CPU."""

from typing import Any, NamedTuple

from numbakern.cache.fbgemm_state import (
    NOT_FOUND,
    Backing,
    Bags,
    Policy,
    Ways,
    checked_key,
    feature_of,
    linear_key,
    note_request,
    row_of,
    set_of,
)
from numbakern.cache.misses import AHEAD, LISTED, NONE, WAYS, Scratch, Slots, enlist, misses_in
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, i32, i64

_Tags = nl.Vec(i64, WAYS)


class _Listed(NamedTuple):
    keys: Pointer[i64]
    sets: Pointer[i32]


_listed = nl.local_struct(_Listed, keys=nl.TASK_ITEMS, sets=nl.TASK_ITEMS)
_homes = nl.local_array(i32, nl.TASK_ITEMS)


@jit.CpuKernel
def make_keys(task: i64, bags: Bags, keys: Pointer[i64]) -> None:
    """keys: [positions]. A task owns a range of positions."""
    first, end = task * nl.TASK_ITEMS, min((task + 1) * nl.TASK_ITEMS, bags.positions)
    sentinel, feature = nl.read_integer(bags.first_keys, bags.features), feature_of(bags, first)
    if feature == feature_of(bags, end - 1):
        first_key = nl.read_integer(bags.first_keys, feature)
        for position in range(first, end):
            keys[position] = linear_key(
                first_key, nl.read_integer(bags.indices, position), sentinel
            )
        return
    for position in range(first, end):
        first_key = nl.read_integer(bags.first_keys, feature_of(bags, position))
        keys[position] = linear_key(first_key, nl.read_integer(bags.indices, position), sentinel)


@nl.device_function
def _way_of(ways: Ways, key: i64, home: i64, later_home: i64) -> i64:
    for line in nl.unroll(8 * WAYS // nl.CACHE_LINE):
        nl.prefetch(ways.tags + (later_home * WAYS + line * nl.CACHE_LINE // 8))
    nl.prefetch(ways.tags + (later_home * WAYS + WAYS - 1))  # NumPy aligns to 16 bytes only
    matches = nl.lanes_to_bits(nl.load(_Tags, ways.tags + home * WAYS) == key)
    return nl.trailing_zeros(matches) if matches else NONE


@jit.CpuKernel
def find_slots(
    task: i64,
    ways: Ways,
    keys: nl.Integers,
    positions: i64,
    limit: nl.Integers,
    invalid: i64,
    slots: Pointer[i32],
    stats: Pointer[i32],
) -> None:
    """keys, slots: [positions], used up to `limit`. stats may be null. A task owns a range."""
    first, homes, absent = task * nl.TASK_ITEMS, _homes(), 0
    count = min(max(min(nl.read_integer(limit, 0), positions), first) - first, nl.TASK_ITEMS)
    for i in range(count):
        homes[i] = set_of(nl.read_integer(keys, first + i), ways)
    for i in range(count):
        key, way = nl.read_integer(keys, first + i), NONE
        if key != invalid and key >= 0:
            way = _way_of(ways, key, homes[i], homes[min(i + AHEAD, count - 1)])
            absent += way == NONE
        slots[first + i] = NONE if way == NONE else homes[i] * WAYS + way
    if nl.address_of(stats):
        nl.atomic_add(stats + NOT_FOUND, absent)


@jit.CpuKernel
def find_misses(
    task: i64,
    ways: Ways,
    policy: Policy,
    backing: Backing,
    slots: Slots,
    keys: nl.Integers,
    scratch: Scratch,
) -> None:
    """keys: [scratch.capacity]. A task owns a range of positions. Tags are only read."""
    first, own, misses = task * nl.TASK_ITEMS, _listed(), misses_in(scratch)
    count, listed, sentinels = min(scratch.capacity - first, nl.TASK_ITEMS), 0, 0
    for i in range(count):
        own.keys[i] = checked_key(keys, first + i, policy)
        own.sets[i] = set_of(own.keys[i], ways)
    for i in range(count):
        key, home, later = own.keys[i], own.sets[i], min(i + AHEAD, count - 1)
        is_missing = False
        if key == policy.sentinel:
            sentinels += 1
        else:
            if policy.is_lfu:
                nl.prefetch(policy.values + own.keys[later])
            way = _way_of(ways, key, home, own.sets[later])
            note_request(policy, key, home, way)
            is_missing = way == NONE
        own.keys[listed], own.sets[listed] = key, home if is_missing else NONE
        listed += is_missing or policy.lists_all != 0
    if policy.is_lfu and sentinels:
        nl.atomic_add(policy.values + policy.sentinel, sentinels)
    start, by_key = nl.atomic_add(misses.tallies + LISTED, listed), backing.features_by_key
    for i in range(listed):
        nl.prefetch(by_key.data + (own.keys[min(i + AHEAD, listed - 1)] << 2 + by_key.wide))
        source, size = row_of(backing, slots, own.keys[i]) if own.sets[i] != NONE else (0, 0)
        enlist(misses, start + i, NONE, own.keys[i], own.sets[i] if size else NONE, source, size)


def linearize(context: CpuContext, bags: Bags, keys: Any) -> None:
    context.launch(
        make_keys, nl.ceil_div(bags.positions, nl.TASK_ITEMS), bags.positions, bags, keys
    )


def look_up(
    context: CpuContext, ways: Ways, keys: nl.Integers, positions: int, *others: Any
) -> None:
    context.launch(
        find_slots,
        nl.ceil_div(positions, nl.TASK_ITEMS),
        15 * positions,
        ways,
        keys,
        positions,
        *others,
    )


def list_misses(context: CpuContext, positions: int, *arguments: Any) -> None:
    context.launch(find_misses, nl.ceil_div(positions, nl.TASK_ITEMS), 25 * positions, *arguments)
