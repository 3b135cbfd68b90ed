"""FBGEMM's cache ops, with its names, arguments and state arrays."""

from __future__ import annotations

from numbakern.cache import fbgemm
from numbakern.cache.backends import BACKENDS
from numbakern.cache.fbgemm import Backing, Bags, Policy
from numbakern.cache.fbgemm.arguments import (
    INT64_RANGE,
    context_of_first_array,
    in_place,
    read_backing,
    read_stats,
    read_tags,
    read_vector,
    tags_in_place,
)
from numbakern.cache.fbgemm.policies import clear_misses, count_keys
from numbakern.cache.fbgemm.unique import launch_radix_sort
from numbakern.cache.fbgemm.unique_bitmap import launch_bitmap, suits_bitmap
from numbakern.cache.metadata import NONE_BYTE, WAYS
from numbakern.cache.misses import CONTROL_WORDS, Scratch, scratch_bytes, slots_for
from numbakern.cache.requests import batch_of
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import INT32, INT64, UINT8
from numbakern.runtime.host.buffer import Array
from numbakern.runtime.host.checks import check_flag, check_integer, check_ndim
from numbakern.runtime.host.context import MOST_ENTRIES, Context
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned

#: For each key.
_COUNT_NANOSECONDS = 2
_NO_LIMIT = nl.integers(MOST_ENTRIES)


@planned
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
    with context_of_first_array(
        indices=indices, offsets=offsets, cache_hash_size_cumsum=cache_hash_size_cumsum
    ) as context:
        cumsum = read_vector(context, "cache_hash_size_cumsum", cache_hash_size_cumsum, 2)
        indices = read_vector(context, "indices", indices)
        offsets = read_vector(context, "offsets", offsets, 1)
        features = cumsum.size - 1
        batch = batch_of(offsets.size, features) if B_offsets is None else 0
        if B_offsets is not None:
            B_offsets = read_vector(context, "B_offsets", B_offsets, cumsum.size, cumsum.size)
        inputs = cumsum, indices, offsets, B_offsets
        output = Output(context, out, indices.shape, INT64, INT64, inputs)
        bags = Bags(
            first_keys=nl.integers(cumsum),
            indices=nl.integers(indices),
            offsets=nl.integers(offsets),
            first_bags=nl.IN_ORDER if B_offsets is None else nl.integers(B_offsets),
            positions=indices.size,
            features=features,
            batch=batch,
            last_offset=offsets.size - 1,
            base=base,
        )
        BACKENDS[context].launch_linearize(context, bags, output.target)
        return output.deliver()


@planned
def get_unique_indices(
    linear_indices: Array, max_indices: int, compute_count: bool = False
) -> tuple[Array, Array, Array | None]:
    """``(unique, length, counts or None)``. The first ``length[0]`` of `unique` ascend.

    A key outside 0 to `max_indices` counts as `max_indices`.
    """
    largest = check_integer("max_indices", max_indices, 0, INT64_RANGE[1])
    compute_count = check_flag("compute_count", compute_count)
    with context_of_first_array(linear_indices=linear_indices) as context:
        keys = read_vector(context, "linear_indices", linear_indices)
        unique, length = context.empty(keys.shape, keys.dtype), context.empty((1,), INT32)
        counts = context.empty(keys.shape, INT32) if compute_count else None
        if keys.size:
            largest = min(largest, 2 ** (8 * keys.itemsize - 1) - 1)
            launch = (
                launch_bitmap if suits_bitmap(context, keys.size, largest) else launch_radix_sort
            )
            launch(context, keys, largest, unique, length, counts)
        else:
            context.fill_bytes(length, 0)
        return (
            context.result(unique),
            context.result(length),
            counts if counts is None else context.result(counts),
        )


@planned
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
    with context_of("lxu_cache_state", lxu_cache_state) as context:
        tags = read_tags(context, lxu_cache_state)
        keys = read_vector(context, "linear_cache_indices", linear_cache_indices)
        stats, limit = read_stats(context, gather_cache_stats, uvm_cache_stats), None
        if num_uniq_cache_indices is not None:
            if stats:
                raise ValueError(
                    "gather_cache_stats is set with num_uniq_cache_indices; expected one"
                )
            limit = read_vector(context, "num_uniq_cache_indices", num_uniq_cache_indices, 1, 1)
        out, name = lxu_cache_locations_output, "lxu_cache_locations_output"
        output = Output(context, out, keys.shape, INT32, INT32, (keys, tags, limit), name)
        if limit is not None and out is None:
            context.fill_bytes(output.target, NONE_BYTE)
        elif limit is not None:
            output.load()
        BACKENDS[context].launch_fbgemm_lookup(
            context,
            fbgemm.ways_of(tags),
            nl.integers(keys),
            keys.size,
            _NO_LIMIT if limit is None else nl.integers(limit),
            invalid,
            output.target,
            stats.target if stats else nl.ABSENT,
        )
        if stats:
            stats.deliver()
        return output.deliver()


@planned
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
    with context_of("lxu_cache_state", lxu_cache_state) as context:
        backing = read_backing(
            context, weights, "hash_size_cumsum", hash_size_cumsum, keys, *tables
        )
        tags = tags_in_place(context, lxu_cache_state)
        stamps = in_place(context, "lru_state", lru_state, tags.target.shape, INT64)
        stats = read_stats(context, gather_cache_stats, uvm_cache_stats)
        policy = Policy(stamps.target, keys, time_stamp, is_lfu=0, lists_all=int(bool(stats)))
        _populate(context, backing, policy, linear_cache_indices, tags, lxu_cache_weights, stats)
        stamps.deliver()


@planned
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
    with context_of("lxu_cache_state", lxu_cache_state) as context:
        backing = read_backing(context, weights, *cumsum, keys, *tables)
        tags = tags_in_place(context, lxu_cache_state)
        counts = in_place(context, "lfu_state", lfu_state, (keys + 1,), INT64)
        policy = Policy(counts.target, keys, time_stamp=0, is_lfu=1, lists_all=0)
        _populate(context, backing, policy, linear_cache_indices, tags, lxu_cache_weights, None)
        counts.deliver()


def _populate(
    context: Context,
    backing: Backing,
    policy: Policy,
    linear_cache_indices: Array,
    tags: Output,
    lxu_cache_weights: Array,
    stats: Output | None,
) -> None:
    keys = read_vector(context, "linear_cache_indices", linear_cache_indices)
    sets = tags.target.shape[0]
    cached = context.view("lxu_cache_weights", lxu_cache_weights)
    check_ndim("lxu_cache_weights", cached, 2)
    width = check_integer("the width of lxu_cache_weights", cached.shape[1], 0, MOST_ENTRIES)
    rows = in_place(context, "lxu_cache_weights", lxu_cache_weights, (sets * WAYS, width), UINT8)
    if not keys.size:
        return
    backend, ways = BACKENDS[context], fbgemm.ways_of(tags.target)
    slots = slots_for(rows.target, width, policy.sentinel)
    scratch = Scratch(context.scratch(scratch_bytes(keys.size))[0], keys.size)
    context.launch_items(clear_misses, CONTROL_WORDS, 0, scratch)
    backend.launch_fbgemm_probe(
        context, keys.size, ways, policy, backing, slots, nl.integers(keys), scratch
    )
    backend.launch_fbgemm_populate(context, ways, policy, slots, scratch)
    if stats:
        context.launch_items(count_keys, keys.size, _COUNT_NANOSECONDS, scratch, stats.target)
        stats.deliver()
    rows.deliver()  # first, so that an interrupt leaves no tag whose row never came
    tags.deliver()
