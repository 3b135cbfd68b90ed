"""The CPU's tallies for top-k."""

import numpy as np

from numbakern.runtime.cpu.simd import lanes_to_bits, load
from numbakern.runtime.language import helper, i64, trailing_zeros
from numbakern.sampling.cpu_strips import Values, Work, strip_reader
from numbakern.sampling.ordering import key_of, value_of
from numbakern.sampling.rows import CLASSES, STRIP, Row
from numbakern.sampling.top_k import BINS, MOST_LISTED, Tallies
from numbakern.sampling.weighting import Weighting


@helper
def _clear_bins(work: Work) -> None:
    for number in range(BINS):
        work.bins[number] = 0


@helper
def _tally_classes(row: Row, work: Work, low: i64, high: i64, shift: i64) -> None:
    _clear_bins(work)
    for number in range(row.segments * CLASSES):
        coarse = i64(work.class_peaks[number])
        if low <= coarse <= high:
            work.bins[(high - coarse) >> shift] += 1


@helper
def _locate(work: Work, k: i64) -> tuple[i64, i64, i64]:
    count, found, ahead = 0, 0, 0
    for number in range(BINS):
        if count < k:
            found, ahead = number, count
        count += work.bins[number]
    return count, found, ahead


@helper
def _kth_listed(work: Work, count: i64, k: i64) -> i64:
    for number in range(count):
        key, ahead = work.listed[number], 0
        for other in range(count):
            ahead += work.listed[other] > key
        if ahead == k - 1:
            break
    return key


def tallies(weighting: Weighting, dtype: np.dtype) -> Tallies:
    read_strip = strip_reader(weighting, dtype)

    @helper
    def tally_tokens(row: Row, work: Work, low: i64, high: i64, shift: i64) -> None:
        _clear_bins(work)
        lowest, highest, listed = value_of(low), value_of(high), 0
        for strip in range(row.segments * row.strips):
            if work.peaks[strip // row.strips] < lowest:
                continue
            count, _ = read_strip(row, strip * STRIP, work.strip)
            for at in range(0, count, CLASSES):
                values = load(Values, work.strip + at)
                hits = lanes_to_bits((values >= lowest) & (values <= highest))
                while hits:
                    hit = at + trailing_zeros(hits)
                    hits &= hits - 1
                    key = key_of(work.strip[hit], strip * STRIP + hit)
                    if low <= key <= high:
                        work.bins[(high - key) >> shift] += 1
                        if listed < MOST_LISTED:
                            work.listed[listed] = key
                            listed += 1

    return Tallies(_tally_classes, tally_tokens, _locate, _kth_listed)
