"""Top-k candidates on the GPU, which the leading block finds alone from the maxima it was sent.

Once they are sorted, thread t has candidates ``4 t`` to ``4 t + 3``.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.draw import NEGLIGIBLE
from numbakern.sampling.ordering import index_of, value_of
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.radix_select.cuda import locate_in_block
from numbakern.sampling.rows import Row, residual
from numbakern.sampling.rows.cuda import WARPS, Work, leads
from numbakern.sampling.settings import NO_TOKEN
from numbakern.sampling.topk import TopKSteps, make_find_candidates, pick_of_four
from numbakern.sampling.topk.cuda_buckets import (
    histogram_buckets,
    make_lowest_max,
    select_buckets,
    select_by_guess,
)
from numbakern.sampling.topk.cuda_gather import make_token_steps
from numbakern.sampling.topk.cuda_sort import make_sort
from numbakern.sampling.weighting import Weighting

_four_values = nl.local_array(f32, 4)
_cut_and_sum = nl.shared_array(i64, 2)
_block_max_again = nl.block_maximum()


def make_top_k(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    histogram_tokens, gather = make_token_steps(weighting, dtype)
    steps = TopKSteps(
        select_by_guess,
        make_lowest_max(weighting.nothing),
        histogram_buckets,
        histogram_tokens,
        locate_in_block,
        select_buckets,
        gather,
        make_sort(weighting, dtype),
    )
    return make_find_candidates(weighting, steps)


@functools.cache
def make_candidate_steps(weighting: Weighting) -> tuple[Any, Any, Any]:
    """Make `draw_candidate`, `filter_candidates` and `candidates_cut`."""
    nothing, weight = weighting.nothing, weighting.weight

    @nl.device_function
    def weigh_mine(
        row: Row, keys: Pointer[i64], count: i32, values: Pointer[f32], weights: Pointer[f32]
    ) -> f32:
        for i in nl.unroll(4):
            rank = i32(nl.thread_index() * 4 + i)
            key = keys[rank]
            values[i] = value_of(key) if rank < count else f32(nothing)
            weights[i] = weight(values[i], value_of(keys[0]), row.scale)
        return weights[0] + weights[1] + weights[2] + weights[3]

    @nl.device_function
    def keep_mine(
        row: Row,
        keys: Pointer[i64],
        count: i32,
        floor: f32,
        top_p: f32,
        whole: f32,
        weights: Pointer[f32],
    ) -> tuple[f32, f32, f32]:
        """Zero those dropped. Give the weight before this thread's, what it keeps, and all kept."""
        values = _four_values()
        mine = weigh_mine(row, keys, count, values, weights)
        running, candidates_sum = nl.block_prefix_sum(mine, WARPS)
        budget = nl.multiply_unfused(top_p, whole if whole else candidates_sum)
        budget, before = budget if top_p < f32(1) else f32(math.inf), running - mine
        ahead, kept = before, f32(0)
        for i in nl.unroll(4):
            stays = (values[i] >= floor) & ((ahead < budget) | (nl.thread_index() * 4 + i == 0))
            ahead += weights[i]
            weights[i] = weights[i] if stays else f32(0)
            kept += weights[i]
        total = nl.bits_to_float(
            _block_max_again(nl.float_bits(before + kept if kept else kept), WARPS)
        )
        return before, kept, total

    @nl.device_function
    def filter_candidates(
        row: Row, keys: Pointer[i64], count: i32, floor: f32, top_p: f32, whole: f32
    ) -> tuple[i64, f32]:
        weights, last = _four_values(), i32(0)
        total = keep_mine(row, keys, count, floor, top_p, whole, weights)[2]
        for i in nl.unroll(4):
            last = i32(nl.thread_index() * 4 + i) if weights[i] > f32(0) else last
        return keys[nl.block_max(last, WARPS)], total

    @nl.device_function
    def draw_candidate(
        row: Row,
        keys: Pointer[i64],
        count: i32,
        floor: f32,
        top_p: f32,
        whole: f32,
        uniforms: Uniforms,
        draft: nl.Floats,
    ) -> i32:
        weights = _four_values()
        before, kept, total = keep_mine(row, keys, count, floor, top_p, whole, weights)
        if not count:
            return i32(NO_TOKEN)
        if nl.address_of(draft.data):
            for i in nl.unroll(4):  # the first token stands in for those with no weight
                index = index_of(keys[nl.thread_index() * 4 + i]) if weights[i] else i32(0)
                weights[i] = residual(weights[i], f32(1) / total, draft, index)
            kept = weights[0] + weights[1] + weights[2] + weights[3]
            running, total = nl.block_prefix_sum(kept, WARPS)
            before = running - kept
        rank = nl.thread_index() * 4 + pick_of_four(
            weights[0], weights[1], weights[2], weights[3], uniforms[1]
        )
        is_reached = (kept > f32(NEGLIGIBLE) * total) & (before <= uniforms[0] * total)
        rank = nl.block_max(rank if is_reached else 0, WARPS)
        return index_of(keys[rank]) if total > f32(0) else i32(NO_TOKEN)

    @nl.device_function
    def candidates_cut(row: Row, work: Work, keys: Pointer[i64], count: i32) -> tuple[i64, f32]:
        if leads():
            mine = weigh_mine(row, keys, count, _four_values(), _four_values())
            total, cut = nl.block_sum(mine, WARPS), keys[max(count - 1, 0)]
            if nl.thread_index() < nl.cluster_size():
                words = i32(cut), i32(cut >> 32), nl.float_bits(total), i32(0)
                nl.cluster_send_4_words(1, nl.thread_index(), _cut_and_sum(), words)
        nl.cluster_receive(1, 4)
        return _cut_and_sum()[0], nl.cast(_cut_and_sum(), f32)[2]

    return draw_candidate, filter_candidates, candidates_cut
