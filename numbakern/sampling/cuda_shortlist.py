"""A shortlist on the GPU, which the leading block makes alone from the peaks it was sent.

A thread reads a *piece*, half a line of a selected class, at a time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32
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
_gathered_count, _piece_values = nl.shared_array(i32, 1), nl.local_array(f32, _PIECE)


@nl.device_function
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

    @nl.device_function
    def read(row: Row, start: i32, values: Pointer[f32]) -> None:
        source, left = nl.cast(row.values, stored) + start, i32(row.length - start)
        if (nl.address_of(row.values) & 15 == 0) & (left >= _PIECE):
            for load in nl.unroll(_PIECE // 4 // per_word):
                words = nl.load_4_words(source + load * 4 * per_word)
                for i in nl.unroll(4 * per_word):
                    word = words[i // per_word] >> 16 * (i % per_word)
                    values[load * 4 * per_word + i] = widen(u32(word))
        else:
            for i in nl.unroll(_PIECE):
                values[i] = widen(source[i]) if i < left else f32(nothing)
        if nl.address_of(row.allowed) and left > 0:
            bits = u32(row.allowed[start >> 5] >> (start & 31))
            for i in nl.unroll(_PIECE):
                values[i] = values[i] if bits & 1 << i else f32(nothing)

    return read


def cuda_shortlister(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_piece, nothing = _piece_reader(weighting, dtype), weighting.nothing
    tally_piece = held_tally(weighting, _PIECE, nl.device_function(lambda i: i), weighs=False)

    @nl.device_function
    def tally_tokens(row: Row, work: Work, peak: f32, budget: Budget, window: Window) -> None:
        clear_bins()
        values = _piece_values()
        for piece in nl.span(nl.thread_index(), 2 * work.selected[0], THREADS):
            first = _piece_start(row, work, piece)
            for start in nl.span(first, first + row.strips * STRIP, STRIP):
                read_piece(row, start, values)
                tally_piece(row, peak, budget, window, values, start)

    @nl.device_function
    def hits_among(row: Row, values: Pointer[f32], start: i32, cut: i64) -> u32:
        """A bit for each token that `cut` may keep. The bits add up in a float's last places."""
        lowest, even, odd = lowest_kept(cut, start), f32(2**23), f32(0)
        for i in nl.unroll(_PIECE // 2):
            even = nl.fma(nl.one_if_at_least(values[2 * i], lowest), f32(1 << 2 * i), even)
            odd = nl.fma(nl.one_if_at_least(values[2 * i + 1], lowest), f32(2 << 2 * i), odd)
        in_row = u32((1 << max(min(i32(row.length - start), i32(_PIECE)), i32(0))) - 1)
        return in_row if lowest <= f32(nothing) else u32(nl.float_bits(even + odd) & in_row)

    @nl.device_function
    def gather(row: Row, work: Work, cut: i64) -> i32:
        """It lists indices, since a register cannot be picked by a bit's number."""
        count, values = _gathered_count(), _piece_values()
        if nl.thread_index() == 0:
            count[0] = 0
        nl.sync_block()
        for in_segment in nl.span(0, row.strips * STRIP, STRIP):
            following = i32(_piece_start(row, work, nl.thread_index()) + in_segment)
            read_piece(row, following, values)
            for piece in nl.span(nl.thread_index(), 2 * work.selected[0], THREADS):
                start, hits = following, hits_among(row, values, following, cut)
                following = i32(_piece_start(row, work, i32(piece + THREADS)) + in_segment)
                if following < row.length:  # memory answers while these hits are listed
                    read_piece(row, following, values)
                at = i32(nl.atomic_add(count, nl.popcount(hits)) + nl.popcount(hits))
                if at > MOST_GATHERED:
                    break
                while hits:
                    at, bit = i32(at - 1), i32(31 - nl.leading_zeros(hits))
                    gathered_indices()[at], hits = start + bit, u32(hits ^ 1 << bit)
        nl.sync_block()
        return count[0]

    lowest_peak, sort = lowest_peak_finder(nothing), sorter(weighting, dtype)
    return shortlister(
        weighting,
        Listing(lowest_peak, tally_groups, tally_tokens, locate_in_block, select, gather, sort),
    )
