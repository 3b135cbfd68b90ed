"""Histograms of keys on the GPU, for one block or for a cluster, whose blocks read each other's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.cuda_strips import (
    HELD,
    WARPS,
    Work,
    held_offset,
    held_values,
    lane_peak_in,
    lane_start,
    my_share,
    strip_reader,
)
from numbakern.sampling.narrowing import BINS, Window, bin_of, distance_in, dithered, narrower
from numbakern.sampling.ordering import level_of, lowest_kept
from numbakern.sampling.passes import Budget
from numbakern.sampling.rows import STRIP, Row, strips_of
from numbakern.sampling.weighting import Weighting

bins, _located = nl.shared_array(i32, BINS), nl.shared_array(i32, 3)
_OUTSIDE = -1


@nl.device_function
def clear_bins() -> None:
    bins()[nl.thread_index()] = 0
    nl.sync_block()


@nl.device_function
def _locate(in_bin: i32, wanted: i32) -> tuple[i32, i32, i32, i32]:
    running, whole = nl.block_prefix_count(in_bin, WARPS)
    located = _located()
    if running - in_bin < wanted <= running:
        located[0], located[1], located[2] = nl.thread_index(), running - in_bin, running
    nl.sync_block()
    return whole, located[0], located[1], located[2]


@nl.device_function
def locate_in_block(work: Work, wanted: i32) -> tuple[i32, i32, i32, i32]:
    nl.sync_block()
    return _locate(bins()[nl.thread_index()], wanted)


@nl.device_function
def _locate_in_cluster(work: Work, wanted: i32) -> tuple[i32, i32, i32, i32]:
    nl.sync_cluster()
    in_bin = i32(0)
    for first in nl.span(0, nl.cluster_size(), 4):  # four reads at a time, since each is slow
        for i in nl.unroll(4):
            theirs = nl.map_shared_rank(bins(), min(i32(first + i), i32(nl.cluster_size() - 1)))[
                nl.thread_index()
            ]
            in_bin = i32(in_bin + theirs * (first + i < nl.cluster_size()))
    located = _locate(in_bin, wanted)
    nl.meet_cluster()  # no block may clear its bins, or leave, while another is reading them
    return located


def held_tally(
    weighting: Weighting, count: int, offset_of: Callable[..., Any], weighs: bool
) -> Any:
    """Make ``tally(row, peak, budget, window, values, start)``, for a lane's `count` values.

    Value i is that of token ``start + offset_of(i)``. It tells whether any was in the window.
    """
    nothing, weight = weighting.nothing, weighting.weight

    @nl.device_function
    def tally(
        row: Row, peak: f32, budget: Budget, window: Window, values: Pointer[f32], start: i32
    ) -> bool:
        # A run of tokens in one bin is added at once, since atomics on one address take turns.
        run_bin, run, nearest = i32(_OUTSIDE), i32(0), u32(0xFFFFFFFF)
        least = f32(0) if budget.scale > f32(0) else f32(1)
        for held in nl.unroll(count):
            value, index = nl.at_least(values[held], f32(nothing)), i32(start + offset_of(held))
            distance, amount = distance_in(window, level_of(value), index), i32(1)
            number = bin_of(window, distance) if distance <= window.width else i32(_OUTSIDE)
            if weighs:
                scaled = nl.fma(weight(value, peak, row.sharpness), budget.scale, least)
                amount = i32(dithered(scaled, index))
            is_same = number == run_bin
            nl.add_in_shared_if(
                nl.shared_address(bins() + run_bin), run, ~is_same & (run_bin != _OUTSIDE)
            )
            run_bin, run = number, i32(amount + (run if is_same else i32(0)))
            nearest = min(nearest, distance)
        nl.add_in_shared_if(nl.shared_address(bins() + run_bin), run, run_bin != _OUTSIDE)
        return nearest <= window.width

    return tally


def exact_cutter(weighting: Weighting, dtype: np.dtype, weighs: bool) -> Callable[..., Any]:
    """Make `exact_cut`, for budgets that count and, if it `weighs`, for any."""
    read_strip = strip_reader(weighting, dtype)
    tally_held = held_tally(weighting, HELD, held_offset, weighs)

    @nl.device_function
    def tally(row: Row, work: Work, peak: f32, budget: Budget, window: Window) -> None:
        clear_bins()
        values, live = held_values(), u32(0)
        for turn, segment in enumerate(my_share(row.segments)):
            for strip in strips_of(row, segment):
                reaches = lane_peak_in(turn)[0] >= lowest_kept(window.low, strip * STRIP)
                if reaches & (work.live_turns[0] >> turn & 1 != 0):
                    read_strip(row, strip, values)
                    if tally_held(row, peak, budget, window, values, lane_start(strip)):
                        live = u32(live | 1 << turn)
        work.live_turns[0] = live

    narrow = narrower(weighting, tally, _locate_in_cluster)

    @nl.device_function
    def exact_cut(row: Row, work: Work, peak: f32, low: i64, budget: Budget) -> tuple[i64, i32]:
        work.live_turns[0] = 0xFFFFFFFF
        return narrow(row, work, peak, low, budget, i32(0))

    return exact_cut
