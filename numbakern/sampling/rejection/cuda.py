"""Attempts on the GPU. Warps draw the proposals, and lane j of every warp then holds proposal j.

Only a *contender*, a proposal ahead of all earlier ones, can be the first to pass. One pass adds up
what is ahead of each. Every block decides from the same messages, so they all agree.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32, i64, u32
from numbakern.sampling.ordering import Budget, cut_at, index_of, lowest_kept, value_of
from numbakern.sampling.radix_select import dithered
from numbakern.sampling.reduce.cuda import (
    count_from,
    make_sum_weights,
    round_of,
    send_split,
    take_sums,
)
from numbakern.sampling.rejection import MAX_PROPOSALS
from numbakern.sampling.rows import TILE, TILE_BITS, Row, tiles_of
from numbakern.sampling.rows.cuda import (
    LARGEST_CLUSTER,
    THREADS,
    WARPS,
    Work,
    drop_late_ties,
    fill,
    held_values,
    lane_max_in,
    make_tile_reader,
    my_share,
)
from numbakern.sampling.settings import NO_TOKEN, Draws, uniforms_for
from numbakern.sampling.weighting import Weighting

_proposals, _warp_totals = nl.shared_array(i64, MAX_PROPOSALS), nl.shared_array(i32, THREADS)
_block_totals = nl.shared_array(i32, 2 * LARGEST_CLUSTER * nl.WARP)


@nl.device_function
def _exchange(work: Work, contenders: u32, total: i32, splits: i32) -> i32:
    """Add up each contender's total over the cluster, and wait for that many splits' sums."""
    _warp_totals()[nl.thread_index()] = total
    nl.sync_block()
    inbox = _block_totals() + i32(
        (work.reductions[0] & 1) * LARGEST_CLUSTER * nl.WARP + nl.lane_index()
    )
    total = i32(0)
    for warp in nl.unroll(WARPS):
        total = i32(total + _warp_totals()[warp * nl.WARP + nl.lane_index()])
    if contenders >> nl.lane_index() & 1:
        for block in nl.span(nl.warp_index(), nl.cluster_size(), WARPS):
            nl.cluster_send_1_word(
                round_of(work), block, inbox + nl.cluster_rank() * nl.WARP, (total,)
            )
    nl.cluster_receive(
        round_of(work), i32(2 * splits + nl.popcount(contenders) * nl.cluster_size())
    )
    total = i32(0)
    for block in nl.unroll(LARGEST_CLUSTER):
        total = i32(total + inbox[block * nl.WARP] * (block < nl.cluster_size()))
    return total


@nl.device_function
def _take_sums(work: Work) -> None:
    take_sums(work)
    nl.sync_block()  # before the next reduction writes the warps' totals


def make_rejection(
    weighting: Weighting, dtype: np.dtype, draw: Callable[..., Any]
) -> tuple[Any, Any, Any]:
    """Make `sum_kept`, `fits` and `attempt`."""
    read_tile, nothing = make_tile_reader(weighting, dtype, is_last=True), weighting.nothing
    sum_weights = make_sum_weights(weighting, True)

    @nl.device_function
    def judge(
        row: Row, work: Work, row_max: f32, cuts: i64, contenders: u32, multiplier: f32, sums: bool
    ) -> i32:
        """Each contender's lane has a cut and gets what it keeps. Any `sums` are by the last."""
        values, total = held_values(), i32(0)
        for turn, split in enumerate(my_share(row.splits)):
            split_sum, lane_max = f32(0), lane_max_in(turn)[0]
            for tile in tiles_of(row, split):
                my_lowest = lowest_kept(cuts, tile * TILE)
                reads = lane_max >= nl.shuffle(my_lowest, 0)
                if not nl.ballot(reads):
                    continue
                if reads:
                    read_tile(row, tile, values)
                else:
                    fill(values, f32(nothing))
                left, in_tile = contenders, nl.ballot(index_of(cuts) >> TILE_BITS == tile)
                while left:
                    contender, left = i32(nl.trailing_zeros(left)), u32(left & left - 1)
                    lowest = nl.shuffle(my_lowest, contender)
                    if in_tile >> contender & 1:
                        drop_late_ties(values, tile, nl.shuffle(cuts, contender), f32(nothing))
                    kept = f32(0)
                    if (multiplier > f32(0)) | (left == 0):
                        kept = sum_weights(values, row_max, row.scale, lowest)
                    scaled = (
                        kept * multiplier if multiplier > f32(0) else count_from(values, lowest)
                    )
                    amount = nl.warp_integer_sum(
                        i32(dithered(scaled, i32(tile * nl.WARP + nl.lane_index())))
                    )
                    total = i32(total + amount * (nl.lane_index() == contender))
                    split_sum += f32(0) if left else kept
            if sums:
                send_split(work, split, nl.warp_sum(split_sum), row_max, True)
        return _exchange(work, contenders, total, row.splits if sums else i32(0))

    @nl.device_function
    def sum_kept(row: Row, work: Work, row_max: f32, cut: i64) -> None:
        judge(row, work, row_max, cut, u32(1), f32(1), True)
        _take_sums(work)

    @nl.device_function
    def fits(row: Row, work: Work, row_max: f32, cut: i64, budget: Budget) -> bool:
        if budget.wanted == 0:
            return True
        total = judge(row, work, row_max, cut, u32(1), budget.multiplier, False)
        work.reductions[0] += 1
        nl.sync_block()  # as in `_take_sums`
        return nl.shuffle(total, 0) < budget.wanted

    @nl.device_function
    def attempt(
        row: Row,
        work: Work,
        row_max: f32,
        cut: i64,
        floor: f32,
        budget: Budget,
        draws: Draws,
        output: i64,
        numbers: tuple[i32, i32],
    ) -> tuple[i32, i64]:
        first, count = numbers[0], i32(numbers[1] - numbers[0])
        round_number = i32(u32(first) // u32(MAX_PROPOSALS) * 2 + 1)
        for mine in my_share(count):
            key = draw(row, work, row_max, cut, uniforms_for(draws, output, first + mine))
            if nl.lane_index() < nl.cluster_size():
                words = i32(key), i32(key >> 32)
                nl.cluster_send_2_words(round_number, nl.lane_index(), _proposals() + mine, words)
        nl.cluster_receive(round_number, i32(2 * count))
        key = _proposals()[min(nl.lane_index(), i32(count - 1))]
        is_accepted = value_of(key) >= floor
        is_judged = budget.wanted != 0 or nl.ballot(is_accepted) == 0
        if is_judged:
            ahead = max(key + 1, cut_at(floor), cut)
            highest = nl.warp_prefix_max(ahead)
            is_contender = (ahead > nl.shuffle_up(highest, 1)) | (nl.lane_index() == 0)
            total = judge(
                row, work, row_max, ahead, nl.ballot(is_contender), budget.multiplier, True
            )
            is_accepted &= is_contender & (total < budget.wanted)
            cut = nl.shuffle(highest, nl.WARP - 1)
        accepted = nl.ballot(is_accepted)
        if accepted:
            work.reductions[0] += is_judged  # its round is over, though nobody wants the sums
            return nl.shuffle(index_of(key), nl.trailing_zeros(accepted)), cut
        _take_sums(work)
        return i32(NO_TOKEN), cut

    return sum_kept, fits, attempt
