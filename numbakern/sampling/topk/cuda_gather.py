"""Reading the selected buckets again, in the leading block of a cluster.

Eight lanes share a group, a quad each, so that a warp's loads touch few cache lines. In a round,
the block reads one tile's group of up to `THREADS` buckets.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
from numbakern.sampling.ordering import Budget, lowest_kept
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
from numbakern.sampling.rows.cuda import (
    HELD,
    QUAD,
    QUADS,
    THREADS,
    Work,
    bits_reaching,
    fill,
    held_values,
    make_read_quad,
)
from numbakern.sampling.rows.patches import overlay, patches_from
from numbakern.sampling.softcap import softcap
from numbakern.sampling.steps import MAX_GATHERED
from numbakern.sampling.topk.cuda_buckets import selected_buckets
from numbakern.sampling.topk.cuda_sort import gathered_indices
from numbakern.sampling.weighting import Weighting

#: The buckets of which the block reads a quad each with one load.
_BUCKETS_AT_ONCE = THREADS // QUADS
_gathered_count, _held_starts = nl.shared_array(i32, 1), nl.local_array(i32, QUADS)


@nl.device_function
def _quad_start(row: Row, first: i32, quad: i32, in_split: i32) -> i32:
    """For the round that begins with the selected bucket `first`."""
    mine = selected_buckets() + i32(first + (nl.thread_index() >> 3))
    number = i32(mine[i32(quad * _BUCKETS_AT_ONCE)])
    in_tile = (number & BUCKETS - 1) * GROUP + (nl.thread_index() & QUADS - 1) * QUAD
    return i32(split_start(row, i32(number >> BUCKET_BITS)) + in_split + in_tile)


@nl.device_function
def _adjust(row: Row, starts: Pointer[i32], values: Pointer[f32], nothing: f32) -> None:
    if row.softcap:
        for held in nl.unroll(HELD):
            values[held] = softcap(values[held], row.softcap)
    if nl.address_of(row.patches):
        for quad in nl.unroll(QUADS):
            bits, replacements = patches_from(
                row.patches, starts[quad] if starts[quad] < row.length else i32(0)
            )
            overlay(values + quad * QUAD, QUAD, bits, replacements, bits)
    if nl.address_of(row.allowed):
        for quad in nl.unroll(QUADS):
            start = starts[quad]
            word = row.allowed[start >> MASK_SHIFT] if start < row.length else u32(0)
            for i in nl.unroll(QUAD):
                if u32(word >> (start & MASK_BITS - 1)) & 1 << i == 0:
                    values[quad * QUAD + i] = nothing


def _make_read_round(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read_round(row, first, left, in_split, starts, values)``, for `left` buckets at most.

    Tokens that cannot be drawn are `nothing`, or lower. Past the row's end, values are arbitrary.
    """
    (stored, widen), nothing = storage(dtype), weighting.nothing
    read_quad, quad_bytes = make_read_quad(dtype), QUAD * dtype.itemsize

    @nl.device_function
    def read_round(
        row: Row, first: i32, left: i32, in_split: i32, starts: Pointer[i32], values: Pointer[f32]
    ) -> None:
        source, mine = nl.cast(row.values, stored), i32(left - (nl.thread_index() >> 3))
        for quad in nl.unroll(QUADS):
            start = _quad_start(row, first, i32(quad), in_split)
            starts[quad] = start if i32(quad * _BUCKETS_AT_ONCE) < mine else row.length
        fill(values, f32(nothing))
        if nl.address_of(source) & quad_bytes - 1 == 0 and row.length & QUAD - 1 == 0:
            for quad in nl.unroll(QUADS):
                if starts[quad] < row.length:
                    read_quad(source + starts[quad], values + quad * QUAD)
        else:
            for held in nl.unroll(HELD):
                index = i32(starts[held // QUAD] + held % QUAD)
                if index < row.length:
                    values[held] = widen(source[index])
        _adjust(row, starts, values, f32(nothing))

    return read_round


def make_token_steps(weighting: Weighting, dtype: np.dtype) -> tuple[Any, Any]:
    """Make `histogram_tokens` and `gather`."""
    read_round, nothing = _make_read_round(weighting, dtype), weighting.nothing
    histogram_quad = make_held_histogram(weighting, QUAD, weighs=False)

    @nl.device_function
    def histogram_tokens(
        row: Row, work: Work, row_max: f32, budget: Budget, window: Window
    ) -> None:
        clear_bins()
        starts, values = _held_starts(), held_values()
        for in_split in nl.span(0, row.tiles * TILE, TILE):
            for first in nl.span(0, work.selected[0], THREADS):
                read_round(row, first, i32(work.selected[0] - first), in_split, starts, values)
                for quad in nl.unroll(QUADS):
                    if starts[quad] < row.length:
                        histogram_quad(
                            row, row_max, budget, window, values + quad * QUAD, starts[quad]
                        )

    @nl.device_function
    def hits_among(
        row: Row, starts: Pointer[i32], values: Pointer[f32], left: i32, cut: i64
    ) -> u32:
        """A bit for each token that `cut` may keep."""
        hits = u32(0)
        for quad in nl.unroll(QUADS):
            if i32(quad * _BUCKETS_AT_ONCE) >= left:
                break
            lowest = lowest_kept(cut, starts[quad])
            in_row = u32((1 << max(min(i32(row.length - starts[quad]), i32(QUAD)), i32(0))) - 1)
            bits = in_row if lowest <= f32(nothing) else bits_reaching(values + quad * QUAD, lowest)
            hits = u32(hits | (bits & in_row) << quad * QUAD)
        return hits

    @nl.device_function
    def gather(row: Row, work: Work, cut: i64) -> i32:
        """It lists indices, since a register cannot be picked by a bit's number."""
        count, starts, values = _gathered_count(), _held_starts(), held_values()
        if nl.thread_index() == 0:
            count[0] = 0
        nl.sync_block()
        for in_split in nl.span(0, row.tiles * TILE, TILE):
            for first in nl.span(0, work.selected[0], THREADS):
                left = i32(work.selected[0] - first)
                read_round(row, first, left, in_split, starts, values)
                hits = hits_among(row, starts, values, left, cut)
                at = i32(nl.atomic_add(count, nl.popcount(hits)) + nl.popcount(hits))
                if nl.ballot(at > MAX_GATHERED):
                    break
                while hits:
                    at, bit = i32(at - 1), i32(31 - nl.leading_zeros(hits))
                    index = _quad_start(row, first, i32(bit >> 2), in_split) + (bit & QUAD - 1)
                    gathered_indices()[at], hits = index, u32(hits ^ 1 << bit)
        nl.sync_block()
        return count[0]

    return histogram_tokens, gather
