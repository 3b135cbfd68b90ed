"""Histograms on the GPU, for a block, or a cluster whose blocks read each other's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.ordering import Budget, from_ordinal, lowest_kept, to_ordinal, value_of
from numbakern.sampling.radix_select import (
    U32_MAX,
    Window,
    bin_of,
    distance_in,
    dithered,
    make_radix_select,
)
from numbakern.sampling.rows import TILE, Row, make_read_token, tiles_of
from numbakern.sampling.rows.cuda import (
    HELD,
    WARPS,
    Work,
    fill,
    held_offset,
    held_values,
    lane_max_in,
    lane_start,
    make_tile_reader,
    my_share,
)
from numbakern.sampling.steps import BINS
from numbakern.sampling.weighting import Weighting

#: A spare bin takes what is outside the window, which saves a branch.
bins, _located = nl.shared_array(i32, BINS + 1), nl.shared_array(i32, 3)
_OUTSIDE = -1
#: A lane with more of a tile's tokens in the window goes through them all.
_FEW_HITS, _one_value = 12, nl.local_array(f32, 1)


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
            block = min(i32(first + i), i32(nl.cluster_size() - 1))
            theirs = nl.map_shared_rank(bins(), block)[nl.thread_index()]
            in_bin = i32(in_bin + theirs * (first + i < nl.cluster_size()))
    located = _locate(in_bin, wanted)
    nl.meet_cluster()  # no block may clear its bins, or leave, while another is reading them
    return located


def make_held_histogram(
    weighting: Weighting, count: int, offset_of: Callable[..., Any], weighs: bool
) -> Any:
    """Make ``histogram(row, row_max, budget, window, values, start)``, for a lane's `count` values.

    Value i is that of token ``start + offset_of(i)``. It tells whether any was in the window.
    """
    nothing, weight = weighting.nothing, weighting.weight

    @nl.device_function
    def histogram(
        row: Row, row_max: f32, budget: Budget, window: Window, values: Pointer[f32], start: i32
    ) -> bool:
        # A run of tokens in one bin is added at once, since atomics on one address take turns.
        run_bin, run, nearest = i32(_OUTSIDE), i32(0), u32(U32_MAX)
        least = f32(0) if budget.multiplier > f32(0) else f32(1)
        for held in nl.unroll(count):
            value, index = nl.at_least(values[held], f32(nothing)), i32(start + offset_of(held))
            distance, amount = distance_in(window, to_ordinal(value), index), i32(1)
            number = bin_of(window, distance) if distance <= window.width else i32(_OUTSIDE)
            if weighs:
                scaled = nl.fma(weight(value, row_max, row.scale), budget.multiplier, least)
                amount = i32(dithered(scaled, index))
            is_same = number == run_bin
            nl.add_in_shared_if(
                nl.shared_address(bins() + run_bin), run, ~is_same & (run_bin != _OUTSIDE)
            )
            run_bin, run = number, i32(amount + (run if is_same else i32(0)))
            nearest = min(nearest, distance)
        nl.add_in_shared_if(nl.shared_address(bins() + run_bin), run, run_bin != _OUTSIDE)
        return nearest <= window.width

    return histogram


def make_exact_cut(weighting: Weighting, dtype: np.dtype, weighs: bool) -> Callable[..., Any]:
    """Make `exact_cut`, for budgets that count and, if it `weighs`, for any."""
    read_tile, read_token = make_tile_reader(weighting, dtype), make_read_token(weighting, dtype)
    histogram_held = make_held_histogram(weighting, HELD, held_offset, weighs)
    histogram_one, nothing = (
        make_held_histogram(weighting, 1, held_offset, weighs),
        weighting.nothing,
    )

    @nl.device_function
    def histogram_tile(
        row: Row, row_max: f32, budget: Budget, window: Window, tile: i32, reads: bool
    ) -> bool:
        """A register cannot be picked by a bit's number, so a few hits are read again."""
        values, one, hits = held_values(), _one_value(), u32(0)
        lowest, highest = value_of(window.low), from_ordinal(window.top)
        if reads:
            read_tile(row, tile, values)
        else:
            fill(values, f32(nothing))
        for held in nl.unroll(HELD):
            if (values[held] >= lowest) & (values[held] <= highest):
                hits = u32(hits | 1 << held)
        if nl.ballot(nl.popcount(hits) > _FEW_HITS) or lowest <= f32(nothing):
            return reads and histogram_held(row, row_max, budget, window, values, lane_start(tile))
        is_live = hits != 0
        while nl.ballot(hits):
            index = i32(lane_start(tile) + held_offset(i32(nl.trailing_zeros(hits))))
            one[0], hits = read_token(row, index) if hits else f32(nothing), u32(hits & hits - 1)
            histogram_one(row, row_max, budget, window, one, index)
        return is_live

    @nl.device_function
    def histogram(row: Row, work: Work, row_max: f32, budget: Budget, window: Window) -> None:
        clear_bins()
        live = u32(0)
        for turn, split in enumerate(my_share(row.splits)):
            for tile in tiles_of(row, split):
                reads = lane_max_in(turn)[0] >= lowest_kept(window.low, tile * TILE)
                reads &= work.live_turns[0] >> turn & 1 != 0
                if nl.ballot(reads):
                    is_live = histogram_tile(row, row_max, budget, window, tile, reads)
                    live = u32(live | is_live << turn)
        work.live_turns[0] = live

    radix_select = make_radix_select(weighting, histogram, _locate_in_cluster)

    @nl.device_function
    def exact_cut(row: Row, work: Work, row_max: f32, low: i64, budget: Budget) -> tuple[i64, i32]:
        work.live_turns[0] = U32_MAX
        return radix_select(row, work, row_max, low, budget, i32(0))

    return exact_cut
