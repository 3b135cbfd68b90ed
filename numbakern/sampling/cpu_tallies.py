"""Histograms of keys on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64, u32
from numbakern.sampling.cpu_strips import Indices, Values, Work, reaches, strip_reader
from numbakern.sampling.narrowing import BINS, Window, dithered, narrower
from numbakern.sampling.ordering import value_at_level, value_of
from numbakern.sampling.passes import Budget
from numbakern.sampling.rows import LINE, STRIP, Row, strips_of
from numbakern.sampling.weighting import Weighting

_Distances, _line_of_integers = nl.Vec(u32, LINE), nl.local_array(i32, LINE)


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
def tally_line(work: Work, window: Window, values: Any, indices: Any, amounts: Any) -> None:
    """With the vector forms of `level_of`, `distance_in` and `bin_of`. No value is NaN."""
    bits, numbers, added = nl.bitcast(Indices, values), _line_of_integers(), _line_of_integers()
    distances = nl.bitcast(_Distances, window.top - nl.select(bits >= 0, bits, -0x80000000 - bits))
    if window.of_ties:
        distances = nl.select(distances == 0, nl.bitcast(_Distances, indices - window.first), -1)
    nl.store(numbers, distances + ((1 << window.shift) - 1) >> window.shift)
    nl.store(added, amounts)
    hits = nl.lanes_to_bits(distances <= window.width)
    while hits:
        lane, hits = nl.trailing_zeros(hits), hits & hits - 1
        work.bins[numbers[lane]] += added[lane]


@functools.cache
def token_tally(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_whole = strip_reader(weighting, dtype).whole
    nothing = weighting.nothing
    weight = weighting.weight

    @nl.device_function
    def tally(row: Row, work: Work, peak: f32, budget: Budget, window: Window) -> None:
        clear_bins(work)
        lowest, highest = value_of(window.low), value_at_level(window.top)
        for segment in nl.span(0, row.segments, 1):
            for strip in strips_of(row, segment):
                if not reaches(row, work, segment, window.low):
                    break
                source, count = read_whole(row, work, strip)
                for at in nl.span(0, count, LINE):
                    values = nl.at_least(nl.load(Values, source + at), f32(nothing))
                    if nl.lanes_to_bits((values >= lowest) & (values <= highest)):
                        indices = nl.lane_indices(Indices) + (strip * STRIP + at)
                        amounts = nl.splat(Indices, 1)
                        if budget.scale:
                            scaled = weight(values, peak, row.sharpness) * budget.scale
                            amounts = nl.truncate(dithered(scaled, indices))
                        tally_line(work, window, values, indices, amounts)

    return tally


def exact_cutter(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    narrow = narrower(weighting, token_tally(weighting, dtype), locate)

    @nl.device_function
    def exact_cut(row: Row, work: Work, peak: f32, low: i64, budget: Budget) -> tuple[i64, i32]:
        return narrow(row, work, peak, low, budget, i32(0))

    return exact_cut
