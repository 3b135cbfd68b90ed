"""Selecting the buckets that may hold a row's first k tokens, in the leading block of a cluster.

A bucket is one group of each of a split's tiles. Of every 32 splits, lane l has four buckets of
split l. Each warp thus sees all of the row, and its lanes read from different banks.
"""

import math
from collections.abc import Callable
from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u16, u32
from numbakern.sampling.ordering import (
    I32_MIN,
    LAST_INDEX,
    Budget,
    from_ordinal,
    key_at_ordinal,
    lowest_kept,
    to_ordinal,
)
from numbakern.sampling.radix_select import Window, bin_of, distance_in
from numbakern.sampling.radix_select.cuda import bins, clear_bins
from numbakern.sampling.reduce.cuda import count_from
from numbakern.sampling.rows import BUCKETS, MAX_SPLITS, Row, split_last, split_start
from numbakern.sampling.rows.cuda import (
    THREADS,
    WARPS,
    Work,
    bits_reaching,
    held_values,
    shared_maxima,
)
from numbakern.sampling.steps import BINS

#: A thread reads the maxima of this many splits before it waits for any.
_HELD_SPLITS = 4
_LARGEST_GUESSED_K = THREADS // 2
_held_maxima = nl.local_array(f32, 4 * _HELD_SPLITS)
_thread_maxima, _warp_guesses = nl.shared_array(f32, THREADS), nl.shared_array(i32, WARPS)


@nl.device_function
def selected_buckets() -> Pointer[u16]:
    """They take the place of the upper half of the maxima."""
    return nl.cast(shared_maxima() + MAX_SPLITS * BUCKETS // 2, u16)


@nl.device_function
def _my_first_bucket() -> i32:
    return i32(nl.lane_index() * BUCKETS + (nl.lane_index() + nl.warp_index() & WARPS - 1) * 4)


def _make_fold(step: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``fold(row, result, given)`` over this thread's buckets.

    ``step(row, result, given, split, maxima)`` takes four. Those past the row's splits are -inf.
    """

    @nl.device_function
    def fold(row: Row, result: Any, given: Any) -> Any:
        maxima = _held_maxima()
        for first in nl.span(0, row.splits, _HELD_SPLITS * nl.WARP):
            mine, split = (
                shared_maxima() + i32(first * BUCKETS + _my_first_bucket()),
                i32(first + nl.lane_index()),
            )
            for held in nl.unroll(_HELD_SPLITS):
                for i in nl.unroll(4):
                    maxima[4 * held + i] = f32(-math.inf)
                if i32(split + held * nl.WARP) < row.splits:
                    words = nl.load_4_words(mine + held * nl.WARP * BUCKETS)
                    for i in nl.unroll(4):
                        maxima[4 * held + i] = nl.bits_to_float(words[i])
            for held in nl.unroll(_HELD_SPLITS):
                result = step(row, result, given, i32(split + held * nl.WARP), maxima + 4 * held)
        return result

    return fold


@_make_fold
@nl.device_function
def _highest(row: Row, highest: f32, unused: i32, split: i32, four: Pointer[f32]) -> f32:
    pairs = nl.at_least(four[0], four[1]), nl.at_least(four[2], four[3])
    return nl.at_least(highest, nl.at_least(*pairs))


@_make_fold
@nl.device_function
def _lowest_above(row: Row, lowest: f32, nothing: f32, split: i32, four: Pointer[f32]) -> f32:
    for i in nl.unroll(4):
        lowest = nl.at_most(lowest, four[i] if four[i] > nothing else f32(math.inf))
    return lowest


@_make_fold
@nl.device_function
def _count(row: Row, unused: i32, window: Window, split: i32, four: Pointer[f32]) -> i32:
    for i in nl.unroll(4):
        distance = distance_in(window, to_ordinal(four[i]), split_last(row, split))
        number = bin_of(window, distance) if distance <= window.width else i32(BINS)
        nl.atomic_add(bins() + number, 1)
    return unused


@_make_fold
@nl.device_function
def _reaching(row: Row, chosen: u32, cut: i64, split: i32, four: Pointer[f32]) -> u32:
    """Four bits for each 32 splits."""
    bits = bits_reaching(four, lowest_kept(cut, split_start(row, split)))
    return u32(chosen | bits << u32(split >> 3 & 28))


def make_lowest_max(nothing: float) -> Callable[..., Any]:
    @nl.device_function
    def lowest_max(row: Row, work: Work, k: i32) -> f32:
        lowest = _lowest_above(row, f32(math.inf), f32(nothing))
        return from_ordinal(i32(-nl.block_max(-to_ordinal(lowest), WARPS)))

    return lowest_max


@nl.device_function
def histogram_buckets(row: Row, work: Work, row_max: f32, budget: Budget, window: Window) -> None:
    clear_bins()
    _count(row, i32(0), window)


@nl.device_function
def _list_selected(chosen: u32, running: i32) -> None:
    while nl.ballot(chosen):
        bit, running = i32(31 - nl.leading_zeros(chosen)), i32(running - 1)
        if chosen:
            selected_buckets()[running] = _my_first_bucket() + (bit >> 2) * THREADS * 4 + (bit & 3)
            chosen = u32(chosen ^ 1 << bit)


@nl.device_function
def select_buckets(row: Row, work: Work, cut: i64) -> None:
    chosen = _reaching(row, u32(0), cut)
    running, work.selected[0] = nl.block_prefix_count(nl.popcount(chosen), WARPS)
    _list_selected(chosen, running)


@nl.device_function
def _guess_ordinal(row: Row, k: i32) -> i32:
    """Each warp finds the value that a little over its share of k lanes reach. Give their mean."""
    mine, others = _highest(row, f32(-math.inf), i32(0)), held_values()
    _thread_maxima()[nl.thread_index()] = mine
    nl.sync_warp()
    for four in nl.unroll(nl.WARP // 4):
        words = nl.load_4_words(_thread_maxima() + (nl.warp_index() * nl.WARP + 4 * four))
        for i in nl.unroll(4):
            others[4 * four + i] = nl.bits_to_float(words[i])
    is_low_enough = count_from(others, mine) >= nl.to_float(k // WARPS + 2)
    guess = nl.warp_max(to_ordinal(mine) if is_low_enough else i32(I32_MIN))
    if nl.lane_index() == 0:
        _warp_guesses()[nl.warp_index()] = guess // WARPS
    nl.sync_block()
    mean = i32(0)
    for warp in nl.unroll(WARPS):
        mean = i32(mean + _warp_guesses()[warp])
    return mean


@nl.device_function
def select_by_guess(row: Row, work: Work, low: i64, k: i32) -> i64:
    if k > _LARGEST_GUESSED_K:
        return 0
    bound = max(key_at_ordinal(_guess_ordinal(row, k), LAST_INDEX), low)
    chosen = _reaching(row, u32(0), bound)
    running, count = nl.block_prefix_count(nl.popcount(chosen), WARPS)
    if count > i32(2 * k + nl.WARP) or (count < k and bound > low):
        return 0
    work.selected[0] = count
    _list_selected(chosen, running)
    return bound
