"""Online softmax on the GPU. Warps send each split's sum and maximum to the blocks that go on.

Summing weights is most of the sampler's arithmetic, so a quick sum leaves out special values. It
comes out NaN or infinite whenever they would have mattered, and only then is it taken with care.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32
from numbakern.sampling.ordering import from_ordinal, to_ordinal
from numbakern.sampling.reduce import BROADCAST, BUCKET_MAXIMA, FUSED_LIMIT, SKIPPING, SUMS
from numbakern.sampling.rows import BUCKETS, MAX_SPLITS, Row, tiles_of
from numbakern.sampling.rows.cuda import (
    HELD_SPLITS,
    QUAD,
    QUADS,
    Work,
    group_max,
    held_quads,
    held_values,
    lane_max_in,
    largest_quad,
    leader,
    leads,
    make_tile_reader,
    my_share,
    quad_maxima,
    shared_maxima,
)
from numbakern.sampling.weighting import LOGITS, Weighting, probability_factor

#: A sum and a maximum for each split, twice: one copy is read while the other is received.
_pairs = nl.shared_array(f32, 2 * 2 * MAX_SPLITS)
held_splits = nl.local_array(f32, HELD_SPLITS)


def _make_add(term: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``add(values, x, y, z)``, which sums ``term(total, value, x, y, z)``."""

    @nl.device_function
    def add(values: Pointer[f32], x: f32, y: f32, z: f32) -> f32:
        a = b = c = d = f32(-0.0)  # four chains, since each step takes several cycles
        for quad in nl.unroll(QUADS):
            four = values + quad * QUAD
            a, b = term(a, four[0], x, y, z), term(b, four[1], x, y, z)
            c, d = term(c, four[2], x, y, z), term(d, four[3], x, y, z)
        return (a + b) + (c + d)

    return add


@nl.device_function
def _plus_one(total: f32, value: f32, lowest: f32, y: f32, z: f32) -> f32:
    return total + nl.one_if_at_least(value, lowest)


_count = _make_add(_plus_one)


@nl.device_function
def count_from(values: Pointer[f32], lowest: f32) -> f32:
    return _count(values, lowest, f32(0), f32(0))


@functools.cache
def make_sum_weights(weighting: Weighting, is_cut: bool = False) -> Callable[..., Any]:
    """Make ``sum_weights(values, maximum, scale, lowest)``. `lowest` counts only if `is_cut`."""
    nothing, weight, of_logits = weighting.nothing, weighting.weight, weighting is LOGITS

    @nl.device_function
    def plus_quickly(total: f32, value: f32, lowest: f32, scaled_max: f32, scale: f32) -> f32:
        term = nl.exp2(nl.fma(value, scale, -scaled_max)) if of_logits else value
        if is_cut:
            return nl.fma(term, nl.one_if_at_least(value, lowest), total)
        return total + (term if of_logits else nl.at_least(term, f32(0)))

    @nl.device_function
    def plus_carefully(total: f32, value: f32, lowest: f32, maximum: f32, scale: f32) -> f32:
        value = nl.at_least(value, f32(nothing))
        is_kept = nl.one_if_at_least(value, lowest) if is_cut else f32(1)
        return nl.fma(weight(value, maximum, scale), is_kept, total)

    add_quickly, add_carefully = _make_add(plus_quickly), _make_add(plus_carefully)

    @nl.device_function
    def sum_weights(values: Pointer[f32], maximum: f32, scale: f32, lowest: f32) -> f32:
        scaled_max = nl.multiply_unfused(maximum, scale) if of_logits else f32(0)
        total = f32(math.nan)
        if abs(scaled_max) < f32(FUSED_LIMIT):
            # Rounding `scaled_max` scales every logit's weight alike, and the factor takes that
            # back.
            if of_logits:
                factor = nl.exp2(nl.fma(-maximum, scale, scaled_max))
            else:
                factor = probability_factor(maximum)
            total = nl.multiply_unfused(add_quickly(values, lowest, scaled_max, scale), factor)
        return total if total < f32(math.inf) else add_carefully(values, lowest, maximum, scale)

    return sum_weights


@nl.device_function
def _pair_of(copy: i32, split: i32) -> Pointer[f32]:
    """Laid out so that the lanes read their splits two at a time from different banks."""
    slot = (split & 6) * nl.WARP + (split >> 3) * 2 + (split & 1)
    return _pairs() + i32((copy * MAX_SPLITS + slot) * 2)


@nl.device_function
def clear_spare_splits(splits: i32) -> None:
    """Once, by a whole block, so that readers need not tell which splits the row has."""
    if nl.thread_index() >= splits:
        for copy in nl.unroll(2):
            pair = _pair_of(i32(copy), nl.thread_index())
            pair[0], pair[1] = f32(0), f32(-math.inf)
    nl.sync_block()


@nl.device_function
def round_of(work: Work) -> i32:
    """The round of distributed shared memory for the reduction under way."""
    return i32(2 * work.reductions[0])


