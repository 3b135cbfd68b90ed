"""FBGEMM's cache ops, with its names, arguments and state arrays."""

from __future__ import annotations

from numbakern.cache import fbgemm_policies, misses
from numbakern.cache.backends import BACKENDS
from numbakern.cache.distinct import find_distinct
from numbakern.cache.fbgemm_arguments import (
    INT64_RANGE,
    place_of_first_array,
    read_backing,
    read_stats,
    read_vector,
    read_ways,
    state,
    ways_to_change,
)
from numbakern.cache.fbgemm_state import Backing, Bags, Policy, ways_of
from numbakern.cache.misses import WAYS
from numbakern.cache.requests import batch_of
from numbakern.runtime.checks import check_flag, check_integer, check_ndim
from numbakern.runtime.dispatch import place_of
from numbakern.runtime.dtypes import INT32, INT64, UINT8
from numbakern.runtime.operands import ABSENT, IN_ORDER, integers
from numbakern.runtime.place import MOST_ENTRIES, Array, Output, Place

_NO_LIMIT = integers(MOST_ENTRIES)


def linearize_cache_indices(
    cache_hash_size_cumsum: Array,
    indices: Array,
    offsets: Array,
    B_offsets: Array | None = None,
    max_B: int = -1,
    indices_base_offset: int = 0,
    *,
    out: Array | None = None,
) -> Array:
    """Each index plus its feature's entry of the cumsum, as int64 keys.

    A negative index, or a feature whose entry is -1, gives the sentinel: the cumsum's last entry.
    Bags are feature-major, with as many for each feature unless `B_offsets` numbers their first.
    """
    base = check_integer("indices_base_offset", indices_base_offset, -(2**62), 2**62)
    check_integer("max_B", max_B, -1 if B_offsets is None else 0, INT64_RANGE[1])
    with place_of_first_array(
        indices=indices, offsets=offsets, cache_hash_size_cumsum=cache_hash_size_cumsum
    ) as place:
        cumsum = read_vector(place, "cache_hash_size_cumsum", cache_hash_size_cumsum, 2)
        indices = read_vector(place, "indices", indices)
        offsets = read_vector(place, "offsets", offsets, 1)
        features = cumsum.size - 1
        batch = batch_of(offsets.size, features) if B_offsets is None else 0
        if B_offsets is not None:
            B_offsets = read_vector(place, "B_offsets", B_offsets, cumsum.size, cumsum.size)
        inputs = cumsum, indices, offsets, B_offsets
        output = Output(place, out, indices.shape, INT64, INT64, inputs)
        bags = Bags(
            first_keys=integers(cumsum),
            indices=integers(indices),
            offsets=integers(offsets),
            first_bags=IN_ORDER if B_offsets is None else integers(B_offsets),
            positions=indices.size,
            features=features,
            batch=batch,
            last_offset=offsets.size - 1,
            base=base,
        )
        BACKENDS[place].linearize(place, bags, output.target)
        return output.deliver()


def get_unique_indices(
    linear_indices: Array, max_indices: int, compute_count: bool = False
) -> tuple[Array, Array, Array | None]:
    """``(unique, length, counts or None)``. The first ``length[0]`` of `unique` ascend.

    A key outside 0 to `max_indices` counts as `max_indices`.
    """
    largest = check_integer("max_indices", max_indices, 0, INT64_RANGE[1])
    compute_count = check_flag("compute_count", compute_count)
    with place_of_first_array(linear_indices=linear_indices) as place:
        keys = read_vector(place, "linear_indices", linear_indices)
        unique, length = place.empty(keys.shape, keys.dtype), place.empty((1,), INT32)
        counts = place.empty(keys.shape, INT32) if compute_count else None
        if keys.size:
            largest = min(largest, 2 ** (8 * keys.itemsize - 1) - 1)
            find_distinct(place, keys, largest, unique, length, counts)
        else:
            place.fill_bytes(length, 0)
        return (
            place.result(unique),
            place.result(length),
            counts if counts is None else place.result(counts),
        )


def lxu_cache_lookup(
    linear_cache_indices: Array,
    lxu_cache_state: Array,
    invalid_index: int = -1,
    gather_cache_stats: bool = False,
    uvm_cache_stats: Array | None = None,
    num_uniq_cache_indices: Array | None = None,
    lxu_cache_locations_output: Array | None = None,
) -> Array:
    """Each key's row of `lxu_cache_weights`, as int32: -1 for a miss or for `invalid_index`.

    `num_uniq_cache_indices`, of one entry, limits the work to that many leading keys.
    """
    invalid = check_integer("invalid_index", invalid_index, *INT64_RANGE)
    with place_of("lxu_cache_state", lxu_cache_state) as place:
        ways = read_ways(place, lxu_cache_state)
        keys = read_vector(place, "linear_cache_indices", linear_cache_indices)
        stats, limit = read_stats(place, gather_cache_stats, uvm_cache_stats), None
        if num_uniq_cache_indices is not None:
            if stats:
                raise ValueError(
                    "gather_cache_stats is set with num_uniq_cache_indices; expected one"
                )
            limit = read_vector(place, "num_uniq_cache_indices", num_uniq_cache_indices, 1, 1)
        out, name = lxu_cache_locations_output, "lxu_cache_locations_output"
        output = Output(place, out, keys.shape, INT32, INT32, (keys, ways.tags, limit), name)
        if limit is not None and out is None:
            place.fill_bytes(output.target, 0xFF)
        elif limit is not None:
            output.load()
        BACKENDS[place].look_up(
            place,
            ways,
            integers(keys),
            keys.size,
            _NO_LIMIT if limit is None else integers(limit),
            invalid,
            output.target,
            stats.target if stats else ABSENT,
        )
        if stats:
            stats.deliver()
        return output.deliver()


