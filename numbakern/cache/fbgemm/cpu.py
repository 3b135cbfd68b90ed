"""FBGEMM's linearize, lookup and populate ops on the CPU."""

from typing import Any, NamedTuple

from numbakern.cache import fbgemm
from numbakern.cache.fbgemm import Backing, Bags, Policy, Ways
from numbakern.cache.fbgemm.policies import admit
from numbakern.cache.metadata import AHEAD, NONE, WAYS, Slots
from numbakern.cache.misses import MISS_COUNT, Scratch, misses_in, record_miss
from numbakern.cache.populate.cpu import launch_phases
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, i32, i64

#: For each key, and for each miss.
_LOOKUP_NANOSECONDS, _PROBE_NANOSECONDS, _ADMIT_NANOSECONDS = 15, 25, 150
_admit = jit.CpuKernel(admit)
_Tags = nl.Vec(i64, WAYS)


class _Listed(NamedTuple):
    keys: Pointer[i64]
    sets: Pointer[i32]


_listed = nl.local_struct(_Listed, keys=nl.TASK_ITEMS, sets=nl.TASK_ITEMS)
_set_indices = nl.local_array(i32, nl.TASK_ITEMS)


@jit.CpuKernel
def linearize_indices(task: i64, bags: Bags, keys: Pointer[i64]) -> None:
    """keys[p] = its feature's first key + indices[p], or the sentinel.

    keys: [positions]. A task owns a range of positions.
    """
    first, end = task * nl.TASK_ITEMS, min((task + 1) * nl.TASK_ITEMS, bags.positions)
    sentinel, feature = (
        nl.read_integer(bags.first_keys, bags.features),
        fbgemm.feature_of(bags, first),
    )
    if feature == fbgemm.feature_of(bags, end - 1):
        first_key = nl.read_integer(bags.first_keys, feature)
        for position in range(first, end):
            keys[position] = fbgemm.linear_key(
                first_key, nl.read_integer(bags.indices, position), sentinel
            )
        return
    for position in range(first, end):
        first_key = nl.read_integer(bags.first_keys, fbgemm.feature_of(bags, position))
        keys[position] = fbgemm.linear_key(
            first_key, nl.read_integer(bags.indices, position), sentinel
        )


@nl.device_function
def _way_of(ways: Ways, key: i64, set_index: i64, later_set: i64) -> i64:
    for line in nl.unroll(WAYS // fbgemm.TAGS_PER_LINE):
        nl.prefetch(ways.tags + (later_set * WAYS + line * fbgemm.TAGS_PER_LINE))
    nl.prefetch(ways.tags + (later_set * WAYS + WAYS - 1))  # NumPy aligns to 16 bytes only
    matches = nl.lanes_to_bits(nl.load(_Tags, ways.tags + set_index * WAYS) == key)
    return nl.trailing_zeros(matches) if matches else NONE


@jit.CpuKernel
def look_up_keys(
    task: i64,
    ways: Ways,
    keys: nl.Integers,
    positions: i64,
    limit: nl.Integers,
    invalid: i64,
    locations: Pointer[i32],
    stats: Pointer[i32],
) -> None:
    """Give each key's slot, or NONE.

    keys, locations: [positions], used up to `limit`. stats may be null. A task owns a range of
    positions.
    """
    first, set_indices, absent = task * nl.TASK_ITEMS, _set_indices(), 0
    count = min(max(min(nl.read_integer(limit, 0), positions), first) - first, nl.TASK_ITEMS)
    for i in range(count):
        set_indices[i] = fbgemm.set_of(nl.read_integer(keys, first + i), ways)
    for i in range(count):
        key, way = nl.read_integer(keys, first + i), NONE
        if key != invalid and key >= 0:
            way = _way_of(ways, key, set_indices[i], set_indices[min(i + AHEAD, count - 1)])
            absent += way == NONE
        locations[first + i] = NONE if way == NONE else set_indices[i] * WAYS + way
    if nl.address_of(stats):
        nl.atomic_add(stats + fbgemm.NOT_FOUND, absent)


@jit.CpuKernel
def probe_keys(
    task: i64,
    ways: Ways,
    policy: Policy,
    backing: Backing,
    slots: Slots,
    keys: nl.Integers,
    scratch: Scratch,
) -> None:
    """Stamp or count the keys, and list those that are missing.

    keys: [scratch.capacity]. A task owns a range of positions. Tags are only read.
    """
    first, own, misses = task * nl.TASK_ITEMS, _listed(), misses_in(scratch)
    count, listed, sentinels = min(scratch.capacity - first, nl.TASK_ITEMS), 0, 0
    for i in range(count):
        own.keys[i] = fbgemm.checked_key(keys, first + i, policy)
        own.sets[i] = fbgemm.set_of(own.keys[i], ways)
    for i in range(count):
        key, set_index, later = own.keys[i], own.sets[i], min(i + AHEAD, count - 1)
        is_missing = False
        if key == policy.sentinel:
            sentinels += 1
        else:
            if policy.is_lfu:
                nl.prefetch(policy.values + own.keys[later])
            way = _way_of(ways, key, set_index, own.sets[later])
            fbgemm.record_request(policy, key, set_index, way)
            is_missing = way == NONE
        own.keys[listed], own.sets[listed] = key, set_index if is_missing else NONE
        listed += is_missing or policy.lists_all != 0
    if policy.is_lfu and sentinels:
        nl.atomic_add(policy.values + policy.sentinel, sentinels)
    start, by_key = nl.atomic_add(misses.control + MISS_COUNT, listed), backing.features_by_key
    for i in range(listed):
        nl.prefetch(by_key.data + (own.keys[min(i + AHEAD, listed - 1)] << 2 + by_key.wide))
        source, size = fbgemm.row_of(backing, slots, own.keys[i]) if own.sets[i] != NONE else (0, 0)
        record_miss(
            misses, start + i, NONE, own.keys[i], own.sets[i] if size else NONE, source, size
        )


def launch_linearize(context: CpuContext, bags: Bags, keys: Any) -> None:
    tasks = nl.ceil_div(bags.positions, nl.TASK_ITEMS)
    context.launch(linearize_indices, tasks, bags.positions, bags, keys)


def launch_fbgemm_lookup(
    context: CpuContext, ways: Ways, keys: nl.Integers, positions: int, *others: Any
) -> None:
    tasks, nanoseconds = nl.ceil_div(positions, nl.TASK_ITEMS), _LOOKUP_NANOSECONDS * positions
    context.launch(look_up_keys, tasks, nanoseconds, ways, keys, positions, *others)


def launch_fbgemm_probe(context: CpuContext, positions: int, *arguments: Any) -> None:
    tasks = nl.ceil_div(positions, nl.TASK_ITEMS)
    context.launch(probe_keys, tasks, _PROBE_NANOSECONDS * positions, *arguments)


def launch_fbgemm_populate(
    context: CpuContext, ways: Ways, policy: Policy, slots: Slots, scratch: Scratch
) -> None:
    admission = _admit, _ADMIT_NANOSECONDS, ways, policy, slots, scratch
    launch_phases(context, scratch, slots, nl.ABSENT, False, admission)
