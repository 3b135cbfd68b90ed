"""FBGEMM's cache ops: its state arrays as kernels see them, and what both devices do with them.

The ops have their own probe and policies, and share the rest of the populate step.

No value in them is trusted. A key outside the tables acts as the *sentinel*, which is their number
of rows, and a row that does not lie within `weights` or fit a slot is never admitted.
"""

from typing import Any, NamedTuple

from numbakern.cache.metadata import NONE, WAYS, Slots, hash64
from numbakern.cache.row_types import HEADER_BYTES
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u8, u32, u64

#: Places in `uvm_cache_stats`.
CALLS, REQUESTED, DISTINCT, DISTINCT_MISSING, LEFT_OUT, NOT_FOUND, STATS = range(7)
#: In `weights_tys`, the codes up to INT2 have 32, 16, 8, 4 and 2 bits.
_INT8, _INT2, _FP8 = 2, 4, 6
_WIDEST_BITS, _MOST_VALUES_PER_BYTE = 32, 4
#: Of int64 tags or stamps, in a cache line of the CPU.
TAGS_PER_LINE = nl.CACHE_LINE // 8


class Bags(NamedTuple):
    first_keys: nl.Integers  # [features + 1] `cache_hash_size_cumsum`
    indices: nl.Integers
    offsets: nl.Integers  # [last_offset + 1]
    first_bags: nl.Integers  # [features + 1] `B_offsets`, or null for `batch` bags each
    positions: i64
    features: i64
    batch: i64
    last_offset: i64
    base: i64


class Ways(NamedTuple):
    tags: Pointer[i64]  # [sets, WAYS] `lxu_cache_state`
    sets: i64
    #: 2**64 - 1 over `sets`, rounded down. A GPU has no instruction to divide.
    inverse: u64


class Backing(NamedTuple):
    """The tables behind the cache."""

    weights: Pointer[u8]
    size: i64
    first_keys: nl.Integers  # [features + 1]
    features_by_key: nl.Integers  # [sentinel]
    starts: nl.Integers  # [features] `weights_offsets`
    types: Pointer[u8]  # [features]
    columns: nl.Integers  # [features + 1] `D_offsets`
    features: i64
    alignment: i64


class Policy(NamedTuple):
    values: Pointer[i64]  # `lru_state` [sets, WAYS], or `lfu_state` [sentinel + 1]
    sentinel: i64
    time_stamp: i64
    is_lfu: i32
    #: Whether hits and sentinels are listed too, so that distinct keys can be counted.
    lists_all: i32


@nl.device_function
def start_of(bags: Bags, feature: i64) -> i64:
    """The offset of a feature's first bag."""
    bag = feature * bags.batch
    if nl.address_of(bags.first_bags.data):
        bag = min(max(nl.read_integer(bags.first_bags, feature), 0), bags.last_offset)
    return nl.read_integer(bags.offsets, bag)


@nl.device_function
def feature_of(bags: Bags, position: i64) -> i32:
    """FBGEMM's bisection. Even for offsets out of order, it never falls as `position` rises."""
    low, high = i32(0), i32(bags.features - 1)
    while low < high:
        middle = i32(u32(low + high) >> 1)
        if start_of(bags, middle + 1) <= position + bags.base:
            low = i32(middle + 1)
        else:
            high = middle
    return low


@nl.device_function
def linear_key(first_key: i64, index: i64, sentinel: i64) -> i64:
    return sentinel if first_key | index < 0 else first_key + index


def ways_of(tags: Any) -> Ways:
    sets = tags.size // WAYS
    return Ways(tags, sets, (2**64 - 1) // sets)


def _set_by_dividing(key: i64, ways: Ways) -> i32:
    return i32(hash64(key) % u64(ways.sets))


def _set_by_multiplying(key: i64, ways: Ways) -> i32:
    """The quotient is at most one too low."""
    mixed, sets = i64(hash64(key)), u32(ways.sets)
    left = u32(mixed - nl.high_product(mixed, ways.inverse) * sets)
    return i32(left - sets if left >= sets else left)


set_of = nl.device_function(_set_by_dividing, on_gpu=_set_by_multiplying)


@nl.device_function
def checked_key(keys: nl.Integers, position: i64, policy: Policy) -> i64:
    key = nl.read_integer(keys, position)
    return key if 0 <= key < policy.sentinel else policy.sentinel


@nl.device_function
def row_of(backing: Backing, slots: Slots, key: i64) -> tuple[i64, i64]:
    """The address and stride of a key's row, or zeros if the metadata gives none that fits."""
    feature = nl.read_integer(backing.features_by_key, key)
    if not 0 <= feature < backing.features:
        return 0, 0
    first_key = nl.read_integer(backing.first_keys, feature)
    start = nl.read_integer(backing.starts, feature)
    dim = nl.read_integer(backing.columns, feature + 1) - nl.read_integer(backing.columns, feature)
    code = i64(backing.types[feature])
    if not (0 <= first_key <= key and 0 <= start <= backing.size):
        return 0, 0
    if (code > _INT2 and code != _FP8) or not 0 < dim <= _MOST_VALUES_PER_BYTE * slots.size:
        return 0, 0
    size = (dim * (_WIDEST_BITS >> code) + 7 >> 3) + (HEADER_BYTES if code >= _INT8 else 0)
    size = dim if code == _FP8 else size
    stride = (size + backing.alignment - 1) // backing.alignment * backing.alignment
    if stride > slots.size or key - first_key >= (backing.size - start) // stride:
        return 0, 0
    return nl.address_of(backing.weights) + start + (key - first_key) * stride, stride


@nl.device_function
def record_request(policy: Policy, key: i64, set_index: i64, way: i64) -> None:
    """Count or stamp a key other than the sentinel. `way` is NONE for a miss."""
    if policy.is_lfu:
        nl.atomic_add(policy.values + key, 1)
    elif way != NONE:
        policy.values[set_index * WAYS + way] = policy.time_stamp