def lru_cache_populate_byte(
    weights: Array,
    hash_size_cumsum: Array,
    total_cache_hash_size: int,
    cache_index_table_map: Array,
    weights_offsets: Array,
    weights_tys: Array,
    D_offsets: Array,
    linear_cache_indices: Array,
    lxu_cache_state: Array,
    lxu_cache_weights: Array,
    time_stamp: int,
    lru_state: Array,
    row_alignment: int = 16,
    gather_cache_stats: bool = False,
    uvm_cache_stats: Array | None = None,
) -> None:
    """Stamp the cached keys, and fetch the others in place of their sets' oldest rows.

    A row with this `time_stamp` stays, so stamps start at 1 and rise.
    """
    keys = check_integer("total_cache_hash_size", total_cache_hash_size, 0, INT64_RANGE[1])
    time_stamp = check_integer("time_stamp", time_stamp, *INT64_RANGE)
    tables = cache_index_table_map, weights_offsets, weights_tys, D_offsets, row_alignment
    with place_of("lxu_cache_state", lxu_cache_state) as place:
        backing = read_backing(place, weights, "hash_size_cumsum", hash_size_cumsum, keys, *tables)
        tags = ways_to_change(place, lxu_cache_state)
        stamps = state(place, "lru_state", lru_state, tags.target.shape, INT64)
        stats = read_stats(place, gather_cache_stats, uvm_cache_stats)
        policy = Policy(stamps.target, keys, time_stamp, is_lfu=0, lists_all=int(bool(stats)))
        _populate(place, backing, policy, linear_cache_indices, tags, lxu_cache_weights, stats)
        stamps.deliver()


def lfu_cache_populate_byte(
    weights: Array,
    cache_hash_size_cumsum: Array,
    total_cache_hash_size: int,
    cache_index_table_map: Array,
    weights_offsets: Array,
    weights_tys: Array,
    D_offsets: Array,
    linear_cache_indices: Array,
    lxu_cache_state: Array,
    lxu_cache_weights: Array,
    lfu_state: Array,
    row_alignment: int = 16,
) -> None:
    """Count every key, and fetch the missing ones in place of rows that have no higher count."""
    keys = check_integer("total_cache_hash_size", total_cache_hash_size, 0, INT64_RANGE[1])
    tables = cache_index_table_map, weights_offsets, weights_tys, D_offsets, row_alignment
    cumsum = "cache_hash_size_cumsum", cache_hash_size_cumsum
    with place_of("lxu_cache_state", lxu_cache_state) as place:
        backing = read_backing(place, weights, *cumsum, keys, *tables)
        tags = ways_to_change(place, lxu_cache_state)
        counts = state(place, "lfu_state", lfu_state, (keys + 1,), INT64)
        policy = Policy(counts.target, keys, time_stamp=0, is_lfu=1, lists_all=0)
        _populate(place, backing, policy, linear_cache_indices, tags, lxu_cache_weights, None)
        counts.deliver()


def _populate(
    place: Place,
    backing: Backing,
    policy: Policy,
    linear_cache_indices: Array,
    tags: Output,
    lxu_cache_weights: Array,
    stats: Output | None,
) -> None:
    keys = read_vector(place, "linear_cache_indices", linear_cache_indices)
    sets = len(tags.target)
    cached = place.view("lxu_cache_weights", lxu_cache_weights)
    check_ndim("lxu_cache_weights", cached, 2)
    width = check_integer("the width of lxu_cache_weights", cached.shape[1], 0, MOST_ENTRIES)
    rows = state(place, "lxu_cache_weights", lxu_cache_weights, (sets * WAYS, width), UINT8)
    if not keys.size:
        return
    backend, ways = BACKENDS[place], ways_of(tags.target)
    slots = misses.slots_for(rows.target, width, policy.sentinel)
    scratch = misses.Scratch(place.scratch(misses.scratch_bytes(keys.size))[0], keys.size)
    fbgemm_policies.clear_tallies.over_items(place, misses.TALLIES, 0, scratch)
    backend.list_misses(place, keys.size, ways, policy, backing, slots, integers(keys), scratch)
    try:
        backend.settle_as_fbgemm(place, ways, policy, slots, scratch)
    except BaseException:  # there may be tags whose rows never came
        place.fill_bytes(tags.target, 0xFF)
        raise
    if stats:
        fbgemm_policies.count_keys.over_items(place, keys.size, 2, scratch, stats.target)
        stats.deliver()
    tags.deliver()
    rows.deliver()
