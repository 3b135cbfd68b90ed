"""Radix select's histograms on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64, u32
from numbakern.sampling.ordering import I32_MIN, Budget, from_ordinal, value_of
from numbakern.sampling.radix_select import Window, dithered, make_radix_select
from numbakern.sampling.rows import GROUP, TILE, Row, tiles_of
from numbakern.sampling.rows.cpu import (
    BIN_COPIES,
    COPY_WORDS,
    Indices,
    Values,
    Work,
    make_tile_reader,
    reaches,
)
from numbakern.sampling.steps import BINS
from numbakern.sampling.weighting import Weighting

#: A group with more is counted whole, which mispredicts no branch.
_FEW_HITS = 8
_Distances, _group_of_integers = nl.Vec(u32, GROUP), nl.local_array(i32, GROUP)


@nl.device_function
def clear_bins(work: Work) -> None:
    for first in nl.span(0, BIN_COPIES * COPY_WORDS, GROUP):
        nl.store(work.bins + first, nl.splat(Indices, 0))


@nl.device_function
def locate(work: Work, wanted: i32) -> tuple[i32, i32, i32, i32]:
    for first in nl.span(0, BINS, GROUP):
        counts = nl.splat(Indices, 0)
        for copy in nl.unroll(BIN_COPIES):
            counts += nl.load(Indices, work.bins + (copy * COPY_WORDS + first))
        nl.store(work.bins + first, counts)
    whole, found, before = 0, 0, 0
    for number in range(BINS):
        if whole < wanted:
            found, before = number, whole
        whole += work.bins[number]
    return i32(whole), i32(found), i32(before), i32(before + work.bins[found])


@nl.device_function
def histogram_group(work: Work, window: Window, values: Any, indices: Any, amounts: Any) -> None:
    """With the vector forms of `to_ordinal`, `distance_in` and `bin_of`. No value is NaN."""
    bits, numbers, added = nl.bitcast(Indices, values), _group_of_integers(), _group_of_integers()
    distances = nl.bitcast(_Distances, window.top - nl.select(bits >= 0, bits, I32_MIN - bits))
    if window.of_ties:
        distances = nl.select(distances == 0, nl.bitcast(_Distances, indices - window.first), -1)
    is_inside = distances <= window.width
    nl.store(
        numbers, nl.select(is_inside, distances + ((1 << window.shift) - 1) >> window.shift, BINS)
    )
    nl.store(added, amounts)
    hits = nl.lanes_to_bits(is_inside)
    if nl.popcount(hits) > _FEW_HITS:
        for first in nl.span(0, GROUP, 2 * BIN_COPIES):
            for i in nl.unroll(2 * BIN_COPIES):
                copy = work.bins + i % BIN_COPIES * COPY_WORDS
                copy[numbers[first + i]] += added[first + i]
        return
    while hits:
        lane, hits = nl.trailing_zeros(hits), hits & hits - 1
        work.bins[numbers[lane]] += added[lane]


@functools.cache
def make_token_histogram(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_whole = make_tile_reader(weighting, dtype).whole
    nothing = weighting.nothing
    weight = weighting.weight

    @nl.device_function
    def histogram(row: Row, work: Work, row_max: f32, budget: Budget, window: Window) -> None:
        clear_bins(work)
        lowest, highest = value_of(window.low), from_ordinal(window.top)
        for split in nl.span(0, row.splits, 1):
            for tile in tiles_of(row, split):
                if not reaches(row, work, split, window.low):
                    break
                source, count = read_whole(row, work, tile)
                for at in nl.span(0, count, GROUP):
                    values = nl.at_least(nl.load(Values, source + at), f32(nothing))
                    if nl.lanes_to_bits((values >= lowest) & (values <= highest)):
                        indices = nl.lane_indices(Indices) + (tile * TILE + at)
                        amounts = nl.splat(Indices, 1)
                        if budget.multiplier:
                            scaled = weight(values, row_max, row.scale) * budget.multiplier
                            amounts = nl.truncate(dithered(scaled, indices))
                        histogram_group(work, window, values, indices, amounts)

    return histogram


def make_exact_cut(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    radix_select = make_radix_select(weighting, make_token_histogram(weighting, dtype), locate)

    @nl.device_function
    def exact_cut(row: Row, work: Work, row_max: f32, low: i64, budget: Budget) -> tuple[i64, i32]:
        return radix_select(row, work, row_max, low, budget, i32(0))

    return exact_cut
