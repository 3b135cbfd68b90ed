"""Reading the selected buckets again, in the leading block of a cluster.

A thread reads half a group at a time. A quad each would coalesce, but takes more instructions.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.ordering import FRACTION_BITS, Budget, lowest_kept
from numbakern.sampling.radix_select import Window
from numbakern.sampling.radix_select.cuda import clear_bins, make_held_histogram
from numbakern.sampling.rows import (
    BUCKET_BITS,
    BUCKETS,
    GROUP,
    MASK_BITS,
    MASK_SHIFT,
    TILE,
    Row,
    split_start,
    storage,
)
from numbakern.sampling.rows.cuda import QUAD, THREADS, Work
from numbakern.sampling.rows.patches import overlay, patches_from
from numbakern.sampling.softcap import softcap
from numbakern.sampling.steps import MAX_GATHERED
from numbakern.sampling.topk.cuda_buckets import selected_buckets
from numbakern.sampling.topk.cuda_sort import gathered_indices
from numbakern.sampling.weighting import Weighting

_LOAD_BYTES = 16
_HALF_GROUP = GROUP // 2
_gathered_count, _half_group_values = nl.shared_array(i32, 1), nl.local_array(f32, _HALF_GROUP)


@nl.device_function
def _my_halves(work: Work) -> Iterable[i32]:
    """Those of the warp's first lane."""
    return nl.span(nl.uniform_warp_index() * nl.WARP, 2 * work.selected[0], THREADS)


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


def make_token_steps(weighting: Weighting, dtype: np.dtype) -> tuple[Any, Any]:
    """Make `histogram_tokens` and `gather`."""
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
        for half in _my_halves(work):
            first = _half_group_start(row, work, i32(half + nl.lane_index()))
            for in_split in nl.span(0, row.tiles * TILE, TILE):
                start = i32(first + in_split)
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
            for half in _my_halves(work):
                start, hits = following, hits_among(row, values, following, cut)
                following = _half_group_start(row, work, i32(half + nl.lane_index() + THREADS))
                following = i32(following + in_split)
                if following < row.length:  # memory answers while these hits are listed
                    read_half_group(row, following, values)
                at = i32(nl.atomic_add(count, nl.popcount(hits)) + nl.popcount(hits))
                if nl.ballot(at > MAX_GATHERED):
                    break
                while hits:
                    at, bit = i32(at - 1), i32(31 - nl.leading_zeros(hits))
                    gathered_indices()[at], hits = start + bit, u32(hits ^ 1 << bit)
        nl.sync_block()
        return count[0]

    return histogram_tokens, gather
