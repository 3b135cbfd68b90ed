"""The classes' peaks, in the leading block: bounding the k-th token and selecting classes.

A class is one line of each of a segment's strips. Thread t has classes ``4 t`` to ``4 t + 3`` of
every 1,024, and for a small k they are all one group.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u16, u32
from numbakern.sampling.cuda_strips import THREADS, WARPS, Work, survey_peaks
from numbakern.sampling.cuda_tallies import bins, clear_bins
from numbakern.sampling.narrowing import Window, bin_of, distance_in
from numbakern.sampling.ordering import level_of, lowest_kept, value_at_level
from numbakern.sampling.passes import Budget
from numbakern.sampling.rows import CLASSES, MOST_SEGMENTS, Row, segment_last, segment_start


@nl.device_function
def selected_classes() -> Pointer[u16]:
    """They take the place of the upper half of the peaks."""
    return nl.cast(survey_peaks() + MOST_SEGMENTS * CLASSES // 2, u16)


@nl.device_function
def _my_classes(row: Row) -> Iterable[i32]:
    return nl.span(nl.thread_index() * 4, row.segments * CLASSES, THREADS * 4)


@nl.device_function
def _peaks_at(first: i32) -> tuple[f32, f32, f32, f32]:
    a, b, c, d = nl.load_4_words(survey_peaks() + first)
    return nl.bits_to_float(a), nl.bits_to_float(b), nl.bits_to_float(c), nl.bits_to_float(d)


@nl.device_function
def _is_one_group(row: Row, k: i32) -> bool:
    return i32(2 * k) <= min(i32(row.segments * (CLASSES // 4)), i32(THREADS))


def lowest_peak_finder(nothing: float) -> Callable[..., Any]:
    @nl.device_function
    def lowest_peak(row: Row, work: Work, k: i32) -> f32:
        lowest = f32(math.inf)
        if _is_one_group(row, k):
            highest, best = f32(nothing), i32(0)
            for first in _my_classes(row):
                a, b, c, d = _peaks_at(first)
                peak = nl.at_least(nl.at_least(a, b), nl.at_least(c, d))
                highest, best = nl.at_least(highest, peak), first if peak > highest else best
            work.group[0], work.group[1] = level_of(highest), segment_last(row, i32(best >> 5))
            lowest = highest if highest > f32(nothing) else lowest
        else:
            for first in _my_classes(row):
                peaks = _peaks_at(first)
                for i in nl.unroll(4):
                    lowest = nl.at_most(
                        lowest, peaks[i] if peaks[i] > f32(nothing) else f32(math.inf)
                    )
        return value_at_level(i32(-nl.block_max(-level_of(lowest), WARPS)))

    return lowest_peak


@nl.device_function
def _count(window: Window, level: i32, index: i32) -> None:
    distance = distance_in(window, level, index)
    nl.add_in_shared_if(
        nl.shared_address(bins() + bin_of(window, distance)), 1, distance <= window.width
    )


@nl.device_function
def tally_groups(row: Row, work: Work, peak: f32, budget: Budget, window: Window) -> None:
    clear_bins()
    if _is_one_group(row, budget.wanted):
        _count(window, work.group[0], work.group[1])
        return
    for first in _my_classes(row):
        peaks, last = _peaks_at(first), segment_last(row, i32(first >> 5))
        for i in nl.unroll(4):
            _count(window, level_of(peaks[i]), last)


@nl.device_function
def select(row: Row, work: Work, cut: i64) -> None:
    chosen = u32(0)
    for first in _my_classes(row):
        peaks, lowest = _peaks_at(first), lowest_kept(cut, segment_start(row, i32(first >> 5)))
        four = u32(0)
        for i in nl.unroll(4):
            four = u32(four | (peaks[i] >= lowest) << i)
        chosen = u32(chosen | four << u32(first >> 8 & 28))
    running, work.selected[0] = nl.block_prefix_count(nl.popcount(chosen), WARPS)
    while chosen:
        bit, chosen = i32(nl.trailing_zeros(chosen)), u32(chosen & chosen - 1)
        running = i32(running - 1)
        selected_classes()[running] = ((bit >> 2) * THREADS + nl.thread_index()) * 4 + (bit & 3)
