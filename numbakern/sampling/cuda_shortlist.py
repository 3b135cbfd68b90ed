"""A shortlist on the GPU, which the leading block makes alone from the peaks it was sent.

A thread reads a *piece*, half a line of a selected class, at a time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime.cuda.ptx import (
    load_4_words,
    one_if_at_least,
    shared_array,
    sync_block,
    thread_number,
)
from numbakern.runtime.language import (
    Pointer,
    address_of,
    atomic_add,
    cast,
    count_ones,
    f32,
    float_bits,
    fma,
    helper,
    i32,
    i64,
    leading_zeros,
    local_array,
    u32,
)
from numbakern.runtime.unrolling import span, unroll
from numbakern.sampling.cuda_classes import (
    lowest_peak_finder,
    select,
    selected_classes,
    tally_groups,
)
from numbakern.sampling.cuda_sort import gathered_indices, sorter
from numbakern.sampling.cuda_strips import THREADS, Work
from numbakern.sampling.cuda_tallies import clear_bins, held_tally, locate_in_block
from numbakern.sampling.narrowing import Window
from numbakern.sampling.ordering import lowest_kept
from numbakern.sampling.passes import Budget
from numbakern.sampling.rows import CLASSES, LINE, STRIP, Row, segment_start, storage
from numbakern.sampling.shortlist import (
    MOST_GATHERED,
    Listing,
    shortlister,
)
from numbakern.sampling.weighting import Weighting

_PIECE = LINE // 2
_gathered_count, _piece_values = shared_array(i32, 1), local_array(f32, _PIECE)


@helper
def _piece_start(row: Row, work: Work, piece: i32) -> i32:
    """In the first strip of its class. One past those selected is past the row."""
    if piece >> 1 >= work.selected[0]:
        return row.length
    number = i32(selected_classes()[piece >> 1])
    in_strip = (number & CLASSES - 1) * LINE + (piece & 1) * _PIECE
    return i32(segment_start(row, i32(number >> 5)) + in_strip)


def _piece_reader(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    """Make ``read(row, start, values)``. Tokens that cannot be drawn are `nothing`, or lower."""
    (stored, widen), nothing = storage(dtype), weighting.nothing
    per_word = 4 // dtype.itemsize

    @helper
    def read(row: Row, start: i32, values: Pointer[f32]) -> None:
        source, left = cast(row.values, stored) + start, i32(row.length - start)
        if (address_of(row.values) & 15 == 0) & (left >= _PIECE):
            for load in unroll(_PIECE // 4 // per_word):
                words = load_4_words(source + load * 4 * per_word)
                for i in unroll(4 * per_word):
                    word = words[i // per_word] >> 16 * (i % per_word)
                    values[load * 4 * per_word + i] = widen(u32(word))
        else:
            for i in unroll(_PIECE):
                values[i] = widen(source[i]) if i < left else f32(nothing)
        if address_of(row.allowed) and left > 0:
            bits = u32(row.allowed[start >> 5] >> (start & 31))
            for i in unroll(_PIECE):
                values[i] = values[i] if bits & 1 << i else f32(nothing)

    return read


def cuda_shortlister(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_piece, nothing = _piece_reader(weighting, dtype), weighting.nothing
    tally_piece = held_tally(weighting, _PIECE, helper(lambda i: i), weighs=False)

    @helper
    def tally_tokens(row: Row, work: Work, peak: f32, budget: Budget, window: Window) -> None:
        clear_bins()
        values = _piece_values()
        for piece in span(thread_number(), 2 * work.selected[0], THREADS):
            first = _piece_start(row, work, piece)
            for start in span(first, first + row.strips * STRIP, STRIP):
                read_piece(row, start, values)
                tally_piece(row, peak, budget, window, values, start)

    @helper
    def hits_among(row: Row, values: Pointer[f32], start: i32, cut: i64) -> u32:
        """A bit for each token that `cut` may keep. The bits add up in a float's last places."""
        lowest, even, odd = lowest_kept(cut, start), f32(2**23), f32(0)
        for i in unroll(_PIECE // 2):
            even = fma(one_if_at_least(values[2 * i], lowest), f32(1 << 2 * i), even)
            odd = fma(one_if_at_least(values[2 * i + 1], lowest), f32(2 << 2 * i), odd)
        in_row = u32((1 << max(min(i32(row.length - start), i32(_PIECE)), i32(0))) - 1)
        return in_row if lowest <= f32(nothing) else u32(float_bits(even + odd) & in_row)

    @helper
    def gather(row: Row, work: Work, cut: i64) -> i32:
        """It lists indices, since a register cannot be picked by a bit's number."""
        count, values = _gathered_count(), _piece_values()
        if thread_number() == 0:
            count[0] = 0
        sync_block()
        for in_segment in span(0, row.strips * STRIP, STRIP):
            following = i32(_piece_start(row, work, thread_number()) + in_segment)
            read_piece(row, following, values)
            for piece in span(thread_number(), 2 * work.selected[0], THREADS):
                start, hits = following, hits_among(row, values, following, cut)
                following = i32(_piece_start(row, work, i32(piece + THREADS)) + in_segment)
                if following < row.length:  # memory answers while these hits are listed
                    read_piece(row, following, values)
                at = i32(atomic_add(count, count_ones(hits)) + count_ones(hits))
                if at > MOST_GATHERED:
                    break
                while hits:
                    at, bit = i32(at - 1), i32(31 - leading_zeros(hits))
                    gathered_indices()[at], hits = start + bit, u32(hits ^ 1 << bit)
        sync_block()
        return count[0]

    lowest_peak, sort = lowest_peak_finder(nothing), sorter(weighting, dtype)
    return shortlister(
        weighting,
        Listing(lowest_peak, tally_groups, tally_tokens, locate_in_block, select, gather, sort),
    )
