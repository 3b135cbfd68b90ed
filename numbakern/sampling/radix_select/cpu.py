"""Radix select's histograms on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.ordering import (
    I32_MIN,
    Budget,
    cut_above,
    cut_at,
    from_ordinal,
    ordinal_in,
    value_of,
)
from numbakern.sampling.radix_select import Window, dithered, make_radix_select
from numbakern.sampling.rows import GROUP, TILE, Row, tiles_of
from numbakern.sampling.rows.cpu import Indices, Values, Work, make_tile_reader, reaches
from numbakern.sampling.steps import BINS
from numbakern.sampling.weighting import LOGITS, Weighting

#: A bracket is narrowed at most this often, or until it holds this share of the row at most.
_MOST_NARROWINGS, _FEW_TOKENS = 4, 1 / 32
#: The first passes quarter it. Later pivots lie this close to an interpolated guess.
_QUARTERINGS, _NEAR = 2, 1 / 16
#: Logits further below a bracket's top get no pivot, since its bottom may be infinite.
_WIDEST = 32
_UNKNOWN, _pivots = 2**31 - 1, nl.local_array(f32, 3)
_Distances, _group_of_integers = nl.Vec(u32, GROUP), nl.local_array(i32, GROUP)


@nl.device_function
def clear_bins(work: Work) -> None:
    for number in range(BINS):
        work.bins[number] = 0


@nl.device_function
def locate(work: Work, wanted: i32) -> tuple[i32, i32, i32, i32]:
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
    nl.store(numbers, distances + ((1 << window.shift) - 1) >> window.shift)
    nl.store(added, amounts)
    hits = nl.lanes_to_bits(distances <= window.width)
    while hits:
        lane, hits = nl.trailing_zeros(hits), hits & hits - 1
        work.bins[numbers[lane]] += added[lane]


@functools.cache
def _make_amounts(weighting: Weighting) -> Callable[..., Any]:
    weight = weighting.weight

    @nl.device_function
    def amounts_of(row: Row, row_max: f32, budget: Budget, values: Any, indices: Any) -> Any:
        if not budget.multiplier:
            return nl.splat(Indices, 1)
        return nl.truncate(
            dithered(weight(values, row_max, row.scale) * budget.multiplier, indices)
        )

    return amounts_of


@functools.cache
def make_token_histogram(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_whole = make_tile_reader(weighting, dtype).whole
    nothing, amounts_of = weighting.nothing, _make_amounts(weighting)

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
                        amounts = amounts_of(row, row_max, budget, values, indices)
                        histogram_group(work, window, values, indices, amounts)

    return histogram


def _make_bracket(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """A histogram adds a token at a time. Comparing vectors with a few pivots is far faster."""
    read_whole, amounts_of = make_tile_reader(weighting, dtype).whole, _make_amounts(weighting)
    weight, of_logits = weighting.weight, weighting is LOGITS

    @nl.device_function
    def amounts_from(
        row: Row, work: Work, row_max: f32, budget: Budget, pivots: Pointer[f32]
    ) -> tuple[i32, i32, i32]:
        a = b = c = nl.splat(Indices, 0)
        for split in nl.span(0, row.splits, 1):
            for tile in tiles_of(row, split):
                if work.split_maxima[split] < pivots[2]:
                    break
                source, count = read_whole(row, work, tile)
                for at in nl.span(0, count, GROUP):
                    values = nl.load(Values, source + at)
                    indices = nl.lane_indices(Indices) + (tile * TILE + at)
                    amounts = amounts_of(row, row_max, budget, values, indices)
                    a += nl.select(values >= pivots[0], amounts, 0)
                    b += nl.select(values >= pivots[1], amounts, 0)
                    c += nl.select(values >= pivots[2], amounts, 0)
        return i32(nl.reduce_add(a)), i32(nl.reduce_add(b)), i32(nl.reduce_add(c))

    @nl.device_function
    def between(high: i64, low: i64, share: f32) -> f32:
        """On the scale of a weight's logarithm."""
        if of_logits:
            return value_of(high) - min(value_of(high) - value_of(low), f32(_WIDEST)) * share
        return from_ordinal(i32(ordinal_in(high) - (ordinal_in(high) - ordinal_in(low)) * share))

    @nl.device_function
    def bracket(
        row: Row, work: Work, row_max: f32, low: i64, budget: Budget
    ) -> tuple[i64, i64, i32]:
        high, ahead, through, pivots = cut_above(row_max) - 1, i32(0), i32(_UNKNOWN), _pivots()
        for number in range(_MOST_NARROWINGS):
            top, bottom, least = value_of(high), value_of(low), f32(1)
            if budget.multiplier:
                least = weight(bottom, row_max, row.scale) * budget.multiplier
            if through - ahead < least * row.length * _FEW_TOKENS:
                break
            middle, step = 1 / 2, 1 / 4
            if number >= _QUARTERINGS and through != _UNKNOWN:
                share = (budget.wanted - ahead) / (through - ahead)
                middle, step = min(max(share, 2 * _NEAR), 1 - 2 * _NEAR), _NEAR
            for i in nl.unroll(3):
                pivots[i] = between(high, low, f32(middle + (i - 1) * step))
            if not bottom < pivots[2] <= pivots[0] < top:
                break
            amounts = amounts_from(row, work, row_max, budget, pivots)
            for i in range(3):
                if amounts[i] >= budget.wanted:
                    low, through = cut_at(pivots[i]), amounts[i]
                    break
                high, ahead = cut_at(pivots[i]) - 1, amounts[i]
        return low, high, ahead

    return bracket


def make_exact_cut(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    histogram, bracket = make_token_histogram(weighting, dtype), _make_bracket(weighting, dtype)
    radix_select = make_radix_select(weighting, histogram, locate, bracket)

    @nl.device_function
    def exact_cut(row: Row, work: Work, row_max: f32, low: i64, budget: Budget) -> tuple[i64, i32]:
        return radix_select(row, work, row_max, low, budget, i32(0))

    return exact_cut
