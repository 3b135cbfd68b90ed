"""Top-k candidates on the GPU, which the leading block finds alone from the maxima it was sent.

A bucket is one group of each of a split's tiles. Thread t has buckets ``4 t`` to ``4 t + 3`` of
every 1,024, and for a small k merges them all into one. A thread reads half a group of a selected
bucket at a time. Once they are sorted, thread t has candidates ``4 t`` to ``4 t + 3``.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u16, u32
from numbakern.sampling.draw import NEGLIGIBLE
from numbakern.sampling.ordering import (
    FRACTION_BITS,
    Budget,
    from_ordinal,
    index_of,
    lowest_kept,
    to_ordinal,
    value_of,
)
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.radix_select import Window, bin_of, distance_in
from numbakern.sampling.radix_select.cuda import (
    bins,
    clear_bins,
    locate_in_block,
    make_held_histogram,
)
from numbakern.sampling.rows import (
    BUCKET_BITS,
    BUCKETS,
    GROUP,
    MASK_BITS,
    MASK_SHIFT,
    MAX_SPLITS,
    TILE,
    Row,
    split_last,
    split_start,
    storage,
)
from numbakern.sampling.rows.cuda import QUAD, THREADS, WARPS, Work, leads, shared_maxima
from numbakern.sampling.rows.patches import overlay, patches_from
from numbakern.sampling.settings import NO_TOKEN
from numbakern.sampling.softcap import softcap
from numbakern.sampling.steps import MAX_GATHERED
from numbakern.sampling.topk import TopKSteps, make_find_candidates, pick_of_four
from numbakern.sampling.topk.cuda_sort import gathered_indices, make_sort
from numbakern.sampling.weighting import Weighting

_LOAD_BYTES = 16
_HALF_GROUP = GROUP // 2
_gathered_count, _half_group_values = nl.shared_array(i32, 1), nl.local_array(f32, _HALF_GROUP)

_four_values = nl.local_array(f32, 4)
_cut_and_sum = nl.shared_array(i64, 2)
_block_max_again = nl.block_maximum()


@nl.device_function
def selected_buckets() -> Pointer[u16]:
    """They take the place of the upper half of the maxima."""
    return nl.cast(shared_maxima() + MAX_SPLITS * BUCKETS // 2, u16)


@nl.device_function
def _my_buckets(row: Row) -> Iterable[i32]:
    return nl.span(nl.thread_index() * 4, row.splits * BUCKETS, THREADS * 4)


@nl.device_function
def _maxima_at(first: i32) -> tuple[f32, f32, f32, f32]:
    a, b, c, d = nl.load_4_words(shared_maxima() + first)
    return nl.bits_to_float(a), nl.bits_to_float(b), nl.bits_to_float(c), nl.bits_to_float(d)


@nl.device_function
def _merges_buckets(row: Row, k: i32) -> bool:
    return i32(2 * k) <= min(i32(row.splits * (BUCKETS // 4)), i32(THREADS))


def make_lowest_max(nothing: float) -> Callable[..., Any]:
    @nl.device_function
    def lowest_max(row: Row, work: Work, k: i32) -> f32:
        lowest = f32(math.inf)
        if _merges_buckets(row, k):
            highest, best = f32(nothing), i32(0)
            for first in _my_buckets(row):
                a, b, c, d = _maxima_at(first)
                maximum = nl.at_least(nl.at_least(a, b), nl.at_least(c, d))
                highest, best = nl.at_least(highest, maximum), first if maximum > highest else best
            work.merged_bucket[0] = to_ordinal(highest)
            work.merged_bucket[1] = split_last(row, i32(best >> BUCKET_BITS))
            lowest = highest if highest > f32(nothing) else lowest
        else:
            for first in _my_buckets(row):
                maxima = _maxima_at(first)
                for i in nl.unroll(4):
                    lowest = nl.at_most(
                        lowest, maxima[i] if maxima[i] > f32(nothing) else f32(math.inf)
                    )
        return from_ordinal(i32(-nl.block_max(-to_ordinal(lowest), WARPS)))

    return lowest_max


@nl.device_function
def _count(window: Window, ordinal: i32, index: i32) -> None:
    distance = distance_in(window, ordinal, index)
    nl.add_in_shared_if(
        nl.shared_address(bins() + bin_of(window, distance)), 1, distance <= window.width
    )


@nl.device_function
def histogram_buckets(row: Row, work: Work, row_max: f32, budget: Budget, window: Window) -> None:
    clear_bins()
    if _merges_buckets(row, budget.wanted):
        _count(window, work.merged_bucket[0], work.merged_bucket[1])
        return
    for first in _my_buckets(row):
        maxima, last = _maxima_at(first), split_last(row, i32(first >> BUCKET_BITS))
        for i in nl.unroll(4):
            _count(window, to_ordinal(maxima[i]), last)


@nl.device_function
def select_buckets(row: Row, work: Work, cut: i64) -> None:
    chosen = u32(0)
    for first in _my_buckets(row):
        maxima = _maxima_at(first)
        lowest = lowest_kept(cut, split_start(row, i32(first >> BUCKET_BITS)))
        four = u32(0)
        for i in nl.unroll(4):
            four = u32(four | (maxima[i] >= lowest) << i)
        # Four bits for each 1,024 buckets.
        chosen = u32(chosen | four << u32(first >> 8 & 28))
    running, work.selected[0] = nl.block_prefix_count(nl.popcount(chosen), WARPS)
    while chosen:
        bit, chosen = i32(nl.trailing_zeros(chosen)), u32(chosen & chosen - 1)
        running = i32(running - 1)
        selected_buckets()[running] = ((bit >> 2) * THREADS + nl.thread_index()) * 4 + (bit & 3)


@nl.device_function
def _half_group_start(row: Row, work: Work, half: i32) -> i32:
    """In the first tile of its bucket. One past those selected is past the row."""
    if half >> 1 >= work.selected[0]:
        return row.length
    number = i32(selected_buckets()[half >> 1])
    in_tile = (number & BUCKETS - 1) * GROUP + (half & 1) * _HALF_GROUP
    return i32(split_start(row, i32(number >> BUCKET_BITS)) + in_tile)


def _make_read_half_group(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read(row, start, values)``. Tokens that cannot be drawn are `nothing`, or lower."""
    (stored, widen), nothing = storage(dtype), weighting.nothing
    per_word = 4 // dtype.itemsize

    @nl.device_function
    def read(row: Row, start: i32, values: Pointer[f32]) -> None:
        source, left = nl.cast(row.values, stored) + start, i32(row.length - start)
        if (nl.address_of(row.values) & _LOAD_BYTES - 1 == 0) & (left >= _HALF_GROUP):
            for load in nl.unroll(_HALF_GROUP // 4 // per_word):
                words = nl.load_4_words(source + load * 4 * per_word)
                for i in nl.unroll(4 * per_word):
                    word = words[i // per_word] >> 16 * (i % per_word)
                    values[load * 4 * per_word + i] = widen(u32(word))
        else:
            for i in nl.unroll(_HALF_GROUP):
                values[i] = widen(source[i]) if i < left else f32(nothing)
        if row.softcap:
            for i in nl.unroll(_HALF_GROUP):
                values[i] = softcap(values[i], row.softcap)
        if nl.address_of(row.patches) and left > 0:
            for quad in nl.unroll(_HALF_GROUP // QUAD):
                patched, replacements = patches_from(row.patches, i32(start + quad * QUAD))
                overlay(values + quad * QUAD, QUAD, patched, replacements, patched)
        if nl.address_of(row.allowed) and left > 0:
            bits = u32(row.allowed[start >> MASK_SHIFT] >> (start & MASK_BITS - 1))
            for i in nl.unroll(_HALF_GROUP):
                values[i] = values[i] if bits & 1 << i else f32(nothing)

    return read


def make_top_k(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_half_group, nothing = _make_read_half_group(weighting, dtype), weighting.nothing
    histogram_half_group = make_held_histogram(
        weighting, _HALF_GROUP, nl.device_function(lambda i: i), weighs=False
    )

    @nl.device_function
    def histogram_tokens(
        row: Row, work: Work, row_max: f32, budget: Budget, window: Window
    ) -> None:
        clear_bins()
        values = _half_group_values()
        for half in nl.span(nl.thread_index(), 2 * work.selected[0], THREADS):
            first = _half_group_start(row, work, half)
            for start in nl.span(first, first + row.tiles * TILE, TILE):
                read_half_group(row, start, values)
                histogram_half_group(row, row_max, budget, window, values, start)

    @nl.device_function
    def hits_among(row: Row, values: Pointer[f32], start: i32, cut: i64) -> u32:
        """A bit for each token that `cut` may keep. The bits add up in a float's last places."""
        lowest, even, odd = lowest_kept(cut, start), f32(2**FRACTION_BITS), f32(0)
        for i in nl.unroll(_HALF_GROUP // 2):
            even = nl.fma(nl.one_if_at_least(values[2 * i], lowest), f32(1 << 2 * i), even)
            odd = nl.fma(nl.one_if_at_least(values[2 * i + 1], lowest), f32(2 << 2 * i), odd)
        in_row = u32((1 << max(min(i32(row.length - start), i32(_HALF_GROUP)), i32(0))) - 1)
        return in_row if lowest <= f32(nothing) else u32(nl.float_bits(even + odd) & in_row)

    @nl.device_function
    def gather(row: Row, work: Work, cut: i64) -> i32:
        """It lists indices, since a register cannot be picked by a bit's number."""
        count, values = _gathered_count(), _half_group_values()
        if nl.thread_index() == 0:
            count[0] = 0
        nl.sync_block()
        for in_split in nl.span(0, row.tiles * TILE, TILE):
            following = i32(_half_group_start(row, work, nl.thread_index()) + in_split)
            read_half_group(row, following, values)
            for half in nl.span(nl.thread_index(), 2 * work.selected[0], THREADS):
                start, hits = following, hits_among(row, values, following, cut)
                following = i32(_half_group_start(row, work, i32(half + THREADS)) + in_split)
                if following < row.length:  # memory answers while these hits are listed
                    read_half_group(row, following, values)
                at = i32(nl.atomic_add(count, nl.popcount(hits)) + nl.popcount(hits))
                if at > MAX_GATHERED:
                    break
                while hits:
                    at, bit = i32(at - 1), i32(31 - nl.leading_zeros(hits))
                    gathered_indices()[at], hits = start + bit, u32(hits ^ 1 << bit)
        nl.sync_block()
        return count[0]

    lowest_max, sort = make_lowest_max(nothing), make_sort(weighting, dtype)
    steps = TopKSteps(
        lowest_max,
        histogram_buckets,
        histogram_tokens,
        locate_in_block,
        select_buckets,
        gather,
        sort,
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
    ) -> i32:
        weights = _four_values()
        before, kept, total = keep_mine(row, keys, count, floor, top_p, whole, weights)
        rank = nl.thread_index() * 4 + pick_of_four(
            weights[0], weights[1], weights[2], weights[3], uniforms[1]
        )
        is_reached = (kept > f32(NEGLIGIBLE) * total) & (before <= uniforms[0] * total)
        rank = nl.block_max(rank if is_reached else 0, WARPS)
        return index_of(keys[rank]) if count else i32(NO_TOKEN)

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
