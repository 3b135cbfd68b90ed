"""What a block does with a sorted shortlist. Thread t has the tokens ranked 4 t to 4 t + 3."""

import math
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.cuda_strips import WARPS, Work, leads
from numbakern.sampling.ordering import index_of, value_of
from numbakern.sampling.passes import NEGLIGIBLE, NO_TOKEN
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.rows import Row
from numbakern.sampling.shortlist import pick_of_four
from numbakern.sampling.weighting import Weighting

_four_values = nl.local_array(f32, 4)
_cut_and_mass = nl.shared_array(i64, 2)
_block_max_again = nl.block_maximum()


def list_users(weighting: Weighting) -> tuple[Any, Any]:
    """Make `pick_listed` and `listed_cut`."""
    nothing, weight = weighting.nothing, weighting.weight

    @nl.device_function
    def weigh_mine(
        row: Row, listed: Pointer[i64], count: i32, values: Pointer[f32], weights: Pointer[f32]
    ) -> f32:
        for i in nl.unroll(4):
            rank = i32(nl.thread_index() * 4 + i)
            key = listed[rank]
            values[i] = value_of(key) if rank < count else f32(nothing)
            weights[i] = weight(values[i], value_of(listed[0]), row.sharpness)
        return weights[0] + weights[1] + weights[2] + weights[3]

    @nl.device_function
    def pick_listed(
        row: Row,
        listed: Pointer[i64],
        count: i32,
        floor: f32,
        top_p: f32,
        whole: f32,
        uniforms: Uniforms,
    ) -> i32:
        values, weights = _four_values(), _four_values()
        mine = weigh_mine(row, listed, count, values, weights)
        running, listed_mass = nl.block_prefix_sum(mine, WARPS)
        budget = nl.multiply_unfused(top_p, whole if whole else listed_mass)
        budget, before = budget if top_p < f32(1) else f32(math.inf), running - mine
        ahead, kept = before, f32(0)
        for i in nl.unroll(4):
            stays = (values[i] >= floor) & ((ahead < budget) | (nl.thread_index() * 4 + i == 0))
            ahead += weights[i]
            weights[i] = weights[i] if stays else f32(0)
            kept += weights[i]
        mass = nl.bits_to_float(
            _block_max_again(nl.float_bits(before + kept if kept else kept), WARPS)
        )
        rank = nl.thread_index() * 4 + pick_of_four(
            weights[0], weights[1], weights[2], weights[3], uniforms[1]
        )
        is_reached = (kept > f32(NEGLIGIBLE) * mass) & (before <= uniforms[0] * mass)
        rank = nl.block_max(rank if is_reached else 0, WARPS)
        return index_of(listed[rank]) if count else i32(NO_TOKEN)

    @nl.device_function
    def listed_cut(row: Row, work: Work, listed: Pointer[i64], count: i32) -> tuple[i64, f32]:
        if leads():
            mine = weigh_mine(row, listed, count, _four_values(), _four_values())
            mass, cut = nl.block_sum(mine, WARPS), listed[max(count - 1, 0)]
            if nl.thread_index() < nl.cluster_size():
                words = i32(cut), i32(cut >> 32), nl.float_bits(mass), i32(0)
                nl.cluster_send_4_words(1, nl.thread_index(), _cut_and_mass(), words)
        nl.cluster_receive(1, 4)
        return _cut_and_mass()[0], nl.cast(_cut_and_mass(), f32)[2]

    return pick_listed, listed_cut
