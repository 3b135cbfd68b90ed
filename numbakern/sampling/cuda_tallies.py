"""Histograms of keys on the GPU, for one block or for a cluster, whose blocks read each other's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime.cuda.collectives import (
    cluster_size,
    in_block,
    meet_cluster,
    running_count,
    sync_cluster,
)
from numbakern.runtime.cuda.ptx import (
    add_in_shared_if,
    shared_address,
    shared_array,
    sync_block,
    thread_number,
)
from numbakern.runtime.language import (
    Pointer,
    at_least,
    f32,
    fma,
    helper,
    i32,
    i64,
    u32,
)
from numbakern.runtime.unrolling import span, unroll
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

bins, _located = shared_array(i32, BINS), shared_array(i32, 3)
_OUTSIDE = -1


@helper
def clear_bins() -> None:
    bins()[thread_number()] = 0
    sync_block()


@helper
def _locate(in_bin: i32, wanted: i32) -> tuple[i32, i32, i32, i32]:
    running, whole = running_count(in_bin, WARPS)
    located = _located()
    if running - in_bin < wanted <= running:
        located[0], located[1], located[2] = thread_number(), running - in_bin, running
    sync_block()
    return whole, located[0], located[1], located[2]


@helper
def locate_in_block(work: Work, wanted: i32) -> tuple[i32, i32, i32, i32]:
    sync_block()
    return _locate(bins()[thread_number()], wanted)


@helper
def _locate_in_cluster(work: Work, wanted: i32) -> tuple[i32, i32, i32, i32]:
    sync_cluster()
    in_bin = i32(0)
    for first in span(0, cluster_size(), 4):  # four reads at a time, since each is slow
        for i in unroll(4):
            theirs = in_block(bins(), min(i32(first + i), i32(cluster_size() - 1)))[thread_number()]
            in_bin = i32(in_bin + theirs * (first + i < cluster_size()))
    located = _locate(in_bin, wanted)
    meet_cluster()  # no block may clear its bins, or leave, while another is reading them
    return located


def held_tally(
    weighting: Weighting, count: int, offset_of: Callable[..., Any], weighs: bool
) -> Any:
    """Make ``tally(row, peak, budget, window, values, start)``, for a lane's `count` values.

    Value i is that of token ``start + offset_of(i)``. It tells whether any was in the window.
    """
    nothing, weight = weighting.nothing, weighting.weight

    @helper
    def tally(
        row: Row, peak: f32, budget: Budget, window: Window, values: Pointer[f32], start: i32
    ) -> bool:
        # A run of tokens in one bin is added at once, since atomics on one address take turns.
        run_bin, run, nearest = i32(_OUTSIDE), i32(0), u32(0xFFFFFFFF)
        least = f32(0) if budget.scale > f32(0) else f32(1)
        for held in unroll(count):
            value, index = at_least(values[held], f32(nothing)), i32(start + offset_of(held))
            distance, amount = distance_in(window, level_of(value), index), i32(1)
            number = bin_of(window, distance) if distance <= window.width else i32(_OUTSIDE)
            if weighs:
                scaled = fma(weight(value, peak, row.sharpness), budget.scale, least)
                amount = i32(dithered(scaled, index))
            is_same = number == run_bin
            add_in_shared_if(
                shared_address(bins() + run_bin), run, ~is_same & (run_bin != _OUTSIDE)
            )
            run_bin, run = number, i32(amount + (run if is_same else i32(0)))
            nearest = min(nearest, distance)
        add_in_shared_if(shared_address(bins() + run_bin), run, run_bin != _OUTSIDE)
        return nearest <= window.width

    return tally


def exact_cutter(weighting: Weighting, dtype: np.dtype, weighs: bool) -> Callable[..., Any]:
    """Make `exact_cut`, for budgets that count and, if it `weighs`, for any."""
    read_strip = strip_reader(weighting, dtype)
    tally_held = held_tally(weighting, HELD, held_offset, weighs)

    @helper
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

    @helper
    def exact_cut(row: Row, work: Work, peak: f32, low: i64, budget: Budget) -> tuple[i64, i32]:
        work.live_turns[0] = 0xFFFFFFFF
        return narrow(row, work, peak, low, budget, i32(0))

    return exact_cut
