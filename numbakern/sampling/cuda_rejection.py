"""Attempts on the GPU. Warps draw the candidates, and lane j of every warp then holds candidate j.

Only a *record*, a candidate ahead of all earlier ones, can be the first to pass. One pass adds up
what is ahead of each record. Every block decides from the same messages, so they all agree.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64, u32
from numbakern.sampling.cuda_masses import count_from, mass_adder
from numbakern.sampling.cuda_strips import (
    THREADS,
    WARPS,
    Work,
    drop_late_ties,
    fill,
    held_values,
    lane_peak_in,
    my_share,
    strip_reader,
)
from numbakern.sampling.cuda_survey import (
    held_segment_peaks,
    read_segments,
    round_of,
    send_segment,
)
from numbakern.sampling.narrowing import dithered
from numbakern.sampling.ordering import cut_at, index_of, lowest_kept, value_of
from numbakern.sampling.passes import MOST_CANDIDATES, NO_TOKEN, Budget
from numbakern.sampling.plan import Draws, uniforms_for
from numbakern.sampling.rows import STRIP, STRIP_BITS, Row, strips_of
from numbakern.sampling.weighting import Weighting

_LARGEST_CLUSTER = 16
_candidates, _warp_totals = nl.shared_array(i64, MOST_CANDIDATES), nl.shared_array(i32, THREADS)
_block_totals = nl.shared_array(i32, 2 * _LARGEST_CLUSTER * nl.WARP)


@nl.device_function
def _exchange(row: Row, work: Work, records: u32, total: i32) -> i32:
    """Add up each record's total over the cluster, and wait for the segments' masses."""
    _warp_totals()[nl.thread_index()] = total
    nl.sync_block()
    inbox = _block_totals() + i32(
        (work.weighings[0] & 1) * _LARGEST_CLUSTER * nl.WARP + nl.lane_index()
    )
    total = i32(0)
    for warp in nl.unroll(WARPS):
        total = i32(total + _warp_totals()[warp * nl.WARP + nl.lane_index()])
    if records >> nl.lane_index() & 1:
        for rank in nl.span(nl.warp_index(), nl.cluster_size(), WARPS):
            nl.cluster_send_1_word(
                round_of(work), rank, inbox + nl.cluster_rank() * nl.WARP, (total,)
            )
    nl.cluster_receive(
        round_of(work), i32(2 * row.segments + nl.popcount(records) * nl.cluster_size())
    )
    total = i32(0)
    for rank in nl.unroll(_LARGEST_CLUSTER):
        total = i32(total + inbox[rank * nl.WARP] * (rank < nl.cluster_size()))
    return total


@nl.device_function
def _take_masses(work: Work) -> None:
    read_segments(work, held_segment_peaks())
    nl.sync_block()  # before the next weighing writes the warps' totals


def rejecter(weighting: Weighting, dtype: np.dtype, draw: Callable[..., Any]) -> tuple[Any, Any]:
    """Make `weigh` and `attempt`."""
    read_strip, mass_of = strip_reader(weighting, dtype), mass_adder(weighting, True)
    nothing = weighting.nothing

    @nl.device_function
    def judge(row: Row, work: Work, peak: f32, cuts: i64, records: u32, scale: f32) -> i32:
        """Each record's lane has a cut and gets what it keeps. The last cut is weighed."""
        values, total = held_values(), i32(0)
        for turn, segment in enumerate(my_share(row.segments)):
            mass, lane_peak = f32(0), lane_peak_in(turn)[0]
            for strip in strips_of(row, segment):
                my_lowest = lowest_kept(cuts, strip * STRIP)
                reads = lane_peak >= nl.shuffle(my_lowest, 0)
                if not nl.ballot(reads):
                    continue
                if reads:
                    read_strip(row, strip, values)
                else:
                    fill(values, f32(nothing))
                left, in_strip = records, nl.ballot(index_of(cuts) >> STRIP_BITS == strip)
                while left:
                    record, left = i32(nl.trailing_zeros(left)), u32(left & left - 1)
                    lowest = nl.shuffle(my_lowest, record)
                    if in_strip >> record & 1:
                        drop_late_ties(values, strip, nl.shuffle(cuts, record), f32(nothing))
                    kept = f32(0)
                    if (scale > f32(0)) | (left == 0):
                        kept = mass_of(values, peak, row.sharpness, lowest)
                    scaled = kept * scale if scale > f32(0) else count_from(values, lowest)
                    amount = nl.warp_integer_sum(
                        i32(dithered(scaled, i32(strip * nl.WARP + nl.lane_index())))
                    )
                    total = i32(total + amount * (nl.lane_index() == record))
                    mass += f32(0) if left else kept
            send_segment(work, segment, mass, peak, True)
        return _exchange(row, work, records, total)

    @nl.device_function
    def weigh(row: Row, work: Work, peak: f32, cut: i64) -> None:
        judge(row, work, peak, cut, u32(1), f32(1))
        _take_masses(work)

    @nl.device_function
    def attempt(
        row: Row,
        work: Work,
        peak: f32,
        cut: i64,
        floor: f32,
        budget: Budget,
        draws: Draws,
        output: i64,
        numbers: tuple[i32, i32],
    ) -> tuple[i32, i64]:
        first, count = numbers[0], i32(numbers[1] - numbers[0])
        round_number = i32(u32(first) // u32(MOST_CANDIDATES) * 2 + 1)
        for mine in my_share(count):
            key = draw(row, work, peak, cut, uniforms_for(draws, output, first + mine))
            if nl.lane_index() < nl.cluster_size():
                words = i32(key), i32(key >> 32)
                nl.cluster_send_2_words(round_number, nl.lane_index(), _candidates() + mine, words)
        nl.cluster_receive(round_number, i32(2 * count))
        key = _candidates()[min(nl.lane_index(), i32(count - 1))]
        passes = value_of(key) >= floor
        if budget.wanted or not nl.ballot(passes):
            ahead = max(key + 1, cut_at(floor), cut)
            highest = nl.warp_prefix_max(ahead)
            is_record = (ahead > nl.shuffle_up(highest, 1)) | (nl.lane_index() == 0)
            total = judge(row, work, peak, ahead, nl.ballot(is_record), budget.scale)
            passes &= is_record & (total < budget.wanted)
            cut = nl.shuffle(highest, nl.WARP - 1)
        passed = nl.ballot(passes)
        if passed:
            return nl.shuffle(index_of(key), nl.trailing_zeros(passed)), cut
        _take_masses(work)
        return i32(NO_TOKEN), cut

    return weigh, attempt
