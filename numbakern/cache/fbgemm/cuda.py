"""FBGEMM's linearize, lookup and populate ops on the GPU."""

from typing import Any

from numbakern.cache import fbgemm
from numbakern.cache.fbgemm import Backing, Bags, Policy, Ways
from numbakern.cache.fbgemm.policies import admit, priority_of
from numbakern.cache.metadata import NONE, WAYS, Slots
from numbakern.cache.misses import Scratch, misses_in, record_miss
from numbakern.cache.populate.cuda import (
    POPULATE_BLOCKS_PER_SM,
    POPULATE_THREADS,
    make_populate,
    populate_grid,
)
from numbakern.cache.probe.cuda import make_line_search, reserve_misses
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8

_THREADS = 256
_LINEARIZE_BLOCKS_PER_SM, _PROBE_BLOCKS_PER_SM = 4, 3
_KEYS_PER_THREAD = 8
#: The tags in a 128-byte line.
_LINE_TAGS = WAYS // 2
_some_indices = nl.local_array(i64, _KEYS_PER_THREAD)
_starts, _first_keys = nl.shared_array(i64, _THREADS), nl.shared_array(i64, _THREADS)
_search_half = make_line_search(2, _THREADS)


@nl.device_function
def _in_shared_memory(bags: Bags) -> Bags:
    """The same request with one bag for each feature, in shared memory. A thread owns a feature."""
    feature = nl.thread_index()
    if feature < bags.features:
        _first_keys()[feature] = nl.read_integer(bags.first_keys, feature)
        _starts()[feature] = fbgemm.start_of(bags, feature)
    nl.sync_block()
    return Bags(
        first_keys=nl.Integers(nl.cast(_first_keys(), u8), i32(1), i32(1), 0),
        indices=bags.indices,
        offsets=nl.Integers(nl.cast(_starts(), u8), i32(1), i32(1), 0),
        first_bags=nl.Integers(nl.cast(0, u8), i32(0), i32(0), 0),
        positions=bags.positions,
        features=bags.features,
        batch=1,
        last_offset=bags.features,
        base=bags.base,
    )


@nl.device_function
def _write_keys(
    bags: Bags, first: i64, indices: Pointer[i64], sentinel: i64, keys: Pointer[i64]
) -> None:
    feature = fbgemm.feature_of(bags, first)
    is_one_feature = feature == fbgemm.feature_of(bags, first + (_KEYS_PER_THREAD - 1) * nl.WARP)
    first_key = nl.read_integer(bags.first_keys, feature)
    for i in nl.unroll(_KEYS_PER_THREAD):
        position = first + i * nl.WARP
        if i and not is_one_feature:
            first_key = nl.read_integer(bags.first_keys, fbgemm.feature_of(bags, position))
        if position < bags.positions:
            keys[position] = fbgemm.linear_key(first_key, indices[i], sentinel)


@jit.cuda_kernel(_THREADS, _LINEARIZE_BLOCKS_PER_SM)
def linearize_indices(bags: Bags, keys: Pointer[i64]) -> None:
    """keys[p] = its feature's first key + indices[p], or the sentinel.

    keys: [positions]. A warp owns a range of positions, and a lane every 32nd of them.
    """
    nl.wait_for_inputs()
    first, indices = (
        (nl.grid_thread() - nl.lane_index()) * _KEYS_PER_THREAD + nl.lane_index(),
        _some_indices(),
    )
    for i in nl.unroll(_KEYS_PER_THREAD):  # in flight during the bisection
        indices[i] = nl.read_integer(bags.indices, min(first + i * nl.WARP, bags.positions - 1))
    sentinel = nl.read_integer(bags.first_keys, bags.features)
    if bags.features <= _THREADS:  # each step of a bisection in global memory waits for L2
        _write_keys(_in_shared_memory(bags), first, indices, sentinel, keys)
    else:
        _write_keys(bags, first, indices, sentinel, keys)