@nl.device_function
def send_split(work: Work, split: i32, split_sum: f32, maximum: f32, to_all: bool) -> None:
    words = nl.float_bits(split_sum), nl.float_bits(maximum)
    if nl.lane_index() < nl.cluster_size() if to_all else nl.lane_index() == leader():
        nl.cluster_send_2_words(
            round_of(work), nl.lane_index(), _pair_of(i32(work.sums_copy[0] ^ 1), split), words
        )


@nl.device_function
def take_sums(work: Work) -> None:
    """End a reduction, whose sums then hold."""
    work.reductions[0] += 1
    work.sums_copy[0] ^= 1


@nl.device_function
def _read_splits(work: Work, sums: Pointer[f32], maxima: Pointer[f32]) -> None:
    """Lane l gets splits 8 l and up."""
    first = _pair_of(work.sums_copy[0], i32(0)) + nl.lane_index() * 4
    for two in nl.unroll(HELD_SPLITS // 2):
        words = nl.load_4_words(first + two * nl.WARP * 4)
        for i in nl.unroll(2):
            sums[2 * two + i] = nl.bits_to_float(words[2 * i])
            maxima[2 * two + i] = nl.bits_to_float(words[2 * i + 1])


@functools.cache
def make_split_sums(weighting: Weighting) -> tuple[Any, Any]:
    """Make ``read_sums(row, work, sums)``, under the row's maximum, and `total_weight`.

    They are read anew each time, since registers that held them would be spilled.
    """
    rescale = weighting.rescale

    @nl.device_function
    def read_sums(row: Row, work: Work, sums: Pointer[f32]) -> None:
        maxima = held_splits()
        _read_splits(work, sums, maxima)
        for held in nl.unroll(HELD_SPLITS):
            factor = rescale(maxima[held], work.row_max[0], row.scale)
            sums[held] = nl.multiply_unfused(sums[held], factor)

    @nl.device_function
    def total_weight(row: Row, work: Work) -> f32:
        sums, total = held_splits(), f32(0)
        read_sums(row, work, sums)
        for held in nl.unroll(HELD_SPLITS):
            total += sums[held]
        return nl.warp_uniform(nl.warp_sum(total))

    return read_sums, total_weight


@nl.device_function
def _send_bucket_maxima(work: Work, split: i32, maximum: f32) -> None:
    """Lane l has bucket l: group l of each of the split's tiles."""
    a = nl.float_bits(maximum)
    words = a, nl.shuffle_xor(a, 1), nl.shuffle_xor(a, 2), nl.shuffle_xor(a, 3)
    if nl.lane_index() & 3 == 0:
        target = shared_maxima() + i32(split * BUCKETS + nl.lane_index())
        nl.cluster_send_4_words(round_of(work), leader(), target, words)


def make_reduce_row(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_tile, sum_weights = make_tile_reader(weighting, dtype), make_sum_weights(weighting)
    nothing, rescale = weighting.nothing, weighting.rescale

    @nl.device_function
    def reduce_row(row: Row, work: Work, needs: i32) -> f32:
        values, quads = held_values(), held_quads()
        for turn, split in enumerate(my_share(row.splits)):
            split_sum = f32(0)
            lane_max = bucket_max = maximum = f32(nothing)
            for tile in tiles_of(row, split):
                nl.wait_for_inputs()  # late, so that the arithmetic above overlaps it
                read_tile(row, tile, values)
                quad_maxima(values, quads)
                lane_max = nl.at_least(largest_quad(quads), lane_max)
                old_max, maximum = maximum, from_ordinal(nl.warp_max(to_ordinal(lane_max)))
                if needs & BUCKET_MAXIMA:
                    bucket_max = nl.at_least(group_max(quads), bucket_max)
                if (needs & SUMS != 0) & (maximum > f32(nothing)):
                    if split_sum > f32(0):
                        factor = rescale(old_max, maximum, row.scale)
                        split_sum = nl.multiply_unfused(split_sum, factor)
                    split_sum += sum_weights(values, maximum, row.scale, f32(nothing))
            if needs & BUCKET_MAXIMA:
                _send_bucket_maxima(work, split, bucket_max)
            elif needs & SKIPPING:
                lane_max_in(turn)[0] = lane_max
            if nl.lane_index() == i32(turn):
                work.turn_max[0] = maximum
            if needs & SUMS:
                split_sum = nl.warp_sum(split_sum)
            send_split(work, split, split_sum, maximum, needs & BROADCAST != 0)
        nl.wait_for_inputs()  # for a warp that has no split
        if not (leads() or needs & BROADCAST):
            return f32(nothing)
        has_buckets = (needs & BUCKET_MAXIMA != 0) & leads()
        nl.cluster_receive(round_of(work), i32(row.splits * (2 + BUCKETS if has_buckets else 2)))
        if needs == SUMS and nl.uniform_warp_index() > 0:  # one warp is enough for one draw
            return f32(nothing)
        maxima = held_splits()
        take_sums(work)
        _read_splits(work, held_splits(), maxima)
        work.row_max[0] = from_ordinal(nl.warp_max(to_ordinal(largest_quad(maxima))))
        return work.row_max[0]

    return reduce_row
