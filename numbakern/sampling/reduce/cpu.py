"""Online softmax on the CPU. A task reduces whole splits, a vector of one group at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.reduce import BUCKET_MAXIMA, FUSED_LIMIT, SUMS
from numbakern.sampling.rows import BUCKETS, GROUP, TILE, Row, tiles_of
from numbakern.sampling.rows.cpu import Pool, Values, Work, make_tile_reader, pool_of, splits_in
from numbakern.sampling.weighting import LOGITS, Weighting, probability_factor

_two_counters = nl.local_array(i32, 2)


@nl.device_function
def sum_of(weights: Pointer[f32], count: i64) -> float:
    whole = 0.0
    for number in nl.span(0, count, 1):
        whole += weights[number]
    return whole


@nl.device_function
def total_weight(row: Row, work: Work) -> f32:
    return f32(sum_of(work.split_sums, row.splits))


def make_reduce_row(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_whole, _, fetch = make_tile_reader(weighting, dtype)
    nothing, weight, rescale = weighting.nothing, weighting.weight, weighting.rescale
    adds_values = weighting is not LOGITS

    @nl.device_function
    def sum_weights(row: Row, tile: i64, source: Pointer[f32], count: i64, maximum: f32) -> f32:
        scaled_max, sums = maximum * row.scale, nl.splat(Values, 0)
        # Unfused, the product would be rounded at the size of `scaled_max`, and not of the
        # difference.
        if nl.FUSES and not adds_values and abs(scaled_max) < f32(FUSED_LIMIT):
            for at in nl.span(0, count, GROUP):
                fetch(row, tile * TILE + at)
                sums += nl.exp2(nl.fma(nl.load(Values, source + at), row.scale, -scaled_max))
            # Rounding `scaled_max` scales every weight alike, and this takes that back.
            return nl.reduce_add(sums) * nl.exp2(nl.fma(-maximum, row.scale, scaled_max))
        for at in nl.span(0, count, GROUP):
            sums += weight(
                nl.at_least(nl.load(Values, source + at), f32(nothing)), maximum, row.scale
            )
        return nl.reduce_add(sums)

    @nl.device_function
    def reduce_split(row: Row, work: Work, needs: i32, split: i32, pool: Pool) -> None:
        """A tile's maximum comes first. Memory is asked for the next tile in the slower loop."""
        bucket_maxima, maximum, total = nl.splat(Values, nothing), f32(nothing), f32(0)
        for tile in tiles_of(row, split):
            (source, count), sums = read_whole(row, work, tile), nl.splat(Values, 0)
            for at in nl.span(0, count, GROUP):
                if adds_values or not needs & SUMS:
                    fetch(row, tile * TILE + at)
                values = nl.load(Values, source + at)
                bucket_maxima = nl.at_least(values, bucket_maxima)
                if adds_values:
                    sums += nl.at_least(values, f32(0))
            old_max, maximum = maximum, nl.reduce_max(bucket_maxima)
            if needs & SUMS and maximum > f32(nothing):
                added = (
                    nl.reduce_add(sums) * probability_factor(maximum)
                    if adds_values
                    else f32(math.inf)
                )
                if not added < f32(math.inf):
                    added = sum_weights(row, tile, source, count, maximum)
                total = added + (total * rescale(old_max, maximum, row.scale) if total else total)
        if needs & BUCKET_MAXIMA:
            nl.store(pool.bucket_maxima + split * BUCKETS, bucket_maxima)
        pool.split_maxima[split], pool.split_sums[split] = maximum, total

    @nl.device_function
    def reduce_row(row: Row, work: Work, needs: i32) -> f32:
        counters, is_shared, maximum = _two_counters(), work.parts[0] > 1, f32(nothing)
        counters[0] = counters[1] = 0
        own = Pool(counters, counters + 1, work.split_maxima, work.split_sums, work.bucket_maxima)
        pool = pool_of(row, work) if is_shared else own
        while True:
            part = nl.atomic_add(pool.claimed, 1)
            if part >= work.parts[0]:
                break
            for split in splits_in(row, work, part):
                reduce_split(row, work, needs, split, pool)
            nl.ordered_add(pool.reduced, 1)
        if not work.goes_on[0]:
            return maximum
        nl.wait_until(pool.reduced, work.parts[0])
        for split in nl.span(0, row.splits, 1):
            work.split_maxima[split] = pool.split_maxima[split]
            maximum = nl.at_least(pool.split_maxima[split], maximum)
            if is_shared and needs & BUCKET_MAXIMA:
                at = split * BUCKETS
                nl.store(work.bucket_maxima + at, nl.load(Values, pool.bucket_maxima + at))
        for split in range(row.splits):
            factor = rescale(work.split_maxima[split], maximum, row.scale)
            work.split_sums[split] = pool.split_sums[split] * factor
        return maximum

    return reduce_row