@nl.device_function
def _way_of(ways: Ways, key: i64, set_index: i32) -> i32:
    """`set_index` is NONE for a lane with no key. A hit in a set's first line spares its second."""
    way = _search_half(ways.tags, i32(set_index * WAYS), key)
    goes_on = set_index != NONE and way == NONE
    if nl.ballot(goes_on):
        late = _search_half(
            ways.tags, i32(set_index * WAYS + _LINE_TAGS) if goes_on else i32(NONE), key
        )
        way = way if late == NONE else i32(_LINE_TAGS + late)
    return way


@jit.cuda_kernel(_THREADS, _PROBE_BLOCKS_PER_SM)
def look_up_keys(
    ways: Ways,
    keys: nl.Integers,
    positions: i64,
    limit: nl.Integers,
    invalid: i64,
    locations: Pointer[i32],
    stats: Pointer[i32],
) -> None:
    """Give each key's slot, or NONE.

    keys, locations: [positions], used up to `limit`. stats may be null. A thread owns a position.
    """
    nl.wait_for_inputs()
    position = nl.grid_thread()
    is_mine = position < min(nl.read_integer(limit, 0), positions)
    key = nl.read_integer(keys, position) if is_mine else invalid
    set_index = fbgemm.set_of(key, ways) if key != invalid and key >= 0 else i32(NONE)
    way = _way_of(ways, key, set_index)
    if nl.address_of(stats):
        nl.subgroup_add(stats + fbgemm.NOT_FOUND, set_index != NONE and way == NONE)
    if is_mine:
        locations[position] = NONE if way == NONE else set_index * WAYS + way


@jit.cuda_kernel(_THREADS, _PROBE_BLOCKS_PER_SM)
def probe_keys(
    ways: Ways, policy: Policy, backing: Backing, slots: Slots, keys: nl.Integers, scratch: Scratch
) -> None:
    """Stamp or count the keys, and list those that are missing.

    keys: [scratch.capacity]. A thread owns a position. Tags are only read.
    """
    nl.wait_for_inputs()
    misses, is_mine = misses_in(scratch), nl.grid_thread() < scratch.capacity
    key = fbgemm.checked_key(keys, nl.grid_thread(), policy) if is_mine else policy.sentinel
    set_index = i32(NONE) if key == policy.sentinel else fbgemm.set_of(key, ways)
    way, source, size = _way_of(ways, key, set_index), 0, 0
    if policy.is_lfu:
        nl.subgroup_add(policy.values + policy.sentinel, is_mine and set_index == NONE)
    if set_index != NONE:
        fbgemm.record_request(policy, key, set_index, way)
        if way == NONE:
            source, size = fbgemm.row_of(backing, slots, key)
    is_listed = size != 0 or (is_mine and policy.lists_all != 0)
    number = reserve_misses(misses, is_listed)
    if is_listed:
        record_miss(misses, number, NONE, key, set_index if size else NONE, source, size)


_populate = make_populate(admit, priority_of)


@jit.cuda_kernel(POPULATE_THREADS, POPULATE_BLOCKS_PER_SM)
def populate_cache(ways: Ways, policy: Policy, slots: Slots, scratch: Scratch) -> None:
    """Deduplicate, admit and fetch the listed misses, by FBGEMM's policy.

    Each phase shares out the misses among all threads.
    """
    nl.wait_for_inputs()
    _populate(scratch, slots, nl.cast(0, i64), i32(0), (ways, policy, slots, scratch))


def launch_linearize(context: Any, bags: Bags, keys: Any) -> None:
    context.launch(
        linearize_indices, nl.ceil_div(bags.positions, _THREADS * _KEYS_PER_THREAD), bags, keys
    )


def launch_fbgemm_lookup(
    context: Any, ways: Ways, keys: nl.Integers, positions: int, *others: Any
) -> None:
    context.launch(look_up_keys, nl.ceil_div(positions, _THREADS), ways, keys, positions, *others)


def launch_fbgemm_probe(context: Any, positions: int, *arguments: Any) -> None:
    context.launch(probe_keys, nl.ceil_div(positions, _THREADS), *arguments)


def launch_fbgemm_populate(
    context: Any, ways: Ways, policy: Policy, slots: Slots, scratch: Scratch
) -> None:
    blocks = populate_grid(context, scratch.capacity, slots)
    context.launch(populate_cache, blocks, ways, policy, slots, scratch)
