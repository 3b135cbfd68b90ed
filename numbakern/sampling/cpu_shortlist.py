"""A shortlist on the CPU. A class is one lane of a segment's lines."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u16
from numbakern.sampling.cpu_strips import Indices, Values, Work, reaches, strip_reader
from numbakern.sampling.cpu_tallies import clear_bins, locate, tally_line, token_tally
from numbakern.sampling.narrowing import Window
from numbakern.sampling.ordering import key_of, lowest_kept
from numbakern.sampling.passes import Budget
from numbakern.sampling.rows import CLASSES, LINE, STRIP, Row, segment_last, strips_of
from numbakern.sampling.shortlist import (
    MOST_GATHERED,
    SORTING_BINS,
    Listing,
    Sorting,
    shortlister,
    sorting_bin,
)
from numbakern.sampling.weighting import Weighting

_Keys = nl.Vec(i64, 4)
_bin_ends, _binned_keys = nl.local_array(u16, SORTING_BINS), nl.local_array(i64, MOST_GATHERED + 4)
_found_lines, _found_hits = nl.local_array(i32, STRIP // LINE), nl.local_array(i64, STRIP // LINE)


@nl.device_function
def _tally_groups(row: Row, work: Work, peak: f32, budget: Budget, window: Window) -> None:
    """Each class is a group."""
    clear_bins(work)
    for segment in nl.span(0, row.segments, 1):
        if reaches(row, work, segment, window.low):
            peaks = nl.load(Values, work.class_peaks + segment * CLASSES)
            last = segment_last(row, segment)
            tally_line(work, window, peaks, nl.splat(Indices, last), nl.splat(Indices, 1))


@nl.device_function
def _select_nothing(row: Row, work: Work, cut: i64) -> None:
    """A class has a token in every line, so segments are all that a pass can skip."""


@nl.device_function
def _rank(work: Work, keys: Pointer[i64], key: i64, start: i64, end: i64) -> None:
    """No key from `end` on is ahead, so reading past it is harmless."""
    place = start
    for first in nl.span(start, end, 4):
        place += nl.popcount(nl.lanes_to_bits(nl.load(_Keys, keys + first) > key))
    work.gathered[place] = key


@nl.device_function
def _sort(row: Row, work: Work, count: i32, sorting: Sorting) -> Pointer[i64]:
    ends, binned, start = _bin_ends(), _binned_keys(), 0
    for number in range(SORTING_BINS):
        ends[number] = 0
    for at in nl.span(0, count, 1):
        ends[sorting_bin(sorting, work.gathered[at])] += 1
    for number in range(SORTING_BINS):
        ends[number], start = start, start + ends[number]
    for at in nl.span(0, count, 1):
        number = sorting_bin(sorting, work.gathered[at])
        binned[ends[number]] = work.gathered[at]
        ends[number] += 1
    for at in range(count, count + 4):
        binned[at] = -1
    for at in nl.span(0, count, 1):
        number = sorting_bin(sorting, binned[at])
        _rank(work, binned, binned[at], ends[number - 1] if number else 0, ends[number])
    return work.gathered


def cpu_shortlister(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_whole, nothing = strip_reader(weighting, dtype).whole, weighting.nothing

    @nl.device_function
    def lowest_peak(row: Row, work: Work, k: i32) -> f32:
        lowest, of_segments, weighed = nl.splat(Values, math.inf), f32(math.inf), 0
        for segment in nl.span(0, row.segments, 1):
            peaks = nl.load(Values, work.class_peaks + segment * CLASSES)
            lowest = nl.at_most(nl.select(peaks > nothing, peaks, lowest), lowest)
            if work.peaks[segment] > nothing:
                of_segments, weighed = nl.at_most(work.peaks[segment], of_segments), weighed + 1
        return of_segments if weighed >= k else -nl.reduce_max(0 - lowest)

    @nl.device_function
    def gather_strip(row: Row, work: Work, strip: i64, cut: i64, count: i64) -> i64:
        """Lines with a hit are noted first, since a branch on each would often be mispredicted."""
        source, length = read_whole(row, work, strip)
        lowest = lowest_kept(cut, strip * STRIP)
        lines = _found_lines()
        all_hits = _found_hits()
        found = 0
        for at in nl.span(0, length, LINE):
            hits = nl.lanes_to_bits(
                nl.at_least(nl.load(Values, source + at), f32(nothing)) >= lowest
            )
            lines[found], all_hits[found] = at, hits
            found += hits != 0
        for number in nl.span(0, found, 1):
            hits = all_hits[number]
            while hits and count <= MOST_GATHERED:
                at, hits = lines[number] + nl.trailing_zeros(hits), hits & hits - 1
                key = key_of(nl.at_least(source[at], f32(nothing)), strip * STRIP + at)
                work.gathered[count], count = key, count + (key >= cut)
        return count

    @nl.device_function
    def gather(row: Row, work: Work, cut: i64) -> i32:
        count = 0
        for segment in nl.span(0, row.segments, 1):
            for strip in strips_of(row, segment):
                if count <= MOST_GATHERED and reaches(row, work, segment, cut):
                    count = gather_strip(row, work, strip, cut, count)
        return i32(count)

    tally_tokens = token_tally(weighting, dtype)
    return shortlister(
        weighting,
        Listing(lowest_peak, _tally_groups, tally_tokens, locate, _select_nothing, gather, _sort),
    )
