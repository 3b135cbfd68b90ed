"""The classes' peaks, in the leading block: bounding the k-th token and selecting classes.

A class is one line of each of a segment's strips. Thread t has classes ``4 t`` to ``4 t + 3`` of
every 1,024, and for a small k they are all one group.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from numbakern.runtime.cuda.collectives import block_max, running_count
from numbakern.runtime.cuda.ptx import (
    add_in_shared_if,
    load_4_words,
    shared_address,
    thread_number,
)
from numbakern.runtime.language import (
    Pointer,
    at_least,
    at_most,
    bits_to_float,
    cast,
    count_ones,
    f32,
    helper,
    i32,
    i64,
    trailing_zeros,
    u16,
    u32,
)
from numbakern.runtime.unrolling import span, unroll
from numbakern.sampling.cuda_strips import THREADS, WARPS, Work, survey_peaks
from numbakern.sampling.cuda_tallies import bins, clear_bins
from numbakern.sampling.narrowing import Window, bin_of, distance_in
from numbakern.sampling.ordering import level_of, lowest_kept, value_at_level
from numbakern.sampling.passes import Budget
from numbakern.sampling.rows import CLASSES, MOST_SEGMENTS, Row, segment_last, segment_start


@helper
def selected_classes() -> Pointer[u16]:
    """They take the place of the upper half of the peaks."""
    return cast(survey_peaks() + MOST_SEGMENTS * CLASSES // 2, u16)


@helper
def _my_classes(row: Row) -> Iterable[i32]:
    return span(thread_number() * 4, row.segments * CLASSES, THREADS * 4)


@helper
def _peaks_at(first: i32) -> tuple[f32, f32, f32, f32]:
    a, b, c, d = load_4_words(survey_peaks() + first)
    return bits_to_float(a), bits_to_float(b), bits_to_float(c), bits_to_float(d)


@helper
def _is_one_group(row: Row, k: i32) -> bool:
    return i32(2 * k) <= min(i32(row.segments * (CLASSES // 4)), i32(THREADS))


def lowest_peak_finder(nothing: float) -> Callable[..., Any]:
    @helper
    def lowest_peak(row: Row, work: Work, k: i32) -> f32:
        lowest = f32(math.inf)
        if _is_one_group(row, k):
            highest, best = f32(nothing), i32(0)
            for first in _my_classes(row):
                a, b, c, d = _peaks_at(first)
                peak = at_least(at_least(a, b), at_least(c, d))
                highest, best = at_least(highest, peak), first if peak > highest else best
            work.group[0], work.group[1] = level_of(highest), segment_last(row, i32(best >> 5))
            lowest = highest if highest > f32(nothing) else lowest
        else:
            for first in _my_classes(row):
                peaks = _peaks_at(first)
                for i in unroll(4):
                    lowest = at_most(lowest, peaks[i] if peaks[i] > f32(nothing) else f32(math.inf))
        return value_at_level(i32(-block_max(-level_of(lowest), WARPS)))

    return lowest_peak


@helper
def _count(window: Window, level: i32, index: i32) -> None:
    distance = distance_in(window, level, index)
    add_in_shared_if(shared_address(bins() + bin_of(window, distance)), 1, distance <= window.width)


@helper
def tally_groups(row: Row, work: Work, peak: f32, budget: Budget, window: Window) -> None:
    clear_bins()
    if _is_one_group(row, budget.wanted):
        _count(window, work.group[0], work.group[1])
        return
    for first in _my_classes(row):
        peaks, last = _peaks_at(first), segment_last(row, i32(first >> 5))
        for i in unroll(4):
            _count(window, level_of(peaks[i]), last)


@helper
def select(row: Row, work: Work, cut: i64) -> None:
    chosen = u32(0)
    for first in _my_classes(row):
        peaks, lowest = _peaks_at(first), lowest_kept(cut, segment_start(row, i32(first >> 5)))
        four = u32(0)
        for i in unroll(4):
            four = u32(four | (peaks[i] >= lowest) << i)
        chosen = u32(chosen | four << u32(first >> 8 & 28))
    running, work.selected[0] = running_count(count_ones(chosen), WARPS)
    while chosen:
        bit, chosen = i32(trailing_zeros(chosen)), u32(chosen & chosen - 1)
        running = i32(running - 1)
        selected_classes()[running] = ((bit >> 2) * THREADS + thread_number()) * 4 + (bit & 3)
