"""Making keys and searching FBGEMM's state for them, on the GPU."""

from typing import Any

from numbakern.cache.cuda_search import line_searcher, number_misses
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
    start_of,
)
from numbakern.cache.misses import NONE, WAYS, Scratch, Slots, enlist, misses_in
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8

_THREADS = 256
#: The keys that a thread makes.
_EACH = 8
_HALF = WAYS // 2
_some_indices = nl.local_array(i64, _EACH)
_starts, _first_keys = nl.shared_array(i64, _THREADS), nl.shared_array(i64, _THREADS)
_search_half = line_searcher(2, _THREADS)


@nl.device_function
def _staged(bags: Bags) -> Bags:
    """The same request with one bag for each feature, in shared memory. A thread owns a feature."""
    feature = nl.thread_index()
    if feature < bags.features:
        _first_keys()[feature] = nl.read_integer(bags.first_keys, feature)
        _starts()[feature] = start_of(bags, feature)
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
    feature = feature_of(bags, first)
    is_one_feature = feature == feature_of(bags, first + (_EACH - 1) * nl.WARP)
    first_key = nl.read_integer(bags.first_keys, feature)
    for i in nl.unroll(_EACH):
        position = first + i * nl.WARP
        if i and not is_one_feature:
            first_key = nl.read_integer(bags.first_keys, feature_of(bags, position))
        if position < bags.positions:
            keys[position] = linear_key(first_key, indices[i], sentinel)


@jit.cuda_kernel(_THREADS, 4)
def make_keys(bags: Bags, keys: Pointer[i64]) -> None:
    """keys: [positions]. A warp owns a range of positions, and a lane every 32nd of them."""
    nl.wait_for_inputs()
    first, indices = (nl.grid_thread() - nl.lane_index()) * _EACH + nl.lane_index(), _some_indices()
    for i in nl.unroll(_EACH):  # in flight during the bisection
        indices[i] = nl.read_integer(bags.indices, min(first + i * nl.WARP, bags.positions - 1))
    sentinel = nl.read_integer(bags.first_keys, bags.features)
    if bags.features <= _THREADS:  # each step of a bisection in global memory waits for L2
        _write_keys(_staged(bags), first, indices, sentinel, keys)
    else:
        _write_keys(bags, first, indices, sentinel, keys)


@nl.device_function
def _way_of(ways: Ways, key: i64, home: i32) -> i32:
    """`home` is NONE for a lane with no key. A hit in a set's first line spares its second."""
    way = _search_half(ways.tags, i32(home * WAYS), key)
    goes_on = home != NONE and way == NONE
    if nl.ballot(goes_on):
        late = _search_half(ways.tags, i32(home * WAYS + _HALF) if goes_on else i32(NONE), key)
        way = way if late == NONE else i32(_HALF + late)
    return way


@jit.cuda_kernel(_THREADS, 3)
def find_slots(
    ways: Ways,
    keys: nl.Integers,
    positions: i64,
    limit: nl.Integers,
    invalid: i64,
    slots: Pointer[i32],
    stats: Pointer[i32],
) -> None:
    """keys, slots: [positions], used up to `limit`. stats may be null. A thread owns a position."""
    nl.wait_for_inputs()
    position = nl.grid_thread()
    is_mine = position < min(nl.read_integer(limit, 0), positions)
    key = nl.read_integer(keys, position) if is_mine else invalid
    home = set_of(key, ways) if key != invalid and key >= 0 else i32(NONE)
    way = _way_of(ways, key, home)
    if nl.address_of(stats):
        nl.subgroup_add(stats + NOT_FOUND, home != NONE and way == NONE)
    if is_mine:
        slots[position] = NONE if way == NONE else home * WAYS + way


@jit.cuda_kernel(_THREADS, 3)
def find_misses(
    ways: Ways, policy: Policy, backing: Backing, slots: Slots, keys: nl.Integers, scratch: Scratch
) -> None:
    """keys: [scratch.capacity]. A thread owns a position. Tags are only read."""
    nl.wait_for_inputs()
    misses, is_mine = misses_in(scratch), nl.grid_thread() < scratch.capacity
    key = checked_key(keys, nl.grid_thread(), policy) if is_mine else policy.sentinel
    home = i32(NONE) if key == policy.sentinel else set_of(key, ways)
    way, source, size = _way_of(ways, key, home), 0, 0
    if policy.is_lfu:
        nl.subgroup_add(policy.values + policy.sentinel, is_mine and home == NONE)
    if home != NONE:
        note_request(policy, key, home, way)
        if way == NONE:
            source, size = row_of(backing, slots, key)
    is_listed = size != 0 or (is_mine and policy.lists_all != 0)
    number = number_misses(misses, is_listed)
    if is_listed:
        enlist(misses, number, NONE, key, home if size else NONE, source, size)


def linearize(context: Any, bags: Bags, keys: Any) -> None:
    context.launch(make_keys, nl.ceil_div(bags.positions, _THREADS * _EACH), bags, keys)


def look_up(context: Any, ways: Ways, keys: nl.Integers, positions: int, *others: Any) -> None:
    context.launch(find_slots, nl.ceil_div(positions, _THREADS), ways, keys, positions, *others)


def list_misses(context: Any, positions: int, *arguments: Any) -> None:
    context.launch(find_misses, nl.ceil_div(positions, _THREADS), *arguments)
